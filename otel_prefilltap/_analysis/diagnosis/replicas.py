"""An engine that is slower than its fellow replicas, is sent more than they are, or became slower."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from statistics import median
from typing import Any

from ..._text import counted, duration, percent
from ..blame.slow_calls import MIN_SLOW_CALLS, SlowCalls
from ..fleet import Fleet, FleetEngine
from ..fleet.paces import CLEARLY_MORE
from ..statistics.groups import name_of
from ..store import Store
from .advice import Remedy
from .cause import Cause

_MIN_CALLS = 10  # of like size on each replica
_OVERLOADED_RATIO = 3.0  # of its share of slow calls to the other replicas'

# Only calls of like size are compared. The fastest of them show a replica's speed when it is least busy.
_SPEEDS = """
    SELECT engine_id, floor(log2(greatest(coalesce(input_tokens, request_bytes), 1)) / 2) AS size,
        count(*) AS calls, quantile_cont(per_token, 0.2) AS per_token
    FROM calls WHERE in_window AND per_token > 0 GROUP BY ALL HAVING calls >= 3"""
_LOADS = """
    SELECT engine_id, count(*) AS calls, sum(coalesce(input_tokens, request_bytes, 0)) AS input,
        sum(coalesce(output_tokens, chunks, 0)) AS output, max_by(rowid, per_token, 3) AS rows
    FROM calls WHERE in_window GROUP BY engine_id"""


def compare_replicas(
    store: Store, fleet: Fleet, names: list[str], slow: Mapping[int, SlowCalls]
) -> Iterator[tuple[int, bool, Cause]]:
    """An `engine_id`, whether it is slow in itself rather than overloaded, and the finding."""
    pools = defaultdict(list)
    for engine in fleet.engines:
        is_sure = not engine.replica_inferred or engine.told_by_pace or (engine.fit and engine.fit.trusted)
        if engine.replica is not None and is_sure and engine.engine_id in slow:
            pools[engine.pool_id].append(engine)
    if all(len(pool) < 2 for pool in pools.values()):
        return
    loads = {row["engine_id"]: row for row in store.rows(_LOADS)}
    speeds: dict[int, dict[float, dict[str, Any]]] = defaultdict(dict)
    for row in store.rows(_SPEEDS):
        speeds[row["engine_id"]][row["size"]] = row

    for pool in pools.values():
        ids = [engine.engine_id for engine in pool if engine.engine_id in loads]
        for engine_id in ids if len(ids) > 1 else ():
            peers, own = [other for other in ids if other != engine_id], loads[engine_id]
            usual = {key: median(loads[peer][key] for peer in peers) for key in ("calls", "input", "output")}
            slow_share = slow[engine_id].count / own["calls"]
            usual_slow_share = median(slow[peer].count / loads[peer]["calls"] for peer in peers)
            pace, usual_pace = _paces(speeds[engine_id], [speeds[peer] for peer in peers])

            is_slow = pace > CLEARLY_MORE * usual_pace and all(
                own[key] <= CLEARLY_MORE * usual[key] for key in usual
            )
            if is_slow:
                headline = (
                    f"{names[engine_id]} is {pace / usual_pace:.1f} times as slow as the other replicas."
                )
                evidence = (
                    f"It takes {duration(pace)} a token where they take {duration(usual_pace)}, for calls of "
                    "the same size, and more traffic does not explain it."
                )
            elif (
                pace  # else they serve other kinds of call, and are kept apart on purpose
                and own["calls"] > CLEARLY_MORE * usual["calls"]
                and slow[engine_id].count >= MIN_SLOW_CALLS
                and slow_share > _OVERLOADED_RATIO * usual_slow_share
            ):
                headline = f"{names[engine_id]} is overloaded, while the other replicas are not."
                evidence = (
                    f"It got {counted(own['calls'], 'call')} and the others {usual['calls']:,.0f} each. "
                    f"{percent(slow_share)} of its calls were slow, against {percent(usual_slow_share)} of "
                    "theirs."
                )
            else:
                continue
            remedy: Remedy = "slow_replica" if is_slow else "balance"
            engine, visits = fleet.engines[engine_id], slow[engine_id].contention.visits
            yield (
                engine_id,
                is_slow,
                Cause(
                    kind="slow_replica",
                    about=[name_of(engine.replica)],
                    headline=headline[0].upper() + headline[1:],
                    evidence=evidence,
                    remedies=[remedy, "name_replicas"] if engine.replica_inferred else [remedy],
                    engine_id=engine.engine_id,
                    slowed_calls=own["calls"] if is_slow else slow[engine_id].count,
                    group_ids=set(visits.group.tolist()),
                    rows=own["rows"] or [],
                ),
            )


def _paces(own: dict[float, dict[str, Any]], peers: list[dict[float, dict[str, Any]]]) -> tuple[float, float]:
    """Its seconds a token and its peers', over the sizes that both serve. Zeros if there are too few."""
    calls = pace = usual = 0.0
    for size, row in own.items():
        if theirs := [peer[size] for peer in peers if size in peer]:
            weight = min(row["calls"], sum(each["calls"] for each in theirs))
            calls += weight
            pace += weight * row["per_token"]
            usual += weight * median(each["per_token"] for each in theirs)
    return (pace / calls, usual / calls) if calls >= _MIN_CALLS else (0.0, 0.0)


def slowdown(engine: FleetEngine, name: str) -> Cause | None:
    if engine.speed_change is None or engine.speed_change.factor < 1:
        return None
    at = datetime.fromtimestamp(engine.speed_change.at_us / 1e6, timezone.utc)
    return Cause(
        kind="slowdown",
        about=[name],
        headline=f"{name} became {engine.speed_change.factor:.1f} times as slow at {at:%H:%M:%S} UTC.",
        evidence="Tokens have come that much more slowly since, and the traffic does not explain it.",
        remedies=["slow_engine"],
        engine_id=engine.engine_id,
        slowed_calls=engine.call_count,
    )
