"""Write sweep.csv a row at a time, and read it back, also as a spreadsheet has saved it."""

from pathlib import Path
from typing import Any, get_args

import msgspec

from ..._text import write_csv
from ..figures.row import Row
from ..files import file_errors, open_text
from ..table import Column, SavedTable, open_table, plain

_MAX_CHARS = 16 * 2**20
_FIELDS = msgspec.structs.fields(Row)
_TYPES = {field.name: (*get_args(field.type), field.type)[0] for field in _FIELDS}  # less `| None`
_RULES = {int: ("a whole number", "value >= 0 AND value % 1 = 0"), float: ("a number", "value >= 0"), str: ()}
_COLUMNS = {
    each.name: Column([plain(each.name)], each.required, *_RULES[_TYPES[each.name]]) for each in _FIELDS
}


def write_row(path: Path, row: Row, *, is_first: bool) -> None:
    """The first row replaces the file, so a sweep that fails to start spares the one before."""
    with file_errors(f"Cannot write {path}."), open(path, "w" if is_first else "a", encoding="utf-8") as file:
        write_csv(file, [Row.__struct_fields__] * is_first + [msgspec.structs.astuple(row)])


def read_rows(path: Path, decimal: str | None) -> list[Row]:
    """Columns that are not ours are passed over: a user's own, or those of a later release."""
    with (
        file_errors(f"Cannot read {path}."),
        open_text(path) as (_, file),
        open_table(file, _COLUMNS, decimal) as table,
    ):
        if not table.read(_MAX_CHARS):
            raise ValueError(f"It is over {_MAX_CHARS >> 20} MB, which no sweep is.")
        return _rows(table)


def _rows(table: SavedTable) -> list[Row]:
    numeric = [name for name in table.positions if _TYPES[name] is not str]
    cells: dict[str, Any] = dict(zip(numeric, table.numbers(numeric), strict=True))
    for name in table.positions.keys() - numeric:  # `write_csv` put an apostrophe before a formula
        cells[name] = table.select(rf"coalesce(regexp_replace({name}, '(^|;)''', '\1', 'g'), '')")
    for name, minimum in {
        "input_length": 1,
        "concurrency": 1,
        "errors": 0,
        "samples": cells["errors"],
    }.items():
        table.refuse_any(~(cells[name] >= minimum), name, "no sweep has")
    rows: dict[tuple[int, int], Row] = {}
    for at in range(len(cells["samples"])):
        known = {name: column[at] for name, column in cells.items() if str(column[at]) not in ("", "nan")}
        row = Row(**{name: _TYPES[name](value) for name, value in known.items()})
        if rows.setdefault((row.input_length, row.concurrency), row) is not row:
            raise table.bad_cell(at, "concurrency", "an earlier line has at the same input length")
    return list(rows.values())
