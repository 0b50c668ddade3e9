"""The one table of calls, which is never changed once it is made. It lives in DuckDB.

`calls` has a row for each HTTP attempt, known by its `rowid`. It also holds the calls around the time window
and those of other tenants, since they occupy the same servers. A report is about the rows that are `counted`.
`stalls` has each call's long gaps.
"""

from collections.abc import Iterable
from urllib.parse import urlsplit

import msgspec
import numpy as np

from .._engine.arrays import Array
from .._names import CANCELLED, OK, RUNNING
from .._providers import HOSTED, hosted_provider
from .._traces.calls import MARGIN_SECONDS, microseconds
from .._traces.database import Database
from .._traces.documents import Record
from .._types import Fields
from . import missing_calls
from .missing_calls import DURATION, IN_WINDOW
from .options import Options
from .prompt_cache import CACHE_USE

# Traces with less of the calls are a sample. Calls under way at a window's end leave small gaps too.
MIN_SEEN_SHARE = 0.9
_SAME_SECONDS = 0.002  # times that differ by less were one time before they were rounded

_DROP_UNSELECTED = f"""
    DELETE FROM raw_calls
    WHERE (start_us < $since - {MARGIN_SECONDS}e6 AND start_us + ({DURATION}) * 1e6 < $since)
        OR start_us > $until + {MARGIN_SECONDS}e6
        OR ($service IS NOT NULL AND service IS DISTINCT FROM $service)"""

# Of the copies of a call, the one that ended is kept, or else the latest news of it. Earlier news of it does
# not count as a duplicate.
_DROP_COPIES = f"""
    DELETE FROM raw_calls WHERE rowid NOT IN (
        SELECT arg_max(rowid, if(outcome = '{RUNNING}', {DURATION} + decode, 'inf'::DOUBLE))
        FROM raw_calls GROUP BY trace_id, span_id, start_us)
    RETURNING outcome != '{RUNNING}'"""

# `localhost` is a different server on each machine. A pipeline may have dropped the attribute that marks
# streamed calls, which shows when no call with a first token has it. Lag that a stream made up is not in its
# span's duration.
_NAMED = f"""
    CREATE VIEW named AS
    SELECT rowid AS raw_row, * EXCLUDE (server, tenant, unsplit, streamed), nullif(tenant, '') AS tenant,
        server + unsplit AS unsplit, {DURATION} AS parts,
        least(parts, greatest(parts - client_lag, coalesce(duration, parts))) AS total,
        address || coalesce(':' || port, '')
            || if(several_hosts AND address IN ('localhost', '127.0.0.1', '::1'),
                  coalesce(' of ' || host, ''), '') AS server,
        streamed OR ttft IS NOT NULL OR (is_unmarked AND outcome != '{OK}') AS streamed,
        if(slow_reader, if(unread > 0, least(unread, decode), decode), 0) AS app_seconds
    FROM raw_calls, (
        SELECT min(host) < max(host) AS several_hosts,
            NOT coalesce(bool_or(streamed) FILTER (ttft IS NOT NULL), true) AS is_unmarked
        FROM raw_calls);
    CREATE TABLE tenants AS
    SELECT row_number() OVER (ORDER BY tenant) - 1 AS tenant_id, tenant FROM named GROUP BY tenant"""

_SERVERS = f"""
    CREATE TABLE servers AS
    SELECT row_number() OVER (ORDER BY server) - 1 AS server_id, server,
        count(cached_tokens) > 0 AS reports_cache,
        coalesce(list_contains($hosted::VARCHAR[], any_value(address)), false) AS is_hosted,
        if(is_hosted, '{HOSTED}', mode(engine)) AS software
    FROM named GROUP BY server"""

