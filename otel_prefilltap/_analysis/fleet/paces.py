"""Find a slow replica that nothing names, from streams that ran side by side at different paces.

One engine gives all its streams a token in the same step. So however busy it is, a stream cannot get more
tokens than another that ran for all of that time. This needs no fit, and holds in a sample too.
"""

import numpy as np

from ..._engine import Array, EngineCalls
from ..._engine.arrays import pairs_in_ranges, sum_until
from ..._engine.fitting.estimate import decode_paces, estimate_alone
from .table import CallTable

CLEARLY_MORE = 1.5  # replicas of one kind differ by far less
_MIN_TIMED_SHARE = 0.8  # of the calls; the others stay with the quick ones
_MIN_SEPARATION = 0.8  # the share of the variance in pace that lies between the two groups
_NEIGHBOURS = 16  # how many later streams each is compared with, which bounds the time taken
_MAX_COMPARED = 50_000  # streams in a row, around the middle slow one, which bounds the memory
_QUICKEST_SHARE = 0.05  # of the streams, which show how quick a step can be
_TOKEN_TOLERANCE = 1.2  # a count of chunks may stand in for the tokens
_MIN_OUTPACED, _MIN_OUTPACED_SHARE = 4, 0.02  # of the slow streams; fewer may be late delivery
_MIN_COMMON_SHARE = 0.5  # of the two groups' tenants: else the calls may differ, and not the replicas


def on_slow_replica(table: CallTable) -> Array | None:
    """Marks the calls that a slower replica served, if there is one."""
    timed = np.flatnonzero(np.isfinite(table.calls.ttft + table.calls.total) & (table.step > 0))
    if len(timed) < max(_MIN_TIMED_SHARE * len(table.step), 2 * _MIN_OUTPACED):
        return None
    calls, step = table.calls.where(timed), table.step[timed].astype(float)
    slow, separation = _two_groups(np.log(step))
    if separation < _MIN_SEPARATION:
        return None
    first = max(0, int(np.median(np.flatnonzero(slow))) - _MAX_COMPARED // 2)
    some = slice(first, first + _MAX_COMPARED)
    tenants = (np.bincount(calls.arrivals.tenant, marks / marks.sum()) for marks in (slow, ~slow))
    if (
        np.minimum(*tenants).sum() < _MIN_COMMON_SHARE
        or _count_outpaced(calls.where(some), step[some], slow[some])
        < max(_MIN_OUTPACED, _MIN_OUTPACED_SHARE * slow[some].sum())
        or _pace_without_prompts(calls, slow) < CLEARLY_MORE * np.median(decode_paces(calls.where(~slow)))
    ):
        return None
    marked = np.zeros(len(table.step), bool)
    marked[timed[slow]] = True
    return marked


def _two_groups(values: Array) -> tuple[Array, float]:
    """Otsu's threshold: marks on the higher group, and the share of the variance that the split explains."""
    ordered, below = np.sort(values), np.arange(1, len(values))
    between = np.cumsum(ordered - values.mean())[:-1] ** 2 / (below * below[::-1])
    return values > ordered[between.argmax()], float(between.max() / max(values.var(), 1e-9))


def _count_outpaced(calls: EngineCalls, step: Array, slow: Array) -> int:
    """The slow streams that got fewer tokens in all than a quick one got while they ran."""
    start, end = calls.arrivals.at + calls.ttft, calls.arrivals.at + calls.total
    order, later = np.argsort(start, kind="stable"), np.arange(1, len(start) + 1)
    stops = np.searchsorted(start[order], end[order]).clip(later, later + _NEIGHBOURS)
    first, second = (order[each] for each in pairs_in_ranges(later, stops))
    one, other = np.append(first, second), np.append(second, first)
    outside = (start[one] - start[other]).clip(0) + (end[other] - end[one]).clip(0)
    meanwhile = calls.arrivals.output[other] - outside / np.quantile(step, _QUICKEST_SHARE)
    outpaced = slow[one] & ~slow[other] & (meanwhile > _TOKEN_TOLERANCE * calls.arrivals.output[one])
    return len(np.unique(one[outpaced]))


def _pace_without_prompts(calls: EngineCalls, slow: Array) -> float:
    """The slow streams' usual pace, less what their prompts cost the quick replicas. Busy is not slow."""
    own = calls.where(slow)
    work = estimate_alone(calls.where(~slow)).prompt_work(own.arrivals.prompt, own.arrivals.cached)
    start, end = own.arrivals.at + own.ttft, own.arrivals.at + own.total
    meanwhile = sum_until(start, work, end) - sum_until(start, work, start)
    return float(np.median((end - start - meanwhile) / (own.arrivals.output - 1)))
