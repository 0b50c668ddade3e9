"""Read the store's calls as an engine saw them: when each arrived, how large it was, and how long it stayed.

A route is what the traces say of where a call went: its server, its model and any named replica.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import _names as names
from ..._engine.arrays import Array, pairs_in_ranges
from ..._engine.calls import EngineCalls
from ..._text import BYTES_PER_TOKEN
from ..intervals import Intervals
from ..store import Store

_MAX_PROMPT = 10_000_000  # tokens; no engine takes more, and a run's time grows with them
_CHUNK_TOLERANCE = 0.2  # of its tokens, for a stream to count as having a chunk for each
_ENDLESS = 1_000_000  # output tokens, for a call that is known only to have stayed until some time

# With no SLO, a call may be slow if it waited or stalled for long enough to notice, or if its tokens came
# clearly more slowly than the quickest of its server's. `lost_time` has the last word.
NOTICED_SECONDS = 0.1
CLEARLY_MORE = 1.5  # as a factor; calls, steps or replicas of one kind differ by far less
QUICK_SHARE = 0.2  # of the calls: those that show how quick an engine is when it is least busy

# A call that has had no headers yet names no replica. Where there is only one, it went there.
_ROUTES = f"""
    CREATE OR REPLACE TEMP TABLE routes AS
    WITH quick AS (SELECT server_id, quantile_cont(per_token, {QUICK_SHARE}) AS pace FROM calls GROUP BY ALL),
    named AS (
        SELECT server_id, server, software, model, replica AS named_replica, count(*) AS call_count,
            if(count(replica) OVER pool = 1, max(replica) OVER pool, replica) AS replica,
            count(*) FILTER (counted AND NOT failed AND coalesce(NOT all_met,
                queue + unsplit + stall_seconds > {NOTICED_SECONDS} OR per_token > {CLEARLY_MORE} * pace)
                OR gave_up OR missed_tokens > 0) AS slow,
            sum(slow) OVER pool AS slow_calls, sum(slow) OVER (PARTITION BY server_id) AS slow_on_server,
            count(DISTINCT model) OVER (PARTITION BY server_id) AS models
        FROM calls JOIN quick USING (server_id)
        GROUP BY server_id, server, software, model, calls.replica
        WINDOW pool AS (PARTITION BY server_id, model))
    SELECT dense_rank() OVER (ORDER BY server_id, model, replica) - 1 AS route, * FROM named"""
_ROUTE_OF_ROW = """
    SELECT route, coalesce(list_position($hosts::VARCHAR[], host), 0) - 1 AS host FROM calls JOIN routes
    ON calls.server_id = routes.server_id AND calls.model IS NOT DISTINCT FROM routes.model
        AND calls.replica IS NOT DISTINCT FROM routes.named_replica ORDER BY calls.rowid"""

# Calls that were refused, or never arrived, put no load on an engine. No other call is to blame for the
# loading of a model, or for the gaps in a stream that was buffered or read slowly.
_CALLS = f"""
    WITH arrived AS (
        SELECT rowid AS row, calls.* EXCLUDE (total, tenant),
            queue - model_load + prefill + unsplit AS waited,
            waited + decode AS stayed, NOT (buffered OR slow_reader) AS is_timed,
            coalesce(output_tokens, if(streamed, nullif(chunks, 0), NULL), if(only_prompt, 0, NULL)) AS made,
            made IS NOT NULL AND NOT running AND (outcome = '{names.OK}' OR decode > 0) AS has_length
        FROM calls WHERE stayed > 0 AND (NOT failed OR ttft IS NOT NULL OR timed_out)
            AND NOT is_hosted),
    ratios AS (
        SELECT tenant_id, sum(input_tokens) / sum(request_bytes) AS tokens_per_byte
        FROM calls WHERE input_tokens > 0 AND request_bytes > 0 GROUP BY tenant_id)
    SELECT row::INT AS row, tenant_id::INT AS tenant,
        (start_us - $origin) / 1e6 + lag_before_send + on_the_way AS at, hash(trace_id, span_id) AS tie_break,
        retry_elapsed + lag_before_first_token + on_the_way AS outside, gave_up,
        counted AND NOT (running OR retried) AND if(gave_up, all_met IS NOT NULL, NOT failed) AS scored,
        coalesce(input_tokens, request_bytes * coalesce(tokens_per_byte, 1 / {BYTES_PER_TOKEN}), 0)
            .greatest(1).least({_MAX_PROMPT})::FLOAT AS prompt,
        least(coalesce(cached_tokens, 0), prompt)::FLOAT AS cached,
        least(if(has_length, made, if(only_prompt, 0, max_tokens)), {_ENDLESS})::INT AS output,
        if(has_length, 'inf', stayed)::FLOAT AS patience,
        (ttft IS NOT NULL AND NOT buffered)
            OR (source = '{names.FROM_SERVER}' AND decode > 0) AS has_first_token,
        if(has_first_token AND (unread_wait = 0 OR buffered), waited, 'nan')::FLOAT AS ttft,
        if(has_length AND NOT slow_reader, stayed, 'nan')::FLOAT AS total,
        coalesce(if(has_length AND is_timed, longest_gap, NULL), 'nan')::FLOAT AS longest_gap,
        if(is_timed AND made > 1 AND abs(chunks - made) <= {_CHUNK_TOLERANCE} * made,
            (decode - stall_seconds) / (made - 1), 'nan')::FLOAT AS step,
        waited::FLOAT AS waited, decode::FLOAT AS decode,
        has_first_token OR no_first_token AS is_streamed,
        if(no_first_token, 0, prefill + unsplit)::FLOAT AS prefill,
        source = '{names.UNKNOWN}' AS is_unsplit,
        is_unsplit OR source = '{names.ESTIMATED}' AS is_guess,
        source = '{names.FROM_SERVER}' AS is_reported, false AS is_modelled,
        coalesce(reported_wait, 'nan')::FLOAT AS reported,
        if(is_timed, least(stall_seconds, decode), 0)::FLOAT AS stalled,
        if(is_timed AND streamed, stall_count, -1)::INT AS stall_count,
        represents::FLOAT AS represents, unfinished::FLOAT AS unfinished,
        input_tokens IS NULL AND tokens_per_byte IS NULL AS size_guessed,
        if(cached_tokens IS NULL, coalesce(held_share, 0), 0)::FLOAT AS unreported_hits,
        missed_share::FLOAT AS missed,
        (hash(sequence_id) % 65536)::USMALLINT AS process
    FROM arrived LEFT JOIN ratios USING (tenant_id)"""

_STALLS = """
    SELECT row AS call, after_start - lag_before_send - on_the_way AS start, start + seconds AS end,
        1::DOUBLE AS weight
    FROM stalls JOIN calls ON row = calls.rowid ORDER BY row, start"""

Route = dict[str, Any]  # a row of `read_routes`


@dataclass
class CallTable(EngineCalls):
    """What else their spans say of an engine's calls."""

    route: Array
    host: Array  # -1 where none is named
    process: Array  # equal for the calls of one process
    tie_break: Array  # orders the calls that arrived together, in the same way however they were read
    outside: Array  # seconds before it reached the engine: retries, pool wait, network and the client's lag
    scored: Array  # a prediction gives its figures; the others are only load
    gave_up: Array
    step: Array  # its seconds a token without its stalls, where each step sent one; else NaN
    has_first_token: Array
    is_streamed: Array  # if not, it was answered with no first token, so its prefill has only bounds
    waited: Array  # from its arrival to its first token, or to its end if it has none
    prefill: Array  # the last of that time; all that is not known to be queue
    # How the line between the two is known.
    is_unsplit: Array
    is_guess: Array  # it is not known, or is the span's estimate
    is_reported: Array  # the server gave it, though the model may have moved it since
    is_modelled: Array
    reported: Array  # the wait as the server has it, or NaN
    decode: Array
    stalled: Array
    stall_count: Array  # -1 if its stalls could not be seen
    represents: Array  # as in `calls`
    unfinished: Array
    unreported_hits: Array  # the share of its prompt that was sent before, where the server does not say
    missed: Array  # the share of its prompt that should have come from the cache, and did not


