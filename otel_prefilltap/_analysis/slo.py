"""What it means to meet an SLO, for reports, sweeps and predictions alike.

A call meets it if it is within every target that it can be judged on. A call that failed or gave up counts as
infinitely slow, or an overload that sheds calls would look like an improvement. A group of calls meets it if
a large enough share of those judged do.

Traced calls are judged so by SQL in `store.py`, and simulated ones by `meets`.
"""

import msgspec
import numpy as np

from .._engine.arrays import TINY, Array
from .._types import known

USUAL_SHARE = 0.95  # the customary "p95 within the target"
PERCENTILES = {"p50": 1 / 2, "p95": USUAL_SHARE}  # those that are compared, and predicted


class Slo(msgspec.Struct, frozen=True):
    """Targets in seconds. None is no target."""

    ttft: float | None = None
    tpot: float | None = None
    total: float | None = None

    @property
    def targets(self) -> dict[str, float]:
        return known(msgspec.structs.asdict(self))


def meets(seconds: Array, targets: Array) -> Array:
    """From a row for each target: 1 for a call that meets the SLO, 0 for one that misses it, or else NaN."""
    return np.asarray(np.fmin.reduce(np.where(np.isnan(seconds + targets), np.nan, seconds <= targets)))


def is_missed(met: Array | float, judged: Array | float, wanted_share: float = USUAL_SHARE) -> Array:
    """For groups of calls. One that has none to judge does not miss."""
    return np.less(met, judged * (wanted_share - TINY))  # so that 19 calls of 20 are 95%


class Attainment(msgspec.Struct):
    met: int
    judged: int
    share: float | None
