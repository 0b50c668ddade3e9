"""The steps from a store's calls to a Fleet."""

from collections import defaultdict
from collections.abc import Container
from itertools import accumulate, islice, product

import numpy as np

from ..._engine import MAX_ERROR, MIN_CALLS, Array
from ..store import Store
from . import rows
from .modelling import Modelled, Modeller
from .result import Fleet, FleetEngine, SpeedChange
from .step_ends import clock_offsets, join_routes
from .table import (
    CallTable,
    Pauses,
    Route,
    may_share_engine,
    positions_by_value,
    read_calls,
    read_hosts,
    read_pauses,
    read_routes,
)

# These bound the time taken.
_MAX_MODELLED_ROUTES = 64
_MAX_JOIN_ATTEMPTS = 2
_ONE_WAY_SHARE = 0.7  # of a run's error; a half is as much one way as the other
_MANY_PAUSES = 50  # of one host's streams; far fewer are enough to align it


def fit_fleet(store: Store) -> Fleet:
    """Adds `engine_id` to `calls`, and corrects its clocks, replicas and splits."""
    origin_us = store.value("SELECT coalesce(min(start_us), 0) FROM calls")
    routes, hosts = read_routes(store), read_hosts(store)
    table = read_calls(store, origin_us)
    pauses = read_pauses(store, origin_us, table)
    offsets = clock_offsets(table, pauses)
    corrected = {hosts[host]: seconds for host, seconds in sorted(offsets.items()) if seconds}
    if corrected:
        rows.shift_clocks(store, corrected)
        del table, pauses
        table = read_calls(store, origin_us)
        pauses = read_pauses(store, origin_us, table)

    joined = join_routes(table, pauses, routes)
    members = defaultdict(list)
    for route in sorted(routes, key=lambda route: -route["call_count"]):
        members[int(joined[route["route"]])].append(route)
    models = _model_routes(table, pauses, joined, members)
    pause_counts = np.bincount(table.host[pauses.call] + 1, minlength=len(hosts) + 1)[1:]
    del table, pauses

    store.db.execute("ALTER TABLE calls ADD engine_id INTEGER")
    first_ids = dict(zip(models, accumulate(map(len, models.values()), initial=0), strict=False))
    rows.write_routes(store, np.array([first_ids[key] for key in joined.tolist()], int))
    fleet = Fleet([], origin_us, corrected, {})
    pool_ids: dict[tuple[int, str | None], int] = {}
    for key, engines in models.items():
        pool_id = pool_ids.setdefault(_pool(members[key]), len(pool_ids))
        for number, model in enumerate(engines):
            engine = _describe(len(fleet.engines), pool_id, members[key], model, origin_us)
            engine.unaligned_hosts = [hosts[host] for host in _suspect_hosts(model, offsets, pause_counts)]
            fleet.engines.append(engine)
            fleet.calls_by_engine[engine.engine_id] = model.table.calls
            if len(engines) > 1:
                _name_inferred(engine, model, number)
                rows.write_replica(store, engine, model.table.calls.row)
            for period in filter(None, (model.earlier, model)):
                if period.fit and period.trusted:
                    rows.write_split(store, period.table, period.fit, members[key][0]["software"])
    return fleet


def _suspect_hosts(model: Modelled, checked: Container[int], pause_counts: Array) -> list[int]:
    """The hosts whose clocks could not be checked, if that may be why no model matches.

    A wrong clock makes the run too slow for some calls and too quick for others, where missing calls only
    make it too quick. Or the host saw so many pauses that a right clock would have shared some.
    """
    hosts = np.unique(model.table.host[model.table.host >= 0]).tolist()
    if model.fit is None or model.trusted or len(hosts) < 2:
        return []
    both_ways = model.fit.unexplained < _ONE_WAY_SHARE * model.fit.error
    return [
        host for host in hosts if host not in checked and (both_ways or pause_counts[host] >= _MANY_PAUSES)
    ]


def _pool(routes: list[Route]) -> tuple[int, str | None]:
    """By the route that names a replica, if any does, or else the busiest."""
    route = next((route for route in routes if route["replica"] is not None), routes[0])
    return route["server_id"], route["model"]


def _model_routes(
    table: CallTable, pauses: Pauses, joined: Array, members: dict[int, list[Route]]
) -> dict[int, list[Modelled]]:
    """The engines behind each set of joined routes. Changes `joined` and `members` where it joins more."""
    positions = positions_by_value(joined[table.route])
    busiest = [key for key in members if len(positions.get(key, ())) >= MIN_CALLS][:_MAX_MODELLED_ROUTES]
    modeller = Modeller(len(table.route), len(busiest))
    models = {}
    siblings: dict[str | None, Modelled] = {}  # by the name of the model served
    for key in members:
        own = positions.get(key, np.array([], int))
        own_table = table if len(own) == len(table.route) else table.where(own)
        if key not in busiest:
            models[key] = [Modelled(own_table)]
            continue
        route = members[key][0]
        models[key] = modeller.engines(
            own_table, pauses.of(own), route["software"], siblings.get(route["model"])
        )
        if models[key][0].trusted:
            siblings.setdefault(route["model"], models[key][0])

    # Two routes may share an engine with no pause to show it. Then one has waits that the other explains.
    single = [key for key in members if len(models[key]) == 1 and key in positions][:_MAX_MODELLED_ROUTES]
    unexplained = [key for key in single if (fit := models[key][0].fit) and fit.unexplained > MAX_ERROR]
    pairs = (
        each for each in product(unexplained, single) if may_share_engine(members[each[0]] + members[each[1]])
    )
    for key, other in list(islice(pairs, _MAX_JOIN_ATTEMPTS)):
        if key in models and other in models:
            both = table.where(np.flatnonzero(np.isin(joined[table.route], [key, other])))
            if model := modeller.together(both, models[key][0]):
                models[key], joined[joined == other] = [model], key
                members[key] += members.pop(other)
                del models[other]
    return dict(sorted(models.items()))


def _describe(
    engine_id: int, pool_id: int, routes: list[Route], model: Modelled, origin_us: int
) -> FleetEngine:
    table = model.table
    engine = FleetEngine(
        engine_id,
        pool_id,
        server_ids=[route["server_id"] for route in routes],
        model=routes[0]["model"],
        replica=next((route["replica"] for route in routes if route["replica"] is not None), None),
        call_count=sum(route["call_count"] for route in routes),
        tokens_estimated=bool(2 * table.size_guessed.sum() > len(table.route)),
        mixed=model.mixed and (model.fit is None or routes[0]["replica"] is None),
        fit=model.fit,
    )
    if model.earlier:
        changed_at_us = origin_us + round(table.calls.arrivals.at[0] * 1e6)
        engine.speed_change = SpeedChange(changed_at_us, model.slowed_by)
    return engine


def _name_inferred(engine: FleetEngine, model: Modelled, number: int) -> None:
    engine.call_count = len(model.table.route)
    engine.told_by_pace = model.told_by_pace
    if model.told_by_pace or not model.mixed:
        engine.replica = "/".join(filter(None, [engine.replica, f"inferred-{number + 1}"]))
        engine.replica_inferred = True