class Stalls(Intervals):
    """Those of all streams. Here `call` is a row of `calls`, and times count from that call's arrival."""

    def of(self, calls: EngineCalls) -> Intervals:
        call, own = pairs_in_ranges(*np.searchsorted(self.call, [calls.row, calls.row + 1]))
        return Intervals(
            call, calls.at[call] + self.start[own], calls.at[call] + self.end[own], self.weight[own]
        )


def read_routes(store: Store) -> tuple[list[Route], list[str], dict[str, Array]]:
    """The routes, the hosts' names, and each call's `route` and `host`."""
    store.db.execute(_ROUTES)
    routes = store.rows(
        "SELECT * EXCLUDE (named_replica, slow, call_count), sum(call_count) AS call_count "
        "FROM routes GROUP BY ALL ORDER BY route"
    )
    hosts = store.column("SELECT DISTINCT host FROM calls WHERE host IS NOT NULL ORDER BY host")
    return routes, hosts, store.arrays(_ROUTE_OF_ROW, hosts=hosts)


def read_calls(store: Store, origin_us: int, of_row: dict[str, Array]) -> tuple[CallTable, Stalls]:
    """The calls are not in order yet, since their hosts' clocks may have to be corrected first."""
    columns = store.arrays(_CALLS, origin=origin_us)
    table = CallTable(**columns, **{name: column[columns["row"]] for name, column in of_row.items()})
    return table, Stalls(**store.arrays(_STALLS))
