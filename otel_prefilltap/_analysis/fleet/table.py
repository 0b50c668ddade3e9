"""Read the store's calls as an engine saw them: when each arrived, how large it was, and how long it stayed.

A route is what the traces say of where a call went: its server, its model and any named replica.
"""

from typing import Any, NamedTuple

import numpy as np

from ... import _names as names
from ..._engine import Array, Arrivals, EngineCalls, sample_stretches
from ..diagnosis.advice import HOSTED
from ..store import Store

BYTES_PER_TOKEN = 4  # English; only a start, as the fit finds each tenant's own
_MAX_PROMPT = 10_000_000  # tokens; no engine takes more, and a run's time grows with them
_CHUNK_TOLERANCE = 0.2  # of its tokens, for a stream to count as having a chunk for each
_ENDLESS = 1_000_000  # output tokens, for a call that is known only to have stayed until some time

# A call that has had no headers yet names no replica. Where there is only one, it went there.
_ROUTES = f"""
    CREATE TEMP TABLE routes AS
    WITH named AS (
        SELECT server_id, model, replica AS named_replica, count(*) AS call_count,
            if(count(replica) OVER pool = 1, max(replica) OVER pool, replica) AS replica
        FROM calls GROUP BY server_id, model, calls.replica WINDOW pool AS (PARTITION BY server_id, model))
    SELECT dense_rank() OVER (ORDER BY server_id, model, replica) - 1 AS route, named.*,
        engine AS software, engine IS NOT DISTINCT FROM '{HOSTED}' AS hosted
    FROM named JOIN servers USING (server_id)"""
SAME_ROUTE = """calls.server_id = routes.server_id AND calls.model IS NOT DISTINCT FROM routes.model
    AND calls.replica IS NOT DISTINCT FROM routes.named_replica"""

# Calls that were refused, or never arrived, put no load on an engine.
_CALLS = f"""
    WITH arrived AS (
        SELECT calls.rowid AS row, calls.* EXCLUDE (total), route,
            queue + prefill + unsplit AS waited, waited + decode AS stayed,
            coalesce(operation IN ('embeddings', 'rerank'), false) AS only_prompt,
            coalesce(output_tokens, if(streamed, nullif(chunks, 0), NULL), if(only_prompt, 0, NULL)) AS made,
            made IS NOT NULL AND (outcome = '{names.OK}' OR decode > 0) AS is_whole
        FROM calls JOIN routes ON {SAME_ROUTE}
        WHERE NOT hosted AND stayed > 0 AND (NOT failed OR gave_up OR ttft IS NOT NULL OR timed_out)),
    ratios AS (
        SELECT tenant_id, sum(input_tokens) / sum(request_bytes) AS tokens_per_byte
        FROM calls WHERE input_tokens > 0 AND request_bytes > 0 GROUP BY tenant_id)
    SELECT row::INTEGER AS row, route::INTEGER AS route, tenant_id::INTEGER AS tenant,
        coalesce(host_id, -1)::INTEGER AS host,
        (start_us - $origin) / 1e6 + lag_before_send + pool_wait + network AS at,
        coalesce(input_tokens, request_bytes * coalesce(tokens_per_byte, 1 / {BYTES_PER_TOKEN}), 0)
            .greatest(1).least({_MAX_PROMPT})::FLOAT AS prompt,
        least(coalesce(cached_tokens, 0), prompt)::FLOAT AS cached,
        least(if(is_whole, made, if(only_prompt, 0, max_tokens)), {_ENDLESS})::INTEGER AS output,
        if(is_whole, 'inf'::FLOAT, stayed::FLOAT) AS patience,
        if((ttft IS NOT NULL AND NOT buffered) OR (source = '{names.FROM_SERVER}' AND decode > 0),
            waited::FLOAT, 'nan'::FLOAT) AS ttft,
        if(is_whole AND NOT slow_reader, stayed::FLOAT, 'nan'::FLOAT) AS total,
        coalesce(if(is_whole AND NOT buffered AND NOT slow_reader, longest_gap, NULL), 'nan')::FLOAT
            AS longest_gap,
        if(NOT (buffered OR slow_reader) AND made > 1 AND abs(chunks - made) <= {_CHUNK_TOLERANCE} * made,
            ((decode - stall_seconds) / (made - 1))::FLOAT, 'nan'::FLOAT) AS step,
        prefill::FLOAT AS prefill,
        coalesce(list_position($sources, source), 0)::TINYINT AS source,
        input_tokens IS NULL AND tokens_per_byte IS NULL AS size_guessed,
        cached_tokens IS NULL AS cache_unknown,
        (hash(sequence_id) % 65536)::USMALLINT AS process
    FROM arrived LEFT JOIN ratios USING (tenant_id) LEFT JOIN hosts USING (host)
    ORDER BY 5, hash(trace_id, span_id)"""

