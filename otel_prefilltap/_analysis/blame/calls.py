"""The calls of each engine as arrays: when each arrived, began and ended, and what it costs alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._engine import Array
from ..fleet.table import BYTES_PER_TOKEN
from ..store import Store
from .intervals import Intervals

# A prompt's cost comes from its tenant's fastest prefills, which had a step to themselves. So it is known
# for samples too, where no engine model fits. A tenant with few calls gets that of the engine's long prompts.
_FASTEST_SHARE, _MIN_CALLS_FOR_RATE = 0.15, 5
_SHORTEST_SHARE = 0.02  # the prefills that show the cost of a step with next to no tokens
_LONG_RANK = 0.75
COST_TOLERANCE = 1.5  # a prefill may take this many times its expected cost with nothing in its way

# A call that was refused, or never arrived, put no load on the engine. No other call is to blame for the
# loading of a model, or for the gaps in a stream that was buffered or read slowly.
_CALLS = f"""
    CREATE TEMP TABLE blame_calls AS
    WITH arrived AS (
        SELECT calls.rowid AS row, *, if(no_first_token, 0, prefill + unsplit) AS work,
            decode > 0 AND unsplit = 0 AS is_split, decode > 0 OR ttft IS NOT NULL AS has_first_token,
            coalesce(input_tokens - coalesce(cached_tokens, 0), request_bytes / {BYTES_PER_TOKEN}) AS tokens
        FROM calls
        WHERE queue + prefill + unsplit + decode > 0
            AND (NOT failed OR has_first_token OR timed_out)),
    engines AS (
        SELECT engine_id, quantile_cont(work, {_SHORTEST_SHARE}) AS step,
            quantile_cont(per_token, {_FASTEST_SHARE}) AS pace,
            quantile_cont(tokens, {_LONG_RANK}) AS long_prompt
        FROM arrived WHERE has_first_token GROUP BY engine_id),
    rates AS (
        SELECT engine_id, tenant_id, step, pace, count(*) AS n,
            quantile_cont(greatest(work - step, 0) / greatest(tokens, 1), {_FASTEST_SHARE}) AS per_token,
            quantile_cont(work / greatest(tokens, 1), {_FASTEST_SHARE})
                FILTER (tokens >= long_prompt) AS if_long
        FROM arrived JOIN engines USING (engine_id) WHERE has_first_token AND tokens IS NOT NULL
        GROUP BY GROUPING SETS ((engine_id, step, pace, tenant_id), (engine_id, step, pace)))
    SELECT row::INT AS row, arrived.engine_id, arrived.tenant_id::INT AS tenant, group_id::INT AS group_id,
        (start_us - $origin) / 1e6 + lag_before_send + pool_wait + network + model_load AS arrived_at,
        if(no_first_token, queue + prefill + unsplit, queue) - model_load AS queue, work, decode, is_split,
        has_first_token, no_first_token AS is_waiting, NOT buffered AS is_timed,
        streamed AND NOT (buffered OR slow_reader) AS shows_stalls,
        if(buffered OR slow_reader, 0, stall_seconds) AS stalled, stall_count::INT AS stall_count,
        coalesce(tokens, 0)::FLOAT AS prompt, represents::FLOAT AS represents,
        coalesce(input_tokens, tokens, 0)::FLOAT + coalesce(output_tokens, chunks, 0) / 2 AS context,
        coalesce(output_tokens * whole.pace, 0) AS shortest_decode,
        coalesce(whole.step + tokens * own.per_token, whole.step + tokens * whole.if_long,
            if(has_first_token, work, 0)) AS alone
    FROM arrived
    LEFT JOIN rates whole ON whole.engine_id = arrived.engine_id AND whole.tenant_id IS NULL
    LEFT JOIN rates own ON own.engine_id = arrived.engine_id AND own.tenant_id = arrived.tenant_id
        AND own.n >= {_MIN_CALLS_FOR_RATE}"""

_STALLS = """
    SELECT engine_id, calls.rowid AS row, (stalls.start_us - $origin) / 1e6 AS start, seconds
    FROM stalls JOIN calls USING (trace_id, span_id)
    WHERE NOT (buffered OR slow_reader) AND decode > 0 ORDER BY engine_id, 3"""


class Visits(NamedTuple):
    """One engine's calls in order of arrival. Moments are seconds since the fleet's origin."""

    row: Array  # in the table `calls`
    tenant: Array
    group: Array  # -1 if the report does not count it
    represents: Array  # how many calls it stands for, in a sample
    prompt: Array  # tokens that the cache did not hold; 0 if not known
    context: Array  # tokens in the KV cache, halfway through its reply
    alone: Array  # the seconds of its prefill with nothing in the way
    is_whole: Array  # not streamed, so `began` and `first_token` are only bounds on its prefill
    arrived: Array
    began: Array  # left the queue
    first_token: Array  # or its end, if it never had one
    ended: Array
    stalled: Array  # seconds in all, dated or not
    all_stalls_dated: Array


def read_visits(store: Store, origin_us: int) -> Iterator[tuple[int, Visits, Intervals]]:
    """Each engine's id, its calls and their stalls."""
    store.db.execute(_CALLS, {"origin": origin_us})
    calls = store.arrays("SELECT * FROM blame_calls ORDER BY engine_id, arrived_at, row")
    stalls = store.arrays(_STALLS, origin=origin_us)
    store.db.execute("DROP TABLE blame_calls")
    position_of_row = np.zeros(store.distinct, np.int32)
    for engine_id in np.unique(calls["engine_id"]).tolist():
        own, own_stalls = _of_engine(calls, engine_id), _of_engine(stalls, engine_id)
        position_of_row[own["row"]] = np.arange(len(own["row"]))
        start, seconds = own_stalls["start"], own_stalls["seconds"]
        dated = Intervals(position_of_row[own_stalls["row"]], start, start + seconds, np.ones(len(start)))
        yield engine_id, _visits(own, dated), dated


