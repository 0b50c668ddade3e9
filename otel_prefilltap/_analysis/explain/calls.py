"""Explain rows of the store."""

from collections.abc import Collection

import msgspec
import numpy as np

from ... import _names as names
from ..._engine.arrays import TINY
from ..._types import Fields
from ..findings.blame import unexplained_seconds
from ..groups import SHARES
from ..lost_time.table import LostTime
from ..prompt_cache import MISSES
from ..store import Store
from .result import CallInTheWay, Explanation
from .wording import Obstacle, what_is_usual, why_slow

# `TimedCall` takes its fields from these.
_CALLS = f"""
    SELECT *, per_token AS tpot, total - ({" + ".join(SHARES)}) AS {names.LAG},
        ARRAY(SELECT (after_start, seconds) FROM stalls WHERE stalls.row = wanted.row ORDER BY 1) AS stalls
    FROM {MISSES} JOIN wanted USING (row)"""

_KIND = "{'tenant': tenant_id, 'model': model, 'operation': operation, 'streamed': streamed}"
_USUAL = f"""
    WITH kinds AS (SELECT row, {_KIND} AS kind FROM calls JOIN wanted ON calls.rowid = row),
    usual AS (
        SELECT {_KIND} AS kind, count(*) AS calls, median(app_wait) AS wait,
            quantile_cont(app_wait, 0.95) AS wait_p95, median(per_token) AS tpot,
            median(input_tokens) AS input_tokens, median(output_tokens) AS output_tokens
        FROM calls WHERE outcome = '{names.OK}' GROUP BY kind)
    SELECT * FROM kinds JOIN usual ON kinds.kind IS NOT DISTINCT FROM usual.kind"""

_SLOWEST = """
    SELECT trace_id, arg_max(rowid, slowness) FROM calls
    WHERE list_contains($ids::VARCHAR[], trace_id) GROUP BY trace_id"""


def explain_rows(lost: LostTime, rows: Collection[int], max_listed: int) -> list[Explanation]:
    """Each lists at most `max_listed` of the calls in its way. Its sentences take all into account."""
    store = lost.store
    sizes = lost.calls["input_tokens"]
    places = {
        int(time.rows[at]): (time, at)
        for time in lost.engines
        for at in np.flatnonzero(np.isin(time.rows, list(rows))).tolist()
    }
    calls = _read(store, rows)
    usuals = {each["row"]: each for each in store.select(_USUAL, rows)}
    explanations = []
    listed = []
    for row in rows:
        obstacles = []
        if row in places:
            time, at = places[row]
            for place, seconds in time.contention.in_the_way_of(at).items():
                other = int(time.rows[place])
                obstacles.append(Obstacle(other, store.tenants[lost.tenant[other]], sizes[other], *seconds))
        obstacles.sort(key=lambda obstacle: -obstacle.seconds)
        listed.append(obstacles[:max_listed])
        unlisted = [obstacle.seconds for obstacle in obstacles[max_listed:]]
        figures = {
            "other_calls": len(unlisted),
            "other_seconds": sum(unlisted),
            "unexplained": float(unexplained_seconds(lost, np.array([row])).sum()),
            "usual": usuals.get(row, {}),
        }
        explanations.append(call := msgspec.convert(calls[row] | figures, Explanation))
        engine = lost.fleet.engines[lost.calls["engine_id"][row]]
        call.sentences = why_slow(call, obstacles, lost.withheld.get(engine.pool_name)), what_is_usual(call)

    others = _read(store, {it.row for own in listed for it in own})
    for call, own in zip(explanations, listed, strict=True):
        delays = [others[it.row] | {"seconds": it.seconds, "stalled": it.after} for it in own]
        call.delayed_by = msgspec.convert(delays, list[CallInTheWay])
    return explanations


def _read(store: Store, rows: Collection[int]) -> dict[int, Fields]:
    """The fields of `TimedCall`, by row."""
    calls = store.select(_CALLS, rows)
    for call in calls:
        known = (names.QUEUE, names.PREFILL) if call[names.PREFILL] else ()  # A queue can be exactly zero.
        call["phases"] = {it: call[it] for it in (*SHARES, names.LAG) if call[it] > TINY or it in known}
    return {call["row"]: call for call in calls}


def calls_of_traces(store: Store, trace_ids: list[str]) -> dict[str, int]:
    """The row of each trace's slowest call."""
    return dict(store.tuples(_SLOWEST, ids=trace_ids))
