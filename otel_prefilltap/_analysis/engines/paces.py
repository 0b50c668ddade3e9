"""What the streams' paces show: a slow replica, named or not, an overloaded one, and a slow period.

One engine gives all its streams a token in the same step. So however busy it is, a stream cannot get more
tokens than another that ran for all of that time. This needs no fit, and holds in a sample too.
"""

from collections import defaultdict

import numpy as np

from ..._engine.arrays import TINY, Array, heaviest_run, pairs_in_ranges, sum_until
from ..._engine.calls import EngineCalls, joined
from ..._engine.fitting.estimate import estimate_alone
from ..._engine.fitting.fit import MIN_CALLS
from .engine import Engine, Slowness
from .table import CLEARLY_MORE, QUICK_SHARE, CallTable

_MIN_TIMED_SHARE = 0.8  # of the calls; the others stay with the quick ones
_MIN_SEPARATION = 0.8  # the share of the variance in pace that lies between the two groups
_NEIGHBOURS = 16  # how many later streams each is compared with, which bounds the time taken
_MAX_COMPARED = 50_000  # streams in a row, around the middle slow one, which bounds the memory
_QUICKEST_SHARE = 0.05  # of the streams, which show how quick a step can be
_TOKEN_TOLERANCE = 1.2  # a count of chunks may stand in for the tokens
_MIN_OUTPACED, _MIN_OUTPACED_SHARE = 4, 0.02  # of the slow streams; fewer may be late delivery
_MIN_SPEED_CHANGE = 1.3  # smaller changes are within what a trusted fit may miss
_MIN_COMMON_SHARE = 0.5  # of the two groups' tenants: else the calls may differ, and not the replicas


def compare_replicas(engines: list[Engine]) -> None:
    """Mark each engine that is slower than the others of its pool, or gets more calls than they do."""
    pools = defaultdict[int, dict[str, list[Engine]]](dict)
    for engine in engines:
        if engine.replica is not None:
            # A replica that has a name is compared as a whole, whatever was inferred behind that name.
            pools[engine.pool_id].setdefault(engine.replica.partition("/inferred-")[0], []).append(engine)
    for pool in pools.values():
        figures = {}
        for name, parts in pool.items():
            served = joined([part.table for part in parts])
            if 2 * len(paces := served.paces) >= MIN_CALLS:
                figures[name] = np.quantile(paces, QUICK_SHARE), len(served), served.prompt.mean()
        for name, own in figures.items() if len(figures) > 1 else ():
            pace, calls, prompt = own / np.median([figures[other] for other in figures if other != name], 0)
            # Replicas that serve other kinds of call are kept apart on purpose.
            for engine in pool[name] if max(prompt, 1 / prompt) <= 2 * CLEARLY_MORE else ():
                is_known = not engine.is_inferred or engine.is_certain or engine.trusted
                if is_known and pace > CLEARLY_MORE >= max(calls, calls * prompt):
                    engine.slowness = engine.slowness or Slowness(
                        "slow_replica", pace, np.ones(len(engine.table), bool)
                    )
                elif calls > CLEARLY_MORE:
                    engine.busier_by = calls


def on_slow_replica(table: CallTable) -> Array | None:
    """Marks the calls that a slower replica served, if there is one."""
    timed = np.isfinite(table.after_first) & (table.step > 0)
    if timed.sum() < max(_MIN_TIMED_SHARE * len(table), 2 * _MIN_OUTPACED):
        return None
    ordered = np.sort(table.step[timed])
    between = _between_parts(logarithms := np.log(ordered, dtype=float))
    if between.max() <= _MIN_SEPARATION * logarithms.var() + TINY:
        return None
    marked = timed & (table.step > ordered[between.argmax()])
    calls = table[timed]
    slow = marked[timed]
    first = max(0, int(np.median(np.flatnonzero(slow))) - _MAX_COMPARED // 2)
    some = slice(first, first + _MAX_COMPARED)
    tenants = (np.bincount(calls.tenant, marks / marks.sum()) for marks in (slow, ~slow))
    if (
        np.minimum(*tenants).sum() < _MIN_COMMON_SHARE
        or _count_outpaced(calls[some], slow[some])
        < max(_MIN_OUTPACED, _MIN_OUTPACED_SHARE * slow[some].sum())
        or _slower_by(calls[slow], calls[~slow]) < CLEARLY_MORE
    ):
        return None
    return np.asarray(marked)


def find_slow_period(table: CallTable) -> Slowness | None:
    """The calls in a row whose pace lies furthest above the mean in sum, if they are clearly slower.

    The quickest streams must show it, and the traffic must not have grown meanwhile. Busy is not slow.
    """
    paces = (table.after_first - table.stalled) / table.steps.clip(1)
    if len(timed := np.flatnonzero((paces > 0) & (table.output > 1))) < 2 * MIN_CALLS:
        return None
    logarithms = np.log(paces[timed])
    period = heaviest_run(logarithms - logarithms.mean(dtype=float))
    slow = timed[period]
    usual = np.delete(timed, period)
    if min(len(slow), len(usual)) < MIN_CALLS:
        return None
    factor = np.quantile(paces[slow], QUICK_SHARE) / np.quantile(paces[usual], QUICK_SHARE)
    seconds = np.ptp(table.at[slow])
    usual_load = table.prompt[usual].sum() / max(np.ptp(table.at) - seconds, TINY)
    if (
        factor < _MIN_SPEED_CHANGE
        or table.prompt[slow].sum() >= CLEARLY_MORE * usual_load * seconds
        or _slower_by(table[slow], table[usual]) < _MIN_SPEED_CHANGE
    ):
        return None
    has_ended = len(timed) - period.stop >= MIN_CALLS
    is_slow = np.zeros(len(table), bool)
    is_slow[slow[0] : slow[-1] + 1 if has_ended else None] = True
    return Slowness("slowdown", float(factor), is_slow)


def _between_parts(values: Array) -> Array:
    """For each cut of the values into two parts, the variance between the parts (Otsu's method)."""
    before = np.arange(1, len(values))
    return np.asarray(np.cumsum(values - values.mean())[:-1] ** 2 / (before * before[::-1]))


def _count_outpaced(calls: CallTable, slow: Array) -> int:
    """The slow streams that got fewer tokens in all than a quick one got while they ran."""
    start = calls.first_at
    end = calls.ended_at
    order = np.argsort(start, kind="stable")
    later = np.arange(1, len(start) + 1)
    stops = np.searchsorted(start[order], end[order]).clip(later, later + _NEIGHBOURS)
    first, second = (order[each] for each in pairs_in_ranges(later, stops))
    one = np.append(first, second)
    other = np.append(second, first)
    outside = (start[one] - start[other]).clip(0) + (end[other] - end[one]).clip(0)
    meanwhile = calls.output[other] - outside / np.quantile(calls.step, _QUICKEST_SHARE)
    outpaced = slow[one] & ~slow[other] & (meanwhile > _TOKEN_TOLERANCE * calls.output[one])
    return len(np.unique(one[outpaced]))


def _slower_by(own: EngineCalls, others: EngineCalls) -> float:
    """The slow streams' usual pace over the others', less the work of their prompts. Busy is not slow."""
    start = own.first_at
    work = estimate_alone(others).prompt_work(own)
    meanwhile = sum_until(start, work, own.ended_at) - sum_until(start, work, start)
    return float(np.median((own.after_first - meanwhile) / own.steps) / np.median(others.paces))