def _of_engine(table: dict[str, Array], engine_id: int) -> dict[str, Array]:
    ids = table["engine_id"]
    first, last = np.searchsorted(ids, np.array([engine_id, engine_id + 1], ids.dtype))
    return {name: column[first:last] for name, column in table.items()}


def _visits(calls: dict[str, Array], stalls: Intervals) -> Visits:
    arrived, work, size = calls["arrived_at"], calls["work"], len(calls["row"])
    began = arrived + calls["queue"]
    first_token = began + work
    is_whole = ~calls["has_first_token"] & ~calls["is_waiting"]
    ended = first_token + calls["decode"]
    alone = np.minimum(calls["alone"], work)
    # A call that is not streamed had its first token no later than this.
    first_token -= is_whole * np.minimum(calls["shortest_decode"], work - alone)

    # Engines work on a prompt just before its first token, so the start of an unsplit wait is queue.
    is_unsplit = calls["has_first_token"] & ~calls["is_split"] & calls["is_timed"]
    began = np.where(is_unsplit, np.maximum(began, first_token - alone * COST_TOLERANCE), began)
    # They admit calls in order, so one that is not streamed began after those that came before it.
    admitted = np.maximum.accumulate(np.where(calls["has_first_token"], began, -np.inf))
    began = np.where(is_whole & (admitted < first_token), np.maximum(began, admitted), began)

    return Visits(
        row=calls["row"],
        tenant=calls["tenant"],
        group=calls["group_id"],
        represents=calls["represents"],
        prompt=calls["prompt"],
        context=calls["context"],
        alone=alone,
        is_whole=is_whole,
        arrived=arrived,
        began=began,
        first_token=first_token,
        ended=ended,
        stalled=np.maximum(calls["stalled"], np.bincount(stalls.call, stalls.end - stalls.start, size)),
        all_stalls_dated=calls["shows_stalls"]
        & (np.bincount(stalls.call, None, size) == calls["stall_count"]),
    )
