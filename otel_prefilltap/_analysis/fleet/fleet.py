"""The steps from a store's calls to a Fleet."""

from collections import defaultdict
from typing import Any

import numpy as np

from ..._engine import MIN_CALLS, Array
from ..store import Store
from . import rows
from .modelling import Modelled, Modeller
from .result import Fleet, FleetEngine, SpeedChange
from .step_ends import clock_offsets, join_routes
from .table import CallTable, Pauses, positions_by_value, read_calls, read_hosts, read_pauses, read_routes

_MAX_MODELLED_ROUTES = 64

Route = dict[str, Any]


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
        table = read_calls(store, origin_us)
        pauses = read_pauses(store, origin_us, table)

    joined = join_routes(table, pauses, routes)
    members = defaultdict(list)
    for route in sorted(routes, key=lambda route: -route["call_count"]):
        members[int(joined[route["route"]])].append(route)
    models = _model_routes(table, pauses, joined, members)
    del table, pauses

    fleet = Fleet([], origin_us, corrected, {})
    pool_ids: dict[tuple[int, str | None], int] = {}
    first_engine = np.zeros(len(routes), int)
    described: list[tuple[FleetEngine, Modelled, str | None, bool]] = []
    for key, own_routes in sorted(members.items()):
        first_engine[[route["route"] for route in own_routes]] = len(described)
        pool_id = pool_ids.setdefault(_pool(own_routes), len(pool_ids))
        for number, model in enumerate(models[key]):
            engine = _describe(len(described), pool_id, own_routes, model, origin_us)
            if len(models[key]) > 1:
                _name_inferred(engine, model, number)
            if (
                model.fit
                and not model.trusted
                and len(own_hosts := set(np.unique(model.table.host)) - {-1}) > 1
            ):
                unchecked = own_hosts - offsets.keys() if len(offsets) > 1 else own_hosts
                engine.unaligned_hosts = [hosts[host] for host in sorted(unchecked)]
            described.append((engine, model, own_routes[0]["software"], len(models[key]) > 1))

    store.db.execute("ALTER TABLE calls ADD engine_id INTEGER")
    rows.write_routes(store, first_engine)
    for engine, model, software, is_one_of_several in described:
        fleet.engines.append(engine)
        fleet._calls[engine.engine_id] = model.table.calls
        if is_one_of_several:
            rows.write_replica(store, engine, model.table.calls.row)
        for period in filter(None, (model.earlier, model)):
            if period.fit and period.trusted:
                rows.write_split(store, period.table, period.fit, software)
    return fleet


def _pool(routes: list[Route]) -> tuple[int, str | None]:
    """By the route that names a replica, if any does, or else the busiest."""
    route = next((route for route in routes if route["replica"] is not None), routes[0])
    return route["server_id"], route["model"]


def _model_routes(
    table: CallTable, pauses: Pauses, joined: Array, members: dict[int, list[Route]]
) -> dict[int, list[Modelled]]:
    positions = positions_by_value(joined[table.route])
    busiest = [key for key in members if len(positions.get(key, ())) >= MIN_CALLS][:_MAX_MODELLED_ROUTES]
    modeller = Modeller(len(table.route), len(busiest))
    models = {}
    siblings: dict[tuple[int, str | None], Modelled] = {}
    for key in members:
        own = positions.get(key, np.array([], int))
        own_table = table if len(own) == len(table.route) else table.where(own)
        if key not in busiest:
            models[key] = [Modelled(own_table)]
            continue
        models[key] = modeller.engines(own_table, pauses.of(own), siblings.get(_pool(members[key])))
        if models[key][0].trusted:
            siblings.setdefault(_pool(members[key]), models[key][0])
    return models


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
        mixed=model.mixed,
        fit=model.fit,
    )
    if model.earlier:
        engine.speed_change = SpeedChange(
            origin_us + round(table.calls.arrivals.at[0] * 1e6), model.slowed_by
        )
    return engine


def _name_inferred(engine: FleetEngine, model: Modelled, number: int) -> None:
    engine.call_count = len(model.table.route)
    if not model.mixed:
        engine.replica = "/".join(filter(None, [engine.replica, f"inferred-{number + 1}"]))
        engine.replica_inferred = True
