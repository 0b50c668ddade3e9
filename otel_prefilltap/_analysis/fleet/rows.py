"""Write what the models found to the store's rows."""

import numpy as np

from ... import _names as names
from ..._engine import Array, EngineFit, split_waits
from ..store import Store
from .result import FleetEngine
from .table import SAME_ROUTE, SOURCES, CallTable

_MODEL_NOISE = 0.2  # the share by which one step may differ from its fitted cost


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
    prefill = split_waits(table.calls, fit)
    better = _beats_estimate(table, fit, prefill) | _beats_server(table, fit, prefill, software)
    better &= np.isfinite(prefill)
    queue, prefill = table.calls.ttft[better] - prefill[better], prefill[better]
    split = {"queue": queue, "prefill": prefill, "unsplit": 0 * queue, "source": names.FROM_MODEL}
    store.update_calls(table.calls.row[better], split)


def _beats_estimate(table: CallTable, fit: EngineFit, prefill: Array) -> Array:
    """Unless the engine schedules ahead, a span's estimate times the very step, if its process saw the steps.

    So it stays if it is near the model's, or if one process saw every call and this one had company.
    """
    saw_every_step = ~table.calls.found_idle & (not fit.settings.ahead and np.ptp(table.process) == 0)
    near = _MODEL_NOISE * prefill + fit.cost.floor / 2
    differs = (np.abs(table.prefill - prefill) > near) | fit.settings.ahead
    estimated = table.source == SOURCES.index(names.ESTIMATED)
    beats: Array = (table.source == SOURCES.index(names.UNKNOWN)) | (estimated & differs & ~saw_every_step)
    return beats


def _beats_server(table: CallTable, fit: EngineFit, prefill: Array, software: str | None) -> Array:
    """vLLM's clock starts when a call is scheduled, which is up to one step early if it schedules ahead.

    A call that found the engine idle had no step before it, so its figure stays.
    """
    longest_prompt = table.calls.arrivals.prompt.max()
    tokens = fit.settings.token_budget or 2 * longest_prompt
    longest_step = fit.cost.step(tokens, tokens * longest_prompt, 0, 0)
    early = table.prefill - prefill
    within_a_step = ~table.calls.found_idle & (early > 0) & (early < (1 + _MODEL_NOISE) * longest_step)
    is_vllm_ahead = software == "vllm" and fit.settings.ahead
    beats: Array = (table.source == SOURCES.index(names.FROM_SERVER)) & within_a_step & is_vllm_ahead
    return beats
