"""What it means to meet an SLO, for reports, sweeps and predictions alike.

A call meets it if it is within every target that it can be judged on. A call that failed or gave up counts as
infinitely slow, or an overload that sheds calls would look like an improvement. A group of calls meets it if
a large enough share of those judged do.
"""

import msgspec
import numpy as np

from .._engine import Array
from .._engine.arrays import TINY

USUAL_SHARE = 0.95  # the customary "p95 within the target"


class Slo(msgspec.Struct, frozen=True):
    """Targets in seconds. None is no target."""

    ttft: float | None = None
    tpot: float | None = None
    total: float | None = None

    @property
    def targets(self) -> dict[str, float]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


def meets(seconds: Array, targets: Array) -> Array:
    """1 for a figure within its target, 0 for one beyond it, and NaN where either is NaN."""
    return np.where(np.isnan(seconds + targets), np.nan, seconds <= targets)


def meets_all(met: Array) -> Array:
    """From a row for each target, as `meets` gives it."""
    return np.asarray(np.fmin.reduce(met))


def is_missed(met: Array | float, judged: Array | float, wanted_share: float = USUAL_SHARE) -> Array:
    """For groups of calls. One that has none to judge does not miss."""
    return np.less(met, judged * (wanted_share - TINY))  # so that 19 calls of 20 are 95%


class Attainment(msgspec.Struct):
    met: int
    judged: int
    share: float | None

    @classmethod
    def of(cls, met: int, judged: int) -> "Attainment":
        return cls(met, judged, met / judged if judged else None)

    def misses(self, wanted_share: float = USUAL_SHARE) -> bool | None:
        """None if no call could be judged."""
        return bool(is_missed(self.met, self.judged, wanted_share)) if self.judged else None
