"""Write sweep.csv a row at a time, and read it back, also as a spreadsheet has saved it."""

import csv
import io
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, get_args

import msgspec

from ..._load.sweep_row import Row
from ..._load.workload_cells import number
from ..._load.workload_table import SEPARATORS, plain, split
from ..._text import listed, shorten, write_csv
from ..load import failure

MOST_BYTES = 16 * 2**20
_HEADER_LINES = 50
_FIELDS = {plain(field.name): field for field in msgspec.structs.fields(Row)}
_REQUIRED = {key for key, field in _FIELDS.items() if field.required}

_Cells = dict[str, str]  # by key of _FIELDS


def write_row(path: Path, row: Row, *, is_first: bool) -> None:
    """The first row replaces the file, so a sweep that fails to start spares the one before."""
    text = io.StringIO()
    write_csv(text, [msgspec.structs.asdict(row)])
    try:
        with open(path, "w" if is_first else "a", encoding="utf-8", newline="") as file:
            file.write(text.getvalue() if is_first else text.getvalue().partition("\n")[2])
    except OSError as error:
        raise failure(f"Cannot write {path}: {error.strerror}.") from None


def read_rows(path: Path) -> list[Row]:
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError(f"It is over {MOST_BYTES // 2**20} MB, which no sweep is.")
        text = data.decode(json.detect_encoding(data), "backslashreplace")
        return _parse(io.StringIO(text, newline="").readlines())
    except (OSError, ValueError, csv.Error) as error:
        raise failure(f"Cannot read {path}. {getattr(error, 'strerror', None) or error}") from None


def _parse(lines: list[str]) -> list[Row]:
    records = list(_records(lines))
    if not records:
        raise ValueError("It has a header but no rows.")
    readings, errors = [], []
    for decimal in ".,":
        rows: list[Row] = []
        try:
            rows.extend(_row(line, cells, decimal) for line, cells in records)
            readings.append(rows)
        except ValueError as error:
            errors.append((len(rows), error))
    if not readings:
        raise max(errors, key=lambda failed: failed[0])[1]
    if readings[0] != readings[-1]:
        raise ValueError("Its numbers can be read with a decimal point or a decimal comma. Show 2 decimals.")
    seen: dict[tuple[int, int], int] = {}
    for (line, _), row in zip(records, readings[0], strict=True):
        if (first := seen.setdefault((row.input_length, row.concurrency), line)) != line:
            raise ValueError(f"Lines {first} and {line} have the same input length and concurrency.")
    return readings[0]


def _records(lines: list[str]) -> Iterator[tuple[int, _Cells]]:
    """Columns that are not ours are passed over: a user's own, or those of a later release."""
    for (at, line), separator in product(enumerate(lines[:_HEADER_LINES]), SEPARATORS):  # noqa: B007
        keys = list(map(plain, split(line, separator)))
        if _REQUIRED.issubset(keys):
            break
    else:
        wanted = listed(field.name for field in _FIELDS.values() if field.required)
        raise ValueError(f"It is not a sweep's CSV, which has the columns {wanted}.")
    if twice := [key for key in keys if key in _FIELDS and keys.count(key) > 1]:
        raise ValueError(f"It has two columns named {_FIELDS[twice[0]].name}.")
    reader = csv.reader(lines[at + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        line_number, filled = at + 1 + reader.line_num, [cell for cell in cells if cell.strip()]
        is_note = len(cells) == 1 and cells[0].startswith(("# ", "```"))
        if not filled or is_note or plain(filled[0]) == "total" or list(map(plain, cells)) == keys:
            continue
        if any(map(str.strip, cells[len(keys) :])):
            raise ValueError(f"Line {line_number} has {len(cells)} cells for {len(keys)} columns.")
        yield (
            line_number,
            {key: cell.strip() for key, cell in zip(keys, cells, strict=False) if key in _FIELDS},
        )


def _row(line: int, cells: _Cells, decimal: str) -> Row:
    values: dict[str, Any] = {}
    for key, field in _FIELDS.items():
        cell, kind = cells.get(key, ""), (*get_args(field.type), field.type)[0]
        if not (cell or field.required):
            continue
        try:
            values[field.name] = cell.removeprefix("'") if kind is str else _figure(cell, decimal, kind)
        except ValueError:
            found = f'"{shorten(cell, 60)}"' if cell else "empty"
            wanted = "a whole number" if kind is int else "a number"
            raise ValueError(f"On line {line}, {field.name} is {found}, which is not {wanted}.") from None
    row = Row(**values)
    if not (row.input_length and row.concurrency and row.samples >= max(row.errors, 1)):
        raise ValueError(
            f"Line {line} has a length, concurrency or samples of 0, or more errors than samples."
        )
    return row


def _figure(cell: str, decimal: str, kind: type[float]) -> float:
    value = number(decimal, cell)
    if value < 0 or kind(value) != value:
        raise ValueError
    return kind(value)
