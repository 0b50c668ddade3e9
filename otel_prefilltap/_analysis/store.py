"""The calls of a source as DuckDB tables: `calls`, `stalls`, `tenants`, `servers` and `groups`.

Values from traces or from the user reach SQL only as parameters.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import msgspec

from .._telemetry.providers import hosted_provider
from .._traces.calls import SourceError, Stall, TracedCall
from .._traces.documents import Record
from .diagnosis.advice import HOSTED
from .result import Options

_MEMORY_LIMIT = "900MB"  # past this, tables move to the temporary folder
_BATCH_RECORDS = 20_000

# Both scales go up fourfold. Bytes stand in where the server gave no count.
_PROMPT_LENGTH = """
    CASE WHEN input_tokens < 256 THEN 'under 256 tokens' WHEN input_tokens < 1024 THEN '256-1k tokens'
         WHEN input_tokens < 4096 THEN '1k-4k tokens' WHEN input_tokens < 16384 THEN '4k-16k tokens'
         WHEN input_tokens < 65536 THEN '16k-64k tokens' WHEN input_tokens >= 65536 THEN 'over 64k tokens'
         WHEN request_bytes < 1024 THEN 'under 1 kB' WHEN request_bytes < 4096 THEN '1-4 kB'
         WHEN request_bytes < 16384 THEN '4-16 kB' WHEN request_bytes < 65536 THEN '16-64 kB'
         WHEN request_bytes < 262144 THEN '64-256 kB' WHEN request_bytes >= 262144 THEN 'over 256 kB' END"""

# `localhost` is a different server on each machine.
_NAMED = f"""
    CREATE VIEW named AS
    SELECT * EXCLUDE (server, tenant), server AS undivided, nullif(tenant, '') AS tenant,
        {_PROMPT_LENGTH} AS prompt_length,
        address || coalesce(':' || port, '')
            || if(several_hosts AND address IN ('localhost', '127.0.0.1', '::1'),
                  coalesce(' of ' || host, ''), '') AS server,
        coalesce(source IN ('server', 'first_byte', 'estimated'), false) AS is_split,
        input_tokens::DOUBLE - least(coalesce(cached_tokens, 0), input_tokens) AS new_tokens,
        if(slow_reader, if(unread > 0, least(unread, decode), decode), 0) AS app_seconds
    FROM raw_calls, (SELECT min(host) < max(host) AS several_hosts FROM raw_calls)"""

_SERVERS = f"""
    CREATE TABLE servers AS
    SELECT row_number() OVER (ORDER BY server) - 1 AS server_id, server,
        if(list_contains($hosted::VARCHAR[], any_value(address)), '{HOSTED}', mode(engine)) AS engine,
        count(cached_tokens) > 0 AS reports_cache,
        sum(new_tokens * new_tokens) / nullif(sum(new_tokens), 0) AS long_prompt_tokens,
        quantile_cont(new_tokens / prefill, 0.99) FILTER (is_split AND prefill > 0) AS prefill_rate
    FROM named GROUP BY server"""

_CALLS = """
    CREATE TABLE calls AS
    SELECT trace_id, span_id, start_us, tenant_id, server_id, group_id, outcome, error_type,
        if(is_split, source, 'unknown') AS source, sequence_id, sequence_number,
        pool_wait, network, queue, if(is_split, prefill, 0) AS prefill,
        undivided + if(is_split, 0, named.prefill) AS unsplit,
        named.decode - app_seconds AS decode, app_seconds AS unread,
        pool_wait + network + queue + named.prefill + undivided + named.decode AS total,
        outcome NOT IN ('ok', 'cancelled') AS failed,
        ttft IS NULL AND named.decode = 0 AND outcome != 'ok' AND coalesce(
            outcome = 'cancelled' OR error_type ILIKE '%timeout%' OR error_type IN ('408', '504'), false
        ) AS gave_up,
        ttft, coalesce(ttft, if(gave_up, total, NULL)) AS wait,
        coalesce(tpot, chunk_interval) AS per_token,
        tpot IS NULL AND chunk_interval IS NOT NULL AS from_chunks,
        least(model_load, queue) AS model_load, stall_count, stall_seconds, buffered, slow_reader,
        input_tokens, output_tokens, request_bytes,
        if(reports_cache AND input_tokens IS NOT NULL, coalesce(cached_tokens, 0), NULL) AS cached_tokens
    FROM named
    JOIN tenants ON named.tenant IS NOT DISTINCT FROM tenants.tenant
    JOIN servers ON named.server IS NOT DISTINCT FROM servers.server
    JOIN groups ON {same_group}"""


class Store:
    def __init__(self, folder: str) -> None:
        self._batch_path = Path(folder, "batch.jsonl")
        self.db = duckdb.connect(
            config={
                "memory_limit": _MEMORY_LIMIT,
                "temp_directory": folder,
                "preserve_insertion_order": False,
            }
        )
        self.db.execute("SET enable_progress_bar = false")
        self.found = self.selected = self.distinct = 0

    def rows(self, sql: str, **parameters: Any) -> list[dict[str, Any]]:
        cursor = self.db.execute(sql, parameters)
        columns = [column[0] for column in cursor.description]
        return [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]

    def arrays(self, sql: str) -> dict[str, Any]:
        """A numpy array for each column."""
        return self.db.execute(sql).fetchnumpy()

    def trace_id(self, row: int) -> str:
        return str(self.rows("SELECT trace_id FROM calls WHERE rowid = $row", row=row)[0]["trace_id"])

    def fill(self, records: Iterable[Record], options: Options) -> None:
        for kind, table in _TABLES.items():
            columns = ", ".join(f"{name} {sql_type}" for name, sql_type in _columns(kind).items())
            self.db.execute(f"CREATE TABLE {table} ({columns})")
        # DuckDB takes in one batch on another core while the next is being parsed.
        with ThreadPoolExecutor(max_workers=1) as inserter:
            inserting = inserter.submit(lambda: None)
            for kind, json_lines in _batches(records):
                inserting.result()
                inserting = inserter.submit(self._insert, kind, json_lines)
            inserting.result()
        self._select(options)
        self._derive(options.by)

    def _insert(self, kind: type[Record], json_lines: bytes) -> None:
        self._batch_path.write_bytes(json_lines)
        # Fields at their default are left out of the JSON.
        values = ", ".join(
            f"coalesce({field.name}, {field.default})" if field.default == 0 else field.name
            for field in msgspec.structs.fields(kind)
        )
        self.db.execute(
            f"INSERT INTO {_TABLES[kind]} SELECT {values} FROM read_ndjson(?, columns = {_columns(kind)})",
            [str(self._batch_path)],
        )

    def _select(self, options: Options) -> None:
        self.found = self._count()
        self.db.execute(
            "DELETE FROM raw_calls WHERE start_us < $since OR start_us > $until "
            "OR ($service IS NOT NULL AND service IS DISTINCT FROM $service)",
            {
                "since": options.since and round(options.since.timestamp() * 1e6),
                "until": options.until and round(options.until.timestamp() * 1e6),
                "service": options.service,
            },
        )
        self.selected = self._count()
        self.db.execute(
            "DELETE FROM raw_calls WHERE rowid NOT IN "
            "(SELECT min(rowid) FROM raw_calls GROUP BY trace_id, span_id, start_us)"
        )
        self.distinct = self._count()

    def _count(self) -> int:
        return int(self.rows("SELECT count(*) AS n FROM raw_calls")[0]["n"])

    def _derive(self, by: tuple[str, ...]) -> None:
        self.db.execute(_NAMED)
        addresses = self.rows("SELECT DISTINCT address FROM raw_calls WHERE address IS NOT NULL")
        hosted = [row["address"] for row in addresses if hosted_provider(row["address"])]
        self.db.execute(_SERVERS, {"hosted": hosted})
        self.db.execute(
            "CREATE TABLE tenants AS "
            "SELECT row_number() OVER (ORDER BY tenant) - 1 AS tenant_id, tenant FROM named GROUP BY tenant"
        )
        by_size = "list_position($lengths, prompt_length)"
        order = ", ".join(by_size if dimension == "prompt_length" else dimension for dimension in by)
        self.db.execute(
            f"CREATE TABLE groups AS SELECT row_number() OVER (ORDER BY {order}) - 1 AS group_id, "
            f"{', '.join(by)} FROM named GROUP BY {', '.join(by)}",
            {"lengths": _PROMPT_LENGTH.split("'")[1::2]} if "prompt_length" in by else {},
        )
        same_group = " AND ".join(f"named.{key} IS NOT DISTINCT FROM groups.{key}" for key in by)
        self.db.execute(_CALLS.format(same_group=same_group))
        self.db.execute("CREATE TABLE stalls AS SELECT DISTINCT * FROM raw_stalls")
        self.db.execute("DROP VIEW named; DROP TABLE raw_calls; DROP TABLE raw_stalls")


_TABLES: dict[type[Record], str] = {TracedCall: "raw_calls", Stall: "raw_stalls"}
_SQL_TYPES = {"StrType": "VARCHAR", "IntType": "BIGINT", "FloatType": "DOUBLE", "BoolType": "BOOLEAN"}


def _batches(records: Iterable[Record]) -> Iterator[tuple[type[Record], bytes]]:
    encode_lines = msgspec.json.Encoder().encode_lines
    batches: dict[type[Record], list[Record]] = {kind: [] for kind in _TABLES}
    for record in records:
        batch = batches[type(record)]
        batch.append(record)
        if len(batch) == _BATCH_RECORDS:
            yield type(record), encode_lines(batch)
            batch.clear()
    yield from ((kind, encode_lines(batch)) for kind, batch in batches.items() if batch)


def _columns(kind: type[Record]) -> dict[str, str]:
    struct: Any = msgspec.inspect.type_info(kind)
    types = {field.name: getattr(field.type, "types", [field.type])[0] for field in struct.fields}
    return {name: _SQL_TYPES[type(field_type).__name__] for name, field_type in types.items()}


@contextmanager
def temporary_store() -> Iterator[Store]:
    try:
        with TemporaryDirectory(prefix="prefilltap-") as folder:
            store = Store(folder)
            with store.db:
                yield store
    except (OSError, BrokenExecutor, duckdb.IOException, duckdb.OutOfMemoryException) as error:
        cause = str(error).partition("\n")[0]
        raise SourceError(f"No room for these calls: {cause}. Narrow --since, or set TMPDIR.") from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB passes on a Ctrl-C
            raise KeyboardInterrupt from None
        raise
