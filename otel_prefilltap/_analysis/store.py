"""The calls of a source as DuckDB tables: `calls`, `stalls`, `tenants` and `servers`.

`calls` has a row for each HTTP attempt, with the fields of `TracedCall` and the columns of `_CALLS`. It also
holds the calls around the time window and those of other tenants, since they occupy the same servers.
Statistics cover only the rows that are `counted`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from .. import _names as names
from .._providers import hosted_provider
from .._traces.calls import DURATION_FIELDS, MARGIN_SECONDS
from .._traces.database import Database, temporary_folder
from .._traces.documents import Record
from .diagnosis.advice import HOSTED
from .options import Options

_DURATION = " + ".join(f"raw_calls.{name}" for name in DURATION_FIELDS)

_IN_WINDOW = "coalesce(start_us >= $since, true) AND coalesce(start_us <= $until, true)"

# A running call is listed again by the time that its age has doubled, and when its first token comes. So it
# has gone on in the same phase until its process's last sign of life, unless that listing is overdue. Then
# it has ended, and its span was sampled out or lost.
_LISTING_SLACK_SECONDS = 5
_UPDATE_RUNNING = f"""
    CREATE TEMP TABLE unlisted AS
    SELECT rowid AS row, max(start_us / 1e6 + {_DURATION}) OVER (PARTITION BY sequence_id)
        - (start_us / 1e6 + {_DURATION}) AS seconds
    FROM raw_calls WHERE sequence_id IS NOT NULL QUALIFY outcome = '{names.RUNNING}';
    DELETE FROM raw_calls USING unlisted
    WHERE raw_calls.rowid = row AND seconds > {_DURATION} + {_LISTING_SLACK_SECONDS};
    UPDATE raw_calls SET decode = decode + if(decode > 0, seconds, 0),
        server = server + if(server > 0, seconds, 0)
    FROM unlisted WHERE raw_calls.rowid = row"""

# Each process numbers its calls, sampled or not, so the gaps show how many are missing. A sample's gaps are
# spread evenly, and each call seen stands for several. Where most calls are there, or more of them follow
# one another than chance allows, the gaps are calls that have not ended, and nothing stands for those.
_MAX_SAMPLE_SHARE, _CHANCE_ERRORS = 0.6, 4
_SEQUENCES = f"""
    CREATE TABLE sequences AS
    WITH gaps AS (
        SELECT sequence_id, sequence_number - lag(sequence_number)
            OVER (PARTITION BY sequence_id ORDER BY sequence_number) AS gap
        FROM raw_calls WHERE {_IN_WINDOW})
    SELECT sequence_id, avg(gap) AS calls_per_seen, 1 / calls_per_seen < {_MAX_SAMPLE_SHARE}
        AND avg((gap = 1)::INT) < 1 / calls_per_seen + {_CHANCE_ERRORS} / sqrt(sum(gap)) AS is_sample
    FROM gaps WHERE gap > 0 GROUP BY sequence_id"""

# In a sample, a listing may have passed the sampler where the call's own span did not.
_DROP_SAMPLED_RUNNING = f"""
    DELETE FROM raw_calls USING sequences
    WHERE raw_calls.sequence_id = sequences.sequence_id AND is_sample AND outcome = '{names.RUNNING}';
    DROP TABLE sequences"""

_DROP_UNSELECTED = f"""
    DELETE FROM raw_calls
    WHERE (start_us < $since - $margin AND start_us + ({_DURATION}) * 1e6 < $since)
        OR start_us > $until + $margin OR ($service IS NOT NULL AND service IS DISTINCT FROM $service)"""

# Of the copies of a call, the one that ended is kept, or else the latest news of it.
_DROP_COPIES = f"""
    DELETE FROM raw_calls WHERE rowid NOT IN (
        SELECT arg_max(rowid, if(outcome = '{names.RUNNING}', {_DURATION} + decode, 'inf'::DOUBLE))
        FROM raw_calls GROUP BY trace_id, span_id, start_us)"""

# `localhost` is a different server on each machine. A pipeline may have dropped the attribute that marks
# streamed calls, which shows when no call with a first token has it.
_NAMED = f"""
    CREATE VIEW named AS
    SELECT * EXCLUDE (server, tenant, unsplit, streamed), nullif(tenant, '') AS tenant,
        server + unsplit AS unsplit, {_DURATION} AS total,
        address || coalesce(':' || port, '')
            || if(several_hosts AND address IN ('localhost', '127.0.0.1', '::1'),
                  coalesce(' of ' || host, ''), '') AS server,
        streamed OR ttft IS NOT NULL OR (is_unmarked AND outcome != '{names.OK}') AS streamed,
        input_tokens::DOUBLE - least(coalesce(cached_tokens, 0), input_tokens) AS new_tokens,
        if(slow_reader, if(unread > 0, least(unread, decode), decode), 0) AS app_seconds
    FROM raw_calls, (
        SELECT min(host) < max(host) AS several_hosts,
            NOT coalesce(bool_or(streamed) FILTER (ttft IS NOT NULL), true) AS is_unmarked
        FROM raw_calls)"""

_TENANTS = """
    CREATE TABLE tenants AS
    SELECT row_number() OVER (ORDER BY tenant) - 1 AS tenant_id, tenant FROM named GROUP BY tenant"""

_SERVERS = f"""
    CREATE TABLE servers AS
    SELECT row_number() OVER (ORDER BY server) - 1 AS server_id, server,
        if(list_contains($hosted::VARCHAR[], any_value(address)), '{HOSTED}', mode(engine)) AS engine,
        count(cached_tokens) > 0 AS reports_cache,
        sum(new_tokens * new_tokens) / nullif(sum(new_tokens), 0) AS long_prompt_tokens,
        quantile_cont(new_tokens / prefill, 0.99) FILTER (prefill > 0) AS prefill_rate
    FROM named GROUP BY server"""

_CALLS = f"""
    CREATE TABLE calls AS
    WITH last_retries AS (
        SELECT retry_of AS first_attempt, max(retry_elapsed) AS last_elapsed
        FROM named WHERE retry_of IS NOT NULL GROUP BY retry_of)
    SELECT trace_id, span_id, response_id, start_us, tenant_id, server_id,
        service, host, model, replica, operation, outcome, error_type, source, sequence_id, sequence_number,
        {_IN_WINDOW} AS in_window,
        in_window AND ($tenant IS NULL OR named.tenant IS NOT DISTINCT FROM $tenant) AS counted,
        calls_per_seen, if(is_sample, calls_per_seen, 1) AS represents,  -- how many calls this one stands for
        -1 AS group_id,  -- set by `statistics.describe`, for the rows that are counted

        pool_wait, network, queue, prefill, unsplit, named.decode - app_seconds AS decode,
        app_seconds AS unread, client_lag, lag_before_send, lag_before_first_token, total,
        reported_queue, reported_prefill, least(model_load, queue) AS model_load,
        stall_count, stall_seconds, longest_gap, streamed, buffered, slow_reader, deferred,

        outcome = '{names.RUNNING}' AS running,
        outcome NOT IN ('{names.OK}', '{names.CANCELLED}', '{names.RUNNING}') AS failed,
        streamed AND ttft IS NULL AND named.decode = 0 AND outcome != '{names.OK}' AS no_first_token,
        error_type ILIKE '%timeout%' OR error_type IN ('408', '504') AS timed_out,
        no_first_token AND coalesce(outcome = '{names.CANCELLED}' OR timed_out, false) AS gave_up,
        retry_elapsed, coalesce(retry_elapsed < last_elapsed, false) AS retried,  -- a later attempt followed

        ttft, coalesce(ttft, if(gave_up OR (running AND no_first_token), total - client_lag, NULL)) AS wait,
        coalesce(tpot, chunk_interval) AS per_token,
        tpot IS NULL AND chunk_interval IS NOT NULL AS from_chunks,
        input_tokens, output_tokens, max_tokens, chunks, request_bytes,
        if(reports_cache AND input_tokens IS NOT NULL, coalesce(cached_tokens, 0), NULL) AS cached_tokens
    FROM named
    JOIN tenants ON named.tenant IS NOT DISTINCT FROM tenants.tenant
    JOIN servers ON named.server IS NOT DISTINCT FROM servers.server
    LEFT JOIN sequences USING (sequence_id)
    LEFT JOIN last_retries ON first_attempt = coalesce(retry_of, span_id)"""


class Store(Database):
    found = 0  # calls in the source, copies included
    duplicates = 0
    distinct = 0  # rows of `calls`
    counted = 0

    def trace_id(self, row: int) -> str:
        return str(self.value("SELECT trace_id FROM calls WHERE rowid = $row", row=row))

    def update_calls(self, rows: Any, columns: Mapping[str, Any]) -> None:
        """Set columns of the calls with these `rowid`s. Each is a numpy array of numbers, or one text."""
        texts = {name: value for name, value in columns.items() if isinstance(value, str)}
        numbers = {name: value for name, value in columns.items() if name not in texts}
        values = [f"{name} = ${name}" for name in texts] + [f"{name} = changes.{name}" for name in numbers]
        self.db.register("changes", {"row": rows, **numbers})
        self.db.execute(f"UPDATE calls SET {', '.join(values)} FROM changes WHERE calls.rowid = row", texts)
        self.db.unregister("changes")

    def fill(self, records: Iterable[Record], options: Options) -> None:
        window = {
            "since": options.since and round(options.since.timestamp() * 1e6),
            "until": options.until and round(options.until.timestamp() * 1e6),
        }
        self.load(records)
        self.found = self.value("SELECT count(*) FROM raw_calls")
        self.db.execute(_UPDATE_RUNNING)
        self.db.execute(
            _DROP_UNSELECTED, window | {"margin": MARGIN_SECONDS * 10**6, "service": options.service}
        )
        count_ended = f"SELECT count(*) FROM raw_calls WHERE outcome != '{names.RUNNING}'"
        ended = self.value(count_ended)
        self.db.execute(_DROP_COPIES)
        self.duplicates = ended - self.value(count_ended)

        self.db.execute(_SEQUENCES, window).execute(_DROP_SAMPLED_RUNNING).execute(_SEQUENCES, window)

        addresses = self.rows("SELECT DISTINCT address FROM raw_calls WHERE address IS NOT NULL")
        self.db.execute(_NAMED)
        self.db.execute(_TENANTS)
        self.db.execute(
            _SERVERS, {"hosted": [row["address"] for row in addresses if _is_hosted(row["address"], options)]}
        )
        self.db.execute(_CALLS, window | {"tenant": options.tenant})
        self.db.execute("CREATE TABLE stalls AS SELECT DISTINCT * FROM raw_stalls")
        self.db.execute("DROP VIEW named; DROP TABLE raw_calls; DROP TABLE raw_stalls")
        self.distinct, self.counted = self.value("SELECT [count(*), count(*) FILTER (counted)] FROM calls")


def _is_hosted(address: str, options: Options) -> bool:
    """The option may be a host, or be copied from a URL."""
    marked = (urlsplit(each if "//" in each else f"//{each}").hostname for each in options.hosted)
    return bool(hosted_provider(address)) or address.lower() in marked


@contextmanager
def temporary_store() -> Iterator[Store]:
    with temporary_folder() as folder:
        store = Store(folder)
        with store.db:
            yield store
