"""Read a table as a person or a spreadsheet saved it: a workload, or sweep.csv. JSON Lines is one too.

DuckDB splits the rows and converts the cells. A cell such as `1.250` or `04/03/2025` can be read in two ways,
so a column is read in each. Those that fit every cell must agree, or the file is refused, and the message
names the option that settles it.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, TextIO

import duckdb
import numpy as np
from numpy.typing import NDArray

from .._text import listed, shorten
from .._traces.database import Database, temporary

Values = NDArray[np.float64]  # one a row: NaN for an empty cell, infinity for one that cannot be read

_SEPARATORS = ",;\t|"
_JSON = "{}"  # stands in for the separator of JSON Lines, being an empty row there as a separator is in CSV
_MAX_TITLE_LINES = 50  # so that a file that is no table is refused at once
_MAX_LINE_CHARS = 2**20
_SPARE_COLUMNS = 8  # to the right of the header, where spreadsheets leave empty cells
_MAX_JSON_KEYS = 200  # the commonest are taken for columns
_SAME = 1e-5  # two readings that differ by less differ only by rounding
_NO_DATA = r"(?i)^\s*($|# |```|((grand )?totals?|sum)\b)"  # an empty row, a note, or totals


@dataclass(frozen=True)
class Column:
    spellings: Sequence[str]  # of its heading, as `plain` gives them, best first
    required: bool = False
    expected: str = "a number"  # for the message about a cell that is not
    fits: str = "true"  # an SQL condition on `value`


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


@contextmanager
def open_table(file: TextIO, columns: Mapping[str, Column], decimal: str | None) -> Iterator["SavedTable"]:
    """The first of `columns` must hold a number or a time. All that a table raises is ValueError."""
    with temporary(Database) as database:
        yield SavedTable(file, columns, decimal, database)


class SavedTable:
    def __init__(
        self, file: TextIO, columns: Mapping[str, Column], decimal: str | None, database: Database
    ) -> None:
        self._file, self._columns, self._decimal = file, columns, decimal
        head = list(islice(iter(lambda: file.readline(_MAX_LINE_CHARS), ""), _MAX_TITLE_LINES))
        self.header_line, self._separator, self.headings = _find_header(head, columns)
        self.is_json = self._separator == _JSON
        self.positions = _match(self.headings, columns)
        self._unread = "".join(head[self.header_line :])
        self._copy, self._quotes, self._lines = database.scratch, 0, self.header_line
        self._database = database
        self._database.db.execute("SET preserve_insertion_order = true; SET TimeZone = 'UTC'")

    def read(self, chars: int) -> bool:
        """Read about this many more characters of rows. Return whether the file has ended."""
        with open(self._copy, "a", encoding="utf-8") as copy:  # DuckDB reads only files, and few encodings
            while text := self._unread + self._file.read(_MAX_LINE_CHARS):
                text += self._file.readline(_MAX_LINE_CHARS)
                self._unread = ""
                text = text.removesuffix("\n") + "\n"
                # DuckDB would skip a blank line, and so number the later ones wrongly.
                copy.write(re.sub(r"(?m)^ *\n", self._separator + "\n", text.replace("\ufeff", "")))
                chars -= len(text)
                self._quotes += text.count('"')
                self._lines += text.count("\n")
                if chars <= 0 and self._quotes % 2 == 0:  # not inside a quoted cell
                    break
        try:
            if self.is_json:  # A record leaves out what it does not have.
                keys = self._database.column(
                    "SELECT key FROM (SELECT unnest(json_keys(json)) AS key FROM read_ndjson_objects($path)) "
                    f"GROUP BY key ORDER BY count(*) DESC, key LIMIT {_MAX_JSON_KEYS}",
                    path=str(self._copy),
                )
                self.headings += [key for key in keys if key not in self.headings]
                self.positions = _match(self.headings, self._columns)
            self._load()
        except duckdb.InvalidInputException as error:
            fault = "is not JSON" if self.is_json else "has a stray quotation mark, or far too many cells"
            raise ValueError(f"One of its lines {fault}.") from error
        return not text

    def heading(self, name: str) -> str:
        return self.headings[self.positions[name]]

    def select(self, sql: str) -> NDArray[Any]:
        """An entry a row. In `sql`, a column's name stands for its text, which is NULL if it is empty."""
        values = self._database.arrays(f"SELECT {sql} AS value FROM cells")["value"]
        return np.asarray(values)

    def texts(self, name: str) -> NDArray[Any]:
        """A column that is not there is empty."""
        return self.select(f"nfc_normalize(coalesce({name}, ''))" if name in self.positions else "''")

    def convert(self, name: str, sql: str) -> Values:
        """`sql` gives a number for the column's text, or NULL if it cannot."""
        return self.select(f"if({name} IS NULL, 'nan'::DOUBLE, coalesce({sql}, 'inf'::DOUBLE))")

    def numbers(self, names: Sequence[str]) -> Sequence[Values]:
        """These columns, which share one decimal mark."""
        marks = {"point": (".", ","), "comma": (",", ".")}
        if (
            self._separator in (",", _JSON) and not self._decimal
        ):  # such a file's points are never for thousands
            marks["comma"] = (",", "")
        if self._decimal:
            marks = {self._decimal: marks[self._decimal]}
        elif not self.select(f"bool_or(regexp_matches(concat({', '.join(names)}), '[.,]'))")[0]:
            del marks["comma"]  # it would give the same
        readings = {
            way: [self.convert(name, self._number(name, *marks[way])) for name in names] for way in marks
        }
        return self.settle(names, readings, "--decimal")

    def settle(
        self, names: Sequence[str], readings: Mapping[str, Sequence[Values]], option: str
    ) -> Sequence[Values]:
        """The values on which all readings that fit agree. They are keyed by their value of `option`."""
        unfit = {way: np.argwhere(np.isinf(values).T)[:1].tolist() for way, values in readings.items()}
        fitting = [way for way in readings if not unfit[way]]
        if not fitting:
            [(row, column)] = max(unfit.values())
            raise self.bad_cell(row, names[column])
        for way in fitting[1:]:
            same = np.isclose(readings[way], readings[fitting[0]], rtol=0, atol=_SAME, equal_nan=True)
            choices = " or ".join(f"{option} {each}" for each in fitting)
            for name, agrees in zip(names, same, strict=True):
                self.refuse_any(~agrees, name, f"can be read in two ways. Give {choices}")
        return readings[fitting[0]]

    def refuse_any(self, rows: NDArray[np.bool_], name: str, why: str = "") -> None:
        if rows.any():
            raise self.bad_cell(int(rows.argmax()), name, why)

    def bad_cell(self, row: int, name: str, why: str = "") -> ValueError:
        [cell] = self._database.rows(f"SELECT line, {name} AS text FROM cells LIMIT 1 OFFSET {row}")
        text = f'"{shorten(cell["text"], 60)}"' if cell["text"] else "empty"
        why = why or f"is not {self._columns[name].expected}"
        return ValueError(f'On line {cell["line"]}, "{self.heading(name)}" is {text}, which {why}.')

    def _number(self, name: str, decimal: str, thousands: str) -> str:
        gap = f"[{thousands} ''\u2019\u00a0\u202f]"
        pattern = rf"-?(\d*|[1-9]\d{{0,2}}({gap}\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d{{1,2}})?"
        digits = f"replace(regexp_replace({name}, '{gap}', '', 'g'), ',', '.')"
        value = f"TRY_CAST({digits} AS DOUBLE)"
        fits = self._columns[name].fits
        return f"if(regexp_full_match({name}, '{pattern}') AND {fits.replace('value', value)}, {value}, NULL)"

    def _load(self) -> None:
        """Make `cells`, less empty rows, notes, totals and the header again where files were joined."""
        width = len(self.headings)
        first = next(iter(self.positions))
        raw = {f"c{position}": "VARCHAR" for position in range(width + _SPARE_COLUMNS)}
        cells = (f"nullif(trim(c{at}, ' \t\u00a0'), '') AS {name}" for name, at in self.positions.items())
        reader = f"""read_csv($path, columns = {raw}, sep = '{self._separator}', quote = '"', escape = '"',
            header = false, auto_detect = false, null_padding = true, parallel = false)"""
        if self.is_json:
            pointer = "'/' || replace(replace($keys[{}], '~', '~0'), '/', '~1')"  # a bare `$id` is a path
            values = (f"json ->> ({pointer.format(at + 1)}) AS {name}" for at, name in enumerate(raw))
            reader = f"(SELECT {', '.join(values)} FROM read_ndjson_objects($path))"
        self._database.rows(
            f"""CREATE OR REPLACE TABLE cells AS SELECT * EXCLUDE (whole) FROM (
                SELECT {", ".join(cells)}, concat_ws(' ', {", ".join(raw)}) AS whole,
                    trim(concat({", ".join(list(raw)[width:])})) <> '' AS too_wide,
                    len(whole) - len(replace(whole, chr(10), '')) AS breaks,
                    $header + sum(breaks + 1) OVER (ROWS UNBOUNDED PRECEDING) - breaks AS line,
                    NOT regexp_matches(coalesce({first}, ''), '^([A-Za-z]+ )?[0-9]')
                        AND (regexp_matches(whole, $no_data) OR {first} = $keys[$first]) AS is_skipped
                FROM {reader})""",
            path=str(self._copy),
            keys=self.headings,
            first=self.positions[first] + 1,
            header=self.header_line,
            no_data=_NO_DATA,
        )
        # DuckDB drops the rest of the file without a word.
        line = self._database.value("SELECT max(line + breaks) FROM cells")
        if line and line < self._lines:
            raise ValueError(f"A quotation mark on line {line} is not closed.")
        self._database.rows("DELETE FROM cells WHERE is_skipped")
        if line := self._database.value("SELECT min(line) FROM cells WHERE too_wide"):
            raise ValueError(
                f"Line {line} has more cells than the {width} columns. "
                f"Put quotation marks around a value that holds a {self._separator!r}."
            )
        if not self._database.value("SELECT count(*) FROM cells"):
            raise ValueError("It has a header but no rows.")


