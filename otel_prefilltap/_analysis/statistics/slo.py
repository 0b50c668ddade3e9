"""What it means to meet an SLO, for reports, sweeps and predictions alike.

A call meets it if it is within every target that it can be judged on. A call that failed or gave up counts as
infinitely slow, or an overload that sheds calls would look like an improvement. A group of calls meets it if
a large enough share of those judged do.
"""

from typing import Any

import msgspec
import numpy as np

USUAL_SHARE = 0.95  # the customary "p95 within the target"
_ROUNDING = 1e-12  # so that 19 calls of 20 are 95%


class Slo(msgspec.Struct, frozen=True):
    """Targets in seconds. None is no target."""

    ttft: float | None = None
    tpot: float | None = None
    total: float | None = None

    @property
    def targets(self) -> dict[str, float]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def attainment(self, **figures: Any) -> "Attainment":
        """Takes an array for each target, with an entry a call: infinity if it failed, NaN if not known."""
        missed = judged = np.zeros(1, bool)
        for name, target in self.targets.items():
            seconds = np.asarray(figures.get(name, np.nan), float)
            missed, judged = missed | (seconds > target), judged | ~np.isnan(seconds)
        return Attainment.of(int(np.sum(judged & ~missed)), int(np.sum(judged)))


class Attainment(msgspec.Struct):
    met: int
    judged: int
    share: float | None

    @classmethod
    def of(cls, met: int, judged: int) -> "Attainment":
        return cls(met, judged, met / judged if judged else None)

    def misses(self, wanted_share: float = USUAL_SHARE) -> bool | None:
        """None if no call could be judged."""
        return None if self.share is None else self.share < wanted_share - _ROUNDING
