"""The steps from a store's calls to a Fleet."""

import numpy as np

from ... import _names as names
from ..store import Store
from .modelling import better_prefills, model_engine
from .result import Fleet, FleetEngine
from .table import SAME_ROUTE, read_calls, read_hosts, read_routes


def fit_fleet(store: Store) -> Fleet:
    """Adds `engine_id` and `prefill_alone` to `calls`, and improves each row's split."""
    origin_us = store.value("SELECT coalesce(min(start_us), 0) FROM calls")
    routes, _ = read_routes(store), read_hosts(store)
    table = read_calls(store, origin_us)
    store.db.execute("ALTER TABLE calls ADD engine_id INTEGER; ALTER TABLE calls ADD prefill_alone DOUBLE")
    store.db.execute(f"UPDATE calls SET engine_id = route FROM routes WHERE {SAME_ROUTE}")
    pools: dict[tuple[int, str | None], int] = {}
    engines, calls = [], {}
    for route in routes:
        pool_id = pools.setdefault((route["server_id"], route["model"]), len(pools))
        engine = FleetEngine(route["route"], pool_id, [route["server_id"]], route["model"], route["replica"])
        engines.append(engine)
        own = table.where(table.route == engine.engine_id)
        if len(engines) <= 8:
            own, engine.fit = model_engine(own, 600)
        engine.call_count, calls[engine.engine_id] = route["call_count"], own.calls
        engine.tokens_estimated = bool(2 * own.size_guessed.sum() > len(own.route))
        if engine.fit and engine.fit.trusted:
            cost, arrivals = engine.fit.cost, own.calls.arrivals
            alone = cost.floor + cost.prompt_work(arrivals.prompt, arrivals.cached)
            store.update_calls(own.calls.row, {"prefill_alone": alone})
            prefill = better_prefills(own, engine.fit, route["software"])
            better = np.isfinite(prefill)
            split = {"queue": (own.calls.ttft - prefill)[better], "prefill": prefill[better]}
            split["unsplit"] = np.zeros(better.sum())
            store.update_calls(own.calls.row[better], {**split, "source": names.FROM_MODEL})
    return Fleet(engines, origin_us, {}, calls)