_STALLS = """
    SELECT calls.rowid::INTEGER AS row, (stalls.start_us - $origin) / 1e6 AS start, seconds
    FROM stalls JOIN calls USING (trace_id, span_id)"""

SOURCES = [names.UNKNOWN, names.ESTIMATED, names.FROM_FIRST_BYTE, names.FROM_SERVER]

Route = dict[str, Any]  # a row of `read_routes`


class CallTable(NamedTuple):
    """Calls in order of arrival, and what else their spans say of each."""

    calls: EngineCalls
    route: Array
    host: Array  # -1 where none is named
    process: Array  # equal for the calls of one process
    step: Array  # its seconds a token without its stalls, where each step sent one; else NaN
    prefill: Array
    source: Array  # a position in SOURCES
    size_guessed: Array
    cache_unknown: Array

    def where(self, keep: Array | slice) -> "CallTable":
        return CallTable(self.calls.where(keep), *(column[keep] for column in self[1:]))

    def with_arrivals(self, arrivals: Arrivals) -> "CallTable":
        return self._replace(calls=self.calls._replace(arrivals=arrivals))

    def sample(self, max_calls: int) -> EngineCalls:
        """Its `row` is a position in this table."""
        return sample_stretches(self.calls._replace(row=np.arange(len(self.route))), max_calls)


class Pauses(NamedTuple):
    """The stalls of all streams, in order of their end."""

    call: Array  # a position in the table
    start: Array
    end: Array

    def of(self, positions: Array) -> "Pauses":
        """The stalls of the calls at these sorted positions, each with its place among them."""
        place = np.searchsorted(positions, self.call).clip(max=len(positions) - 1)
        kept = positions[place] == self.call
        return Pauses(place[kept], self.start[kept], self.end[kept])


def positions_by_value(key: Array) -> dict[int, Array]:
    order = np.argsort(key, kind="stable")
    starts = np.flatnonzero(np.diff(key[order], prepend=-2))
    return dict(zip(key[order[starts]].tolist(), np.split(order, starts[1:]), strict=False))


def may_share_engine(routes: list[Route]) -> bool:
    """What one address calls two models or two replicas is taken at its word."""
    return len({route["server_id"] for route in routes}) == len(routes)


def read_routes(store: Store) -> list[Route]:
    store.db.execute(_ROUTES)
    return store.rows(
        "SELECT route, server_id, model, replica, software, sum(call_count) AS call_count "
        "FROM routes GROUP BY ALL ORDER BY route"
    )


def read_hosts(store: Store) -> list[str]:
    store.db.execute(
        "CREATE TEMP TABLE hosts AS SELECT row_number() OVER (ORDER BY host) - 1 AS host_id, host "
        "FROM calls WHERE host IS NOT NULL GROUP BY host"
    )
    return [row["host"] for row in store.rows("SELECT host FROM hosts ORDER BY host_id")]


def read_calls(store: Store, origin_us: int) -> CallTable:
    """After `read_routes` and `read_hosts`."""
    columns = store.arrays(_CALLS, origin=origin_us, sources=SOURCES[1:])
    arrivals = Arrivals(*(columns[name] for name in Arrivals._fields))
    calls = EngineCalls(columns["row"], arrivals, columns["ttft"], columns["total"], columns["longest_gap"])
    return CallTable(calls, *(columns[name] for name in CallTable._fields[1:]))


def read_pauses(store: Store, origin_us: int, table: CallTable) -> Pauses:
    columns = store.arrays(_STALLS, origin=origin_us)
    position = np.full(store.value("SELECT coalesce(max(rowid), 0) + 1 FROM calls"), -1, np.int32)
    position[table.calls.row] = np.arange(len(table.route))
    call, start, end = position[columns["row"]], columns["start"], columns["start"] + columns["seconds"]
    order = np.lexsort((call, end))
    order = order[call[order] >= 0]
    return Pauses(call[order], start[order], end[order])
