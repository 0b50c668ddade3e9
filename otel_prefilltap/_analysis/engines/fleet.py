"""Sort the calls into engines. What that changes of a call is in the view `served`, and not in `calls`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ... import _names as names
from ..._engine.arrays import Array, positions_by_value
from ..._engine.fitting.fit import MIN_CALLS
from ..._text import listed, name_of
from ..._traces.calls import MICROSECONDS
from ..store import Store
from .engine import Engine
from .modelling import Modeller
from .paces import compare_replicas
from .split import with_better_split
from .step_ends import clock_offsets, join_routes
from .table import CallTable, Route, Stalls, read_calls, read_routes

# `calls`, with each call's engine, its host's clock corrected, and the best split that there is.
_SERVED = f"""
    CREATE OR REPLACE VIEW served AS
    SELECT calls.* REPLACE (
            start_us - (ahead * 1e6)::BIGINT AS start_us, coalesce(inferred_replica, replica) AS replica,
            coalesce(queue + prefill + unsplit - fitted_prefill, queue) AS queue,
            coalesce(fitted_prefill, prefill) AS prefill, if(fitted_prefill IS NULL, unsplit, 0) AS unsplit,
            if(fitted_prefill IS NULL, source, '{names.FROM_MODEL}') AS source),
        start_us / 1e6 - ahead AS start, row, engine_id, pool_id, is_one_engine
    FROM calls JOIN found ON calls.rowid = row JOIN engines USING (engine_id)"""
_ENGINES = """
    CREATE OR REPLACE TABLE engines AS
    SELECT unnest(range(len($pools))) AS engine_id, unnest($pools) AS pool_id,
        unnest($replicas::VARCHAR[]) AS inferred_replica, unnest($sure) AS is_one_engine"""


@dataclass
class Fleet:
    engines: list[Engine]  # by `engine_id`
    stalls: Stalls
    origin: float  # what arrival times count from, in seconds since 1970
    clock_offsets: dict[str, float]  # the seconds by which a host's clock was ahead, where it was corrected


def find_engines(store: Store, interest: Callable[[Route], float]) -> Fleet:
    """Models are fitted to the routes of most `interest`, and to none that has no interest."""
    origin_us = store.value("SELECT min(start_us) FROM calls")
    routes, hosts, of_row = read_routes(store)
    table, stalls = read_calls(store, origin_us, of_row)
    ahead = clock_offsets(table, stalls, len(hosts))
    table.at -= ahead[table.host]
    table = table[np.lexsort((table.tie_break, table.at))]
    positions = positions_by_value(table.route)
    modeller = Modeller(stalls)

    def positions_of(own: list[Route]) -> Array:
        return np.concatenate([positions.get(route["route"], table.row[:0]) for route in own])

    def calls_of(own: list[Route]) -> CallTable:
        at = np.sort(positions_of(own))
        return table if len(at) == len(table) else table[at]

    # Each of `pending` is the routes to the same engines, the busiest first.
    pending = sorted(join_routes(table, stalls, routes), key=lambda own: -max(map(interest, own)))
    engines = list[Engine]()
    tried = set[int]()
    first_engine = np.zeros(len(routes), int)
    pool_ids = dict[tuple[int, str | None], int]()
    while pending:
        found = [Engine(calls := calls_of(own := pending.pop(0)))]
        if max(map(interest, own)):
            found = modeller.engines(calls, own[0])
            # Where too few pauses show it, other routes may still lead here: all the other models at its
            # address, as adapters do, or its model at another address, as a proxy's does.
            rest = [it for it in pending if it[0]["route"] in positions]
            adapters = [
                it for it in rest if _agree(it[0], own[0], "server_id") and it[0]["route"] not in tried
            ]
            if len(stalls.of(calls)) >= MIN_CALLS:  # its pauses have spoken, for all but the smallest
                adapters = [it for it in adapters if len(positions_of(it)) < MIN_CALLS]
            proxies = [it for it in rest if _agree(it[0], own[0], "model") and found[0].fit]
            tried |= {it[0]["route"] for it in adapters}
            for others in filter(None, [adapters, proxies[:1]]):
                together = [*own, *chain(*others)]
                if both := modeller.as_one(calls_of(together), found):
                    found, own, joined = [both], together, {route["route"] for route in together}
                    pending = [it for it in pending if it[0]["route"] not in joined]
        # The address that names a replica, if any does, is the one that has a pool of them.
        route = next((route for route in own if route["replica"] is not None), own[0])
        models = list(dict.fromkeys(it["model"] for it in own if it["server_id"] == route["server_id"]))
        pools = [(route["server_id"], model) for model in models]
        pool_id = next((pool_ids[pool] for pool in pools if pool in pool_ids), len(set(pool_ids.values())))
        pool_ids |= dict.fromkeys(pools, pool_id)
        for number, engine in enumerate(found, start=1):
            engine.pool_id = pool_id
            engine.route = route
            engine.table = with_better_split(engine)
            _name(engine, models, number if len(found) > 1 else None)
        first_engine[[it["route"] for it in own]] = len(engines)
        engines += found
    compare_replicas(engines)
    _write_view(store, engines, first_engine[of_row["route"]], ahead[of_row["host"]])
    offsets = {host: seconds for host, seconds in zip(hosts, ahead, strict=False) if seconds}
    return Fleet(engines, stalls, origin_us / MICROSECONDS, offsets)


def _agree(one: Route, other: Route, field: str) -> bool:
    return all(one[name] == other[name] for name in (field, "replica"))


def _name(engine: Engine, models: list[str | None], number: int | None) -> None:
    """`number` is its place among the replicas that were inferred behind its route."""
    engine.replica = engine.route["replica"]
    engine.is_inferred = bool(number) and (engine.is_certain or not engine.mixed)
    engine.mixed &= engine.replica is None
    if engine.is_inferred:
        engine.replica = "/".join(filter(None, [engine.replica, f"inferred-{number}"]))
    name = name_of(engine.route["server"], "server")
    if len(models) < engine.route["models"]:
        name = f"{listed(name_of(it, 'model') for it in models)} at {name}"
    engine.pool_name = name
    engine.name = name if engine.replica is None else f"replica {name_of(engine.replica)} of {name}"


def _write_view(store: Store, engines: list[Engine], engine_id: Array, ahead: Array) -> None:
    """`engine_id` comes with the first engine of each call's route, and leaves with the call's own."""
    prefill = np.full(store.distinct, np.nan)
    for number, table in enumerate(engine.table for engine in engines):
        engine_id[table.row] = number
        prefill[table.row] = np.where(table.is_modelled, table.prefill, np.nan)
    store.add_table(
        "found", row=np.arange(store.distinct), engine_id=engine_id, fitted_prefill=prefill, ahead=ahead
    )
    store.rows(
        _ENGINES,
        pools=[engine.pool_id for engine in engines],
        sure=[engine.trusted or engine.replica is not None for engine in engines],
        replicas=[engine.replica if engine.is_inferred else None for engine in engines],
    )
    store.db.execute(_SERVED)
