"""Write what the models found to the store's rows."""

import numpy as np

from ... import _names as names
from ..._engine import Array, EngineFit, split_waits
from ..store import Store
from .result import FleetEngine
from .table import SAME_ROUTE, SOURCES, CallTable


def shift_clocks(store: Store, offsets: dict[str, float]) -> None:
    store.db.execute(
        "CREATE TEMP TABLE offsets AS SELECT unnest($hosts) AS host, unnest($ahead_us) AS ahead_us",
        {"hosts": list(offsets), "ahead_us": [round(seconds * 1e6) for seconds in offsets.values()]},
    )
    store.db.execute(
        "UPDATE stalls SET start_us = stalls.start_us - ahead_us FROM calls JOIN offsets USING (host) "
        "WHERE stalls.trace_id = calls.trace_id AND stalls.span_id = calls.span_id;"
        "UPDATE calls SET start_us = start_us - ahead_us FROM offsets WHERE calls.host = offsets.host"
    )


def write_routes(store: Store, engine_of_route: Array) -> None:
    """Give every row an engine: the first of its route."""
    store.db.register("first_engines", {"route": np.arange(len(engine_of_route)), "id": engine_of_route})
    store.db.execute(
        f"UPDATE calls SET engine_id = id FROM routes JOIN first_engines USING (route) WHERE {SAME_ROUTE}"
    )
    store.db.unregister("first_engines")


def write_replica(store: Store, engine: FleetEngine, rows: Array) -> None:
    store.update_calls(rows, {"engine_id": np.full(len(rows), engine.engine_id)})
    if engine.replica_inferred:
        store.update_calls(rows, {"replica": engine.replica})


def write_split(store: Store, table: CallTable, fit: EngineFit, software: str | None) -> None:
    calls = table.calls
    alone = fit.cost.floor + fit.cost.prompt_work(calls.arrivals.prompt, calls.arrivals.cached)
    store.update_calls(calls.row, {"prefill_alone": alone})
    prefill = _better_prefills(table, fit, software)
    better = np.isfinite(prefill)
    queue, prefill = (calls.ttft - prefill)[better], prefill[better]
    split = {"queue": queue, "prefill": prefill, "unsplit": 0 * queue, "source": names.FROM_MODEL}
    store.update_calls(calls.row[better], split)


def _better_prefills(table: CallTable, fit: EngineFit, software: str | None) -> Array:
    """The model's prefill for each call, or NaN where the span's is at least as good."""
    prefill = split_waits(table.calls, fit)
    reported = table.source == SOURCES.index(names.FROM_SERVER)
    # vLLM's clock starts when a call is scheduled, which is a step early if it schedules ahead.
    corrected = reported & (software == "vllm" and fit.settings.ahead)
    guessed = table.source <= SOURCES.index(names.ESTIMATED)
    return np.where(corrected, np.minimum(prefill, table.prefill), np.where(guessed, prefill, np.nan))
