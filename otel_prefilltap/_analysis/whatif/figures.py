"""Each tenant's percentiles and SLO, from the times of single calls, whether observed or simulated."""

from typing import NamedTuple

import numpy as np

from ..._engine.arrays import Array, quantiles_by
from ..slo import PERCENTILES, USUAL_SHARE, is_missed, meets

# With fewer, one slow call is a miss, so such tenants are judged together.
_MIN_CALLS_TO_JUDGE = round(1 / (1 - USUAL_SHARE))


class Figures(NamedTuple):
    """Arrays by tenant id."""

    calls: Array
    percentiles: Array  # columns for PERCENTILES of TTFT, then of time per token; NaN where no call has one
    met: Array
    judged: Array

    @classmethod
    def of(cls, tenant: Array, seconds: Array, targets: Array) -> "Figures":
        """Rows are the fields of `Slo`. Columns are calls in `seconds`, and tenants in `targets`."""
        count = targets.shape[1]
        met = meets(seconds, targets[:, tenant])
        known = np.isfinite(seconds) & (seconds > 0)
        shares = list(PERCENTILES.values())
        percentiles = [
            quantiles_by(tenant[known[row]], seconds[row, known[row]], shares, count) for row in (0, 1)
        ]
        met, judged = (np.bincount(tenant, marks, count) for marks in (met == 1, np.isfinite(met)))
        return cls(np.bincount(tenant, minlength=count), np.hstack(percentiles), met, judged)

    def share_met(self, tenants: slice | int = slice(None)) -> float | None:
        judged = self.judged[tenants].sum()
        return float(self.met[tenants].sum() / judged) if judged else None

    def missing(self, wanted_share: float) -> Array:
        """Whether each tenant misses its SLO."""
        few = self.judged < _MIN_CALLS_TO_JUDGE
        together = is_missed(self.met[few].sum(), self.judged[few].sum(), wanted_share)
        return np.asarray(is_missed(self.met, self.judged, wanted_share) & (together | ~few))

    def differs_from(self, other: "Figures") -> float:
        """The mean relative difference of the tenants' percentiles, each tenant weighted by its calls."""
        differences = np.abs(self.percentiles / other.percentiles - 1)
        weights = np.isfinite(differences) * self.calls[:, None]
        return float(np.nansum(differences * weights) / max(weights.sum(), 1))