_CALLS = f"""
    CREATE TABLE calls AS
    WITH last_retries AS (
        SELECT retry_of AS first_attempt, max(retry_elapsed) AS last_elapsed
        FROM named WHERE retry_of IS NOT NULL GROUP BY retry_of),
    first_attempts AS (
        SELECT first_attempt, any_value(last_elapsed) AS last_elapsed, any_value(error_type) AS first_error
        FROM last_retries LEFT JOIN named ON span_id = first_attempt GROUP BY first_attempt)
    SELECT trace_id, span_id, response_id, request_id, start_us, tenant_id, named.tenant, server_id,
        named.server, software, is_hosted, service, host, model, replica, operation, outcome, error_type,
        source, sequence_id, coalesce(operation IN ('embeddings', 'rerank'), false) AS only_prompt,
        {IN_WINDOW} AS in_window,
        in_window AND ($tenant IS NULL OR named.tenant IS NOT DISTINCT FROM $tenant) AS counted,
        calls_per_seen, if(is_sample, calls_per_seen, 1) AS represents,  -- how many calls this one stands for
        if(is_sample, 0, coalesce(gap - 1, 0)) AS unfinished,  -- missing calls that began just before it

        pool_wait, network, queue, prefill, unsplit, named.decode - app_seconds AS decode,
        app_seconds AS unread, client_lag, lag_before_send, lag_before_first_token, total,
        -- For how long its first token may have lain unread, in a proxy or in the app.
        ttft - pool_wait - network - queue - prefill - unsplit AS in_no_phase,
        if(in_no_phase > {_SAME_SECONDS}, in_no_phase, 0) AS unread_wait,
        reported_queue + reported_prefill AS reported_wait, least(model_load, queue) AS model_load,
        pool_wait + network + least(model_load, queue) AS on_the_way,  -- to the engine's queue
        stall_count, stall_seconds, longest_gap, streamed, buffered, slow_reader, deferred,

        outcome = '{RUNNING}' AS running, outcome NOT IN ('{OK}', '{CANCELLED}', '{RUNNING}') AS failed,
        streamed AND ttft IS NULL AND named.decode = 0 AND outcome != '{OK}' AS no_first_token,
        coalesce(error_type ILIKE '%timeout%' OR error_type IN ('408', '504'), false) AS timed_out,
        no_first_token AND (outcome = '{CANCELLED}' OR timed_out) AS gave_up,
        retry_of, retry_elapsed,
        coalesce(retry_elapsed < last_elapsed, false) AS retried,  -- another followed
        if(failed, coalesce(error_type, outcome), first_error) AS first_error,

        ttft, coalesce(ttft, if(gave_up OR (running AND no_first_token), total - client_lag, NULL)) AS wait,
        coalesce(tpot, chunk_interval) AS per_token,
        tpot IS NULL AND chunk_interval IS NOT NULL AS from_chunks,
        -- As the app saw them. Release 0.2.0 wrote no TTFT for some calls that lagged.
        coalesce(ttft, if(lag_before_first_token > 0 AND named.decode > 0,
            pool_wait + network + unsplit, NULL))
            + if(retried, NULL, retry_elapsed + lag_before_first_token) AS app_ttft,
        retry_elapsed + total AS so_far,
        if(retried OR deferred OR outcome != '{OK}', NULL, so_far) AS app_total,
        input_tokens, output_tokens, reasoning_tokens, max_tokens, chunks, request_bytes, acceptance_rate,
        if(reports_cache AND input_tokens IS NOT NULL, coalesce(cached_tokens, 0), NULL) AS cached_tokens,
        prompt_tokens, held_share, previous_turn, prompt_fault, has_expired,
        coalesce(lost, 0)::BIGINT AS missed_tokens, coalesce(lost / prompt_tokens, 0) AS missed_share,
        coalesce(lost * token_seconds, 0) AS missed_seconds,
        -- Reasoning that the stream has no time for was hidden, if the wait has room for it.
        coalesce(first_answer - ttft, 0) AS shown_reasoning,
        reasoning_tokens * coalesce(tpot, (unsplit + named.decode) / nullif(output_tokens, 0))
            - shown_reasoning AS unshown,
        if(unshown BETWEEN shown_reasoning / 2 AND 2 * unsplit, unshown, 0) AS hidden_reasoning,
        -- How long its user saw nothing new: until the first token or the reply, or in an average stall.
        retry_elapsed + coalesce(wait + lag_before_first_token, total) AS app_wait,
        greatest(app_wait, stall_seconds / greatest(stall_count, 1)) AS slowness,

        -- Whether it met each target, as `slo.py` defines that. NULL where it cannot be judged.
        counted AND NOT (retried OR deferred) AS is_eligible,
        -- A call that is running, or that the app cancelled, has only its time so far. That can show a miss,
        -- but not that a target was met. An app that hangs up before the first token is due, as on a race's
        -- loser, was not kept waiting.
        failed OR (gave_up AND coalesce(so_far > ttft_slo, true)) AS is_lost,
        if(is_eligible AND streamed, if(is_lost OR (no_first_token AND so_far > ttft_slo), 'inf', app_ttft)
            <= ttft_slo, NULL) AS ttft_met,
        if(is_eligible AND streamed, if(is_lost, 'inf', per_token) <= tpot_slo, NULL) AS tpot_met,
        if(is_eligible, if(is_lost OR so_far > total_slo, 'inf', app_total) <= total_slo, NULL) AS total_met,
        least(ttft_met, tpot_met, total_met) AS all_met
    FROM named
    JOIN tenants ON named.tenant IS NOT DISTINCT FROM tenants.tenant JOIN slos USING (tenant_id)
    JOIN servers ON named.server IS NOT DISTINCT FROM servers.server
    LEFT JOIN sequences USING (sequence_id) LEFT JOIN cache_use USING (raw_row)
    LEFT JOIN (SELECT raw_row, gap FROM gaps WHERE gap > 1) USING (raw_row)
    LEFT JOIN first_attempts ON first_attempt = coalesce(retry_of, span_id)"""

