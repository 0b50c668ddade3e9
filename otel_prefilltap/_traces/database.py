"""A temporary DuckDB database, and the records of a source loaded into it as `raw_calls` and `raw_stalls`.

Values from traces or from the user reach SQL only as parameters.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import duckdb
import msgspec

from .._types import Fields
from .calls import SourceError, Stall, TracedCall
from .documents import Record

Kind = TypeVar("Kind", bound="Database")
_MEMORY_LIMIT = "600MB"  # past this, tables move to the temporary folder
_BATCH_RECORDS = 20_000  # enough that DuckDB's cost per statement does not matter
_TABLES: dict[type[Record], str] = {TracedCall: "raw_calls", Stall: "raw_stalls"}
_SQL_TYPES = {"StrType": "VARCHAR", "IntType": "BIGINT", "FloatType": "DOUBLE", "BoolType": "BOOLEAN"}


class Database:
    def __init__(self, folder: str) -> None:
        self.scratch = Path(folder, "scratch")  # a file from which it can read rows
        self.db = duckdb.connect(
            config={
                "memory_limit": _MEMORY_LIMIT,
                "temp_directory": folder,
                "preserve_insertion_order": False,
            }
        )
        self.db.execute("SET enable_progress_bar = false")

    def rows(self, sql: str, **parameters: Any) -> list[Fields]:
        cursor = self.db.execute(sql, parameters)
        columns = [column[0] for column in cursor.description]
        return [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]

    def tuples(self, sql: str, **parameters: Any) -> list[Any]:
        return self.db.execute(sql, parameters).fetchall()

    def value(self, sql: str, **parameters: Any) -> Any:
        """The first column of the first row."""
        return self.tuples(sql, **parameters)[0][0]

    def column(self, sql: str, **parameters: Any) -> list[Any]:
        """The first column of every row."""
        return [row[0] for row in self.tuples(sql, **parameters)]

    def arrays(self, sql: str, **parameters: Any) -> dict[str, Any]:
        """A numpy array for each column."""
        return self.db.execute(sql, parameters).fetchnumpy()

    def load(self, records: Iterable[Record]) -> None:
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

    def _insert(self, kind: type[Record], json_lines: bytes) -> None:
        self.scratch.write_bytes(json_lines)
        # Fields at their default are left out of the JSON.
        values = ", ".join(
            f"coalesce({field.name}, {field.default})" if field.default == 0 else field.name
            for field in msgspec.structs.fields(kind)
        )
        self.db.execute(
            f"INSERT INTO {_TABLES[kind]} SELECT {values} FROM read_ndjson(?, columns = {_columns(kind)})",
            [str(self.scratch)],
        )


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
def temporary(kind: type[Kind]) -> Iterator[Kind]:
    """A database of this class. Running out of room while it is in use raises SourceError."""
    try:
        with TemporaryDirectory(prefix="prefilltap-") as folder, (database := kind(folder)).db:
            yield database
    except BrokenPipeError:  # whoever reads our output has had enough
        raise
    except (OSError, BrokenExecutor, duckdb.IOException, duckdb.OutOfMemoryException) as error:
        cause = str(error).partition("\n")[0]
        raise SourceError(f"No room for these calls: {cause}. Narrow --since, or set TMPDIR.") from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB passes on a Ctrl-C
            raise KeyboardInterrupt from None
        raise
