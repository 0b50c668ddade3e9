"""Each tenant's percentiles and SLO, from the times of single calls, whether observed or simulated."""

from typing import NamedTuple

import numpy as np

from ..._engine import Array
from ..statistics.slo import Attainment

PERCENTILES = {"p50": 0.5, "p95": 0.95}
_MIN_CALLS_TO_JUDGE = 20  # with fewer, one slow call is a miss, so such tenants are judged together


class CallTimes(NamedTuple):
    """In seconds, a call at each position. NaN is not known, and infinity is a call that gave up."""

    tenant: Array
    ttft: Array
    tpot: Array
    total: Array


class Figures(NamedTuple):
    """Arrays by tenant id."""

    calls: Array
    ttft: Array  # a column for each of PERCENTILES; NaN where no call has the figure
    tpot: Array
    met: Array
    judged: Array

    @classmethod
    def of(cls, times: CallTimes, targets: Array) -> "Figures":
        """`targets` has a row a tenant: its SLO's TTFT, time per token and total time, or NaN."""
        count, seconds, wanted = len(targets), np.column_stack(times[1:]), targets[times.tenant]
        judged = (~np.isnan(seconds) & ~np.isnan(wanted)).any(1)
        met = judged & ~(seconds > wanted).any(1)
        return cls(
            np.bincount(times.tenant, minlength=count),
            _percentiles(times.tenant, times.ttft, count),
            _percentiles(times.tenant, times.tpot, count),
            *(np.bincount(times.tenant[each], minlength=count) for each in (met, judged)),
        )

    @property
    def percentiles(self) -> Array:
        return np.hstack([self.ttft, self.tpot])

    def attainment(self, tenants: Array | slice | list[int] = slice(None)) -> Attainment:
        return Attainment.of(int(self.met[tenants].sum()), int(self.judged[tenants].sum()))

    def missing(self, wanted_share: float) -> Array:
        """Whether each tenant misses its SLO."""
        few = self.judged < _MIN_CALLS_TO_JUDGE
        misses = few & (self.met < self.judged) & bool(self.attainment(few).misses(wanted_share))
        for tenant in np.flatnonzero(~few).tolist():
            misses[tenant] = self.attainment([tenant]).misses(wanted_share)
        return np.asarray(misses)

    def differs_from(self, other: "Figures") -> float:
        """The mean relative difference of the tenants' percentiles, each tenant weighted by its calls."""
        return self._mean(np.abs(self.percentiles / other.percentiles - 1))

    def tail_ratio(self, other: "Figures") -> float:
        """This TTFT p95 over the other's, as a geometric mean with the same weights."""
        return float(np.exp(self._mean(np.log(self.ttft / other.ttft)[:, 1:])))

    def _mean(self, values: Array) -> float:
        weights = np.isfinite(values) * self.calls[:, None]
        return float(np.nansum(np.where(weights, values, 0) * weights) / max(weights.sum(), 1))


def _percentiles(tenant: Array, seconds: Array, tenant_count: int) -> Array:
    """Interpolated as in the report, for all tenants at once."""
    known = np.isfinite(seconds) & (seconds > 0)
    tenant, seconds = tenant[known], seconds[known]
    if not len(seconds):
        return np.full((tenant_count, len(PERCENTILES)), np.nan)
    counts = np.bincount(tenant, minlength=tenant_count)[:, None]
    ranks = counts.cumsum(0) - counts + (counts - 1) * np.array(list(PERCENTILES.values()))
    ordered = seconds[np.lexsort((seconds, tenant))]
    return np.where(counts > 0, np.interp(ranks, np.arange(len(ordered)), ordered), np.nan)
