"""A workload in a CSV file: the Azure LLM inference traces, BurstGPT, or one's own."""

import csv
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product
from typing import TextIO

import numpy as np

from .._text import counted, listed, shorten
from .workload import MAX_CALLS, Arrival, Values, Window, Workload, WorkloadError, too_many_calls
from .workload_cells import Counts, Times

MAX_ROWS = 30_000_000
SEPARATORS = ",;\t|"
_HEADER_LINES, _LINE_CHARS = 50, 2**20
_BATCH_ROWS = 500
_LEAST_ROWS = 100_000  # If so many are in order of time, the file is read no further than the window.


def _spellings(*parts: str) -> list[str]:
    """Each part is a choice among its words, of which `-` is none."""
    return ["".join(words).replace("-", "") for words in product(*map(str.split, parts))]


_UNITS = {"": None, "s": 1.0, "ms": 1e-3, "us": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9, "min": 60.0, "utc": None}
_UNITS |= {"sec": 1.0, "secs": 1.0, "seconds": 1.0, "millis": 1e-3, "milliseconds": 1e-3, "minutes": 60.0}
_TIME_NAMES = (
    "timestamp arrivaltime arrival arrivedat time datetime starttime start sentat createdat offset ts t"
)
_TIME_UNITS = {name + suffix: unit for name in [*_TIME_NAMES.split(), ""] for suffix, unit in _UNITS.items()}
del _TIME_UNITS[""]
# Where a file has several names for one thing, the earliest here is taken.
_NAMES = {
    "time": [*_TIME_UNITS, "date"],
    "input tokens": [
        *_spellings("- num n", "input prompt context request prefill in", "tokens tokencount length len"),
        *("tokensin", "input", "isl"),
    ],
    "output tokens": [
        *_spellings(
            "- num n", "output completion generated response decode out", "tokens tokencount length len"
        ),
        *("tokensout", "output", "osl", "maxtokens"),
    ],
    "tenant": _spellings("tenant customer", "- id name"),
}
_REQUIRED = ("time", "input tokens", "output tokens")


@dataclass
class _Layout:
    separator: str
    first_line: int  # of the data, counted from 0
    headings: Sequence[str]
    positions: dict[str, int]  # by key of _NAMES, and "date" if that is a column apart from the time


def read_table(file: TextIO, window: Window, tenant_column: str | None) -> Workload:
    lines = iter(lambda: file.readline(_LINE_CHARS), "")
    head = list(islice(lines, _HEADER_LINES))
    layout = _find_layout(head)
    if tenant_column:
        layout.positions["tenant"] = _position_of(tenant_column, layout.headings)
    rows = _rows(chain(head[layout.first_line :], lines), layout)
    first = next(rows, None)
    if first is None:
        raise WorkloadError("It has a header but no rows.")

    name, *count_names = (layout.headings[layout.positions[key]].strip() for key in _REQUIRED)
    inputs, outputs = map(Counts, count_names)
    times = Times(name, first[1], _TIME_UNITS.get(plain(name)), layout.separator, (inputs, outputs))
    tenants: list[str] = []
    rows, next_look, notes = chain([first], rows), _LEAST_ROWS, []
    while batch := list(islice(rows, _BATCH_ROWS)):
        numbers, *cells, tenant_cells = zip(*batch, strict=True)
        for column, column_cells in zip((times, inputs, outputs), cells, strict=True):
            column.add(column_cells, numbers)
        tenants += tenant_cells
        if len(tenants) > MAX_ROWS:
            raise WorkloadError(f"It has over {MAX_ROWS:,} rows, and that part is not among them. Split it.")
        if len(tenants) >= next_look:
            next_look += len(tenants) // 5
            is_served = (inputs.readings()[0] > 0) & (outputs.readings()[0] > 0)
            if all(_covers(seconds[is_served], window) for seconds in times.readings()):
                notes.append(f"Read only the first {len(tenants):,} rows, which are in order of time.")
                break

    input_tokens, output_tokens = (column.values().astype(int) for column in (inputs, outputs))
    served = np.flatnonzero((input_tokens > 0) & (output_tokens > 0))
    if not len(served):
        raise WorkloadError("Every row has 0 input or output tokens, which marks a call that failed.")
    positions, seconds = window.select(times.values()[served])
    chosen = served[positions]
    sizes = input_tokens[chosen].tolist(), output_tokens[chosen].tolist()
    arrivals = list(map(Arrival, seconds, *sizes, (tenants[row] or None for row in chosen.tolist())))
    if len(set(seconds)) < len(seconds) and seconds[-1] and not np.any(np.mod(seconds, 1)):
        notes.append("The times are whole seconds, so the calls of each second are sent at once.")
    if not layout.first_line:
        notes.append(f"The file has no header, so its columns are taken as {listed(layout.headings)}.")
    if failed := len(tenants) - len(served):
        notes.append(
            f"Left out {failed:,} of the {counted(len(tenants), 'row')} read, for 0 input or output tokens, "
            "which marks a call that failed."
        )
    return Workload(arrivals, notes)