def _match(headings: Sequence[str], columns: Mapping[str, Column]) -> dict[str, int]:
    """The position of each column that is there."""
    words = list(map(plain, headings))
    positions = {}
    for name, column in columns.items():
        if spelling := next((each for each in column.spellings if each in words), None):
            positions[name] = words.index(spelling)
            if words.count(spelling) > 1:
                raise ValueError(f'It has two columns named "{headings[positions[name]]}".')
    return positions


def _split(line: str, separator: str) -> list[str]:
    if line.lstrip().startswith("{"):
        return re.findall(r'"([^"]*)"\s*:', line) if separator == _JSON else []
    if separator == _JSON:
        return []
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(head: list[str], columns: Mapping[str, Column]) -> tuple[int, str, list[str]]:
    """The number, separator and cells of the first line that names the required columns.

    A file that begins with numbers has no header, which is line 0, and has `columns` in their order.
    """
    required = [name for name, column in columns.items() if column.required]
    lines = [(number, line) for number, line in enumerate(head, 1) if line.strip()]
    misses = []
    for (number, line), separator in product(lines, [*_SEPARATORS, _JSON]):
        cells = _split(line, separator)
        found = _match(cells, columns)
        if not (missing := [name for name in required if name not in found]):
            return 0 if separator == _JSON else number, separator, cells
        has_numbers = all(cell[:1].isdigit() for cell in cells[: len(required)])
        if number == lines[0][0] and has_numbers and 0 <= len(cells) - len(required) <= 1:
            return 0, separator, list(columns)[: len(cells)]
        misses.append((len(missing), -len(cells), number, missing, cells))
    if not misses:
        raise ValueError("It is empty.")
    *_, number, missing, cells = min(misses)
    headings = listed((f'"{shorten(cell, 40)}"' for cell in cells), 10)
    raise ValueError(f"It has no column for {listed(missing)}: line {number} has {headings}.")