_STALLS = """
    CREATE TABLE stalls AS
    SELECT DISTINCT calls.rowid AS row, (raw_stalls.start_us - calls.start_us) / 1e6 AS after_start, seconds
    FROM raw_stalls JOIN calls USING (trace_id, span_id);
    DROP VIEW named; DROP TABLE raw_calls; DROP TABLE raw_stalls; DROP TABLE gaps; DROP TABLE cache_use"""


class Store(Database):
    found = 0  # calls that were read, copies included
    duplicates = 0
    distinct = 0  # rows of `calls`
    counted = 0
    tenants: list[str | None]  # by `tenant_id`
    targets: Array  # a row for each field of `Slo`, and a column for each tenant; NaN is no target

    def fill(self, records: Iterable[Record], options: Options) -> None:
        self.options = options
        since, until = (moment and microseconds(moment) for moment in (options.since, options.until))
        window = {"since": since, "until": until}
        self.load(records)
        self.found = self.value("SELECT count(*) FROM raw_calls")
        self.db.execute(missing_calls.UPDATE_RUNNING)
        self.db.execute(_DROP_UNSELECTED, window | {"service": options.service})
        self.duplicates = sum(self.column(_DROP_COPIES))
        self.db.execute(missing_calls.FIND_GAPS, window).execute(missing_calls.SEQUENCES)
        if self.value(missing_calls.DROP_SAMPLED_RUNNING):
            self.db.execute(missing_calls.FIND_GAPS, window)

        addresses = self.column("SELECT DISTINCT address FROM raw_calls WHERE address IS NOT NULL")
        self.db.execute(_NAMED)
        self.db.execute(_SERVERS, {"hosted": [each for each in addresses if _is_hosted(each, options)]})
        self.tenants = self.column("SELECT tenant FROM tenants ORDER BY tenant_id")
        slos = [msgspec.structs.astuple(options.slo_for(tenant)) for tenant in self.tenants]
        ttft, tpot, total = self.targets = np.array(slos, float).reshape(-1, 3).T.copy()
        self.add_table("slos", tenant_id=np.arange(len(slos)), ttft_slo=ttft, tpot_slo=tpot, total_slo=total)
        self.db.execute(CACHE_USE).execute(_CALLS, window | {"tenant": options.tenant}).execute(_STALLS)
        self.distinct, self.counted = self.value("SELECT [count(*), count(*) FILTER (counted)] FROM calls")

    def seen_share(self, server_id: int | None = None) -> float | None:
        """The share of the calls made that the traces hold, from the gaps in their numbers."""
        share: float | None = self.value(
            "SELECT count(calls_per_seen) / sum(calls_per_seen) FROM calls "
            "WHERE in_window AND server_id = coalesce($server_id, server_id)",
            server_id=server_id,
        )
        return share

    def add_table(self, name: str, **columns: Array) -> None:
        """It reads the arrays in place, and replaces any earlier one of that name. NaN becomes NULL."""
        self.db.register(name, columns)

    def select(self, sql: str, rows: Iterable[int]) -> list[Fields]:
        """Run a query in which `wanted` is a table of those rows."""
        self.add_table("wanted", row=np.fromiter(rows, int))
        return self.rows(sql)


def _is_hosted(address: str, options: Options) -> bool:
    """The option may be a host, or be copied from a URL."""
    marked = (urlsplit(each if "//" in each else f"//{each}").hostname for each in options.hosted)
    return bool(hosted_provider(address)) or address.lower() in marked