def _covers(seconds: Values, window: Window) -> bool:
    """Whether these rows are in order, and reach past the window."""
    if not len(seconds):
        return False
    start, end = window.bounds(np.sort(seconds))
    if end - start > MAX_CALLS:
        raise too_many_calls()
    return end < len(seconds) and bool(np.all(np.diff(seconds) >= 0))


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _find_layout(head: list[str]) -> _Layout:
    """The header is the first line that names what we need, with any separator; titles may come before."""
    layouts = []
    for (number, line), separator in product(enumerate(head), SEPARATORS):
        headings = split(line, separator)
        words = list(map(plain, headings))
        found = {key: next((name for name in names if name in words), None) for key, names in _NAMES.items()}
        if found["time"] == "time" and "date" in words:
            found["date"] = "date"
        positions = {key: words.index(name) for key, name in found.items() if name}
        layouts.append(_Layout(separator, number + 1, headings, positions))
        if positions.keys() >= set(_REQUIRED):
            if twice := [headings[at] for at in positions.values() if words.count(words[at]) > 1]:
                raise WorkloadError(f'Line {number + 1} has two columns named "{twice[0].strip()}".')
            return layouts[-1]

    filled = [layout for layout in layouts if any(map(str.strip, layout.headings))]
    if not filled:
        raise WorkloadError("It is empty.")
    for layout in filled[: len(SEPARATORS)]:
        cells = layout.headings
        if len(cells) in (3, 4) and all(cell[:1].isdigit() for cell in cells[:3]):
            keys = list(_NAMES)[: len(cells)]
            return _Layout(layout.separator, 0, keys, {key: at for at, key in enumerate(keys)})
    nearest = max(filled, key=lambda layout: (len(layout.positions), min(len(layout.headings), 3)))
    missing = " or ".join(key for key in _REQUIRED if key not in nearest.positions)
    raise WorkloadError(
        f"No column holds the {missing}: line {nearest.first_line} has {_quoted(nearest.headings)}. "
        "Name the columns time, input_tokens, output_tokens and, if you like, tenant."
    )


def _position_of(name: str, headings: Sequence[str]) -> int:
    for position, heading in enumerate(headings):
        if plain(heading) == plain(name):
            return position
    raise WorkloadError(f'It has no column "{name}", only {_quoted(headings)}.')


def _quoted(headings: Sequence[str]) -> str:
    return listed((f'"{shorten(heading.strip(), 40)}"' for heading in headings), most=10)


def _rows(lines: Iterator[str], layout: _Layout) -> Iterator[tuple[int, str, str, str, str]]:
    """The line's number, then its time, input tokens, output tokens and tenant."""
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    time_at, input_at, output_at = (layout.positions[key] for key in _REQUIRED)
    date_at, tenant_at = layout.positions.get("date"), layout.positions.get("tenant")
    width, next_number = len(layout.headings), layout.first_line + 1
    try:
        for cells in reader:
            number, next_number = next_number, layout.first_line + reader.line_num + 1
            if next_number - number > 1 and any(
                cell.count(layout.separator) >= width - 1 > 0 and "\n" in cell for cell in cells
            ):
                raise WorkloadError(f"A quotation mark on line {number} is not closed on that line.")
            if len(cells) != width:
                if len(cells) == 1 and cells[0].startswith(("# ", "```")):
                    continue
                if any(map(str.strip, cells[width:])):
                    raise WorkloadError(
                        f"Line {number} has {len(cells)} cells for {width} columns. "
                        f"Put quotation marks around a value that holds a {layout.separator!r}."
                    )
                cells += [""] * (width - len(cells))
            time = cells[time_at].strip()
            if not time[:1].isdigit() and _is_no_call(cells, time, layout.headings):
                continue
            if date_at is not None:
                time = f"{cells[date_at].strip()} {time}"
            tenant = "" if tenant_at is None else unicodedata.normalize("NFC", cells[tenant_at].strip())
            yield number, time, cells[input_at].strip(), cells[output_at].strip(), sys.intern(tenant)
    except csv.Error as error:
        raise WorkloadError(f"Line {next_number} is not CSV: {error}.") from error


def _is_no_call(cells: list[str], time: str, headings: Sequence[str]) -> bool:
    """An empty row, a row of totals, or the header again where files were joined."""
    words = list(map(plain, cells))
    is_total = (plain(time) or words[0]) in ("total", "totals", "sum", "grandtotal")
    return not any(map(str.strip, cells)) or is_total or words == list(map(plain, headings))
