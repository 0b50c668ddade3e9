"""Numbers and times as people and spreadsheets spell them.

`1.250` and `04/03/2025` can each be read in two ways. A column is read in every way that fits all of its
cells, and is refused if two of those disagree.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial

import numpy as np

from .._text import shorten
from .workload import MAX_TOKENS, Values, WorkloadError

Parser = Callable[[str], float]  # raises ValueError

_NUMBERS = {
    decimal: re.compile(
        rf"-?(\d*|[1-9]\d{{0,2}}([{group} '\u2019]\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d{{1,2}})?", re.ASCII
    )
    for decimal, group in (".,", ",.")
}
_CLOCK = re.compile(
    r"(?:(.*?\d)[ ,T]+)?(\d+):([0-5]\d)(?::([0-5]\d|60))?([.,]\d+)? ?([AP]M)? ?(?:Z|UTC|GMT)?"
    r"(?:([-+])(\d\d):?(\d\d)?)?(?: UTC)?",
    re.IGNORECASE,
)
_PLAIN_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_EPOCH_UNITS = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3))  # as seconds, these are past the year 5000


def number(decimal: str, text: str) -> float:
    if text.isdecimal() and len(text) < 20:
        return float(text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    if not _NUMBERS[decimal].fullmatch(text) or len(text) > 40:
        raise ValueError
    with suppress(ValueError):
        if decimal == "." or "." not in text:
            return float(text)
    return float(re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", "."))


@lru_cache(maxsize=2**16)
def _count(decimal: str, text: str) -> float:
    count = number(decimal, text)
    if not count.is_integer() or not 0 <= count <= MAX_TOKENS:
        raise ValueError
    return count


@lru_cache(maxsize=1024)
def _midnight(day_and_month: str, text: str) -> float:
    words = " ".join(re.split(r"[-/., ]+", text))
    for pattern in (*_PLAIN_DATES, f"{day_and_month} %Y", f"{day_and_month} %y"):
        with suppress(ValueError):
            return (datetime.strptime(words, pattern) - datetime(1970, 1, 1)).total_seconds()
    raise ValueError


def _moment(day_and_month: str | None, text: str) -> float:
    """Seconds since 1970; or since midnight, in a column with no dates, where `day_and_month` is None."""
    match = _CLOCK.fullmatch(text if text.isascii() else unicodedata.normalize("NFKC", text))
    if not match or bool(match[1]) != bool(day_and_month):
        raise ValueError
    date, hour, minute, second, fraction, half, sign, zone_hours, zone_minutes = match.groups()
    seconds = float(fraction.replace(",", ".")) if fraction else 0.0
    if fraction and not second:  # 17:04.5, as Excel shows a time that has a fraction
        return int(hour) * 60 + int(minute) + seconds
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    seconds += hours * 3600 + int(minute) * 60 + int(second or 0)
    if sign:
        seconds -= int(f"{sign}1") * (int(zone_hours) * 3600 + int(zone_minutes or 0) * 60)
    return seconds + _midnight(day_and_month, date) if date else seconds


class Column:
    """Takes its cells a batch at a time. `parsers` are keyed by how they read a cell, in words."""

    def __init__(self, name: str, expected: str, parsers: dict[str, Parser]) -> None:
        self._name, self._expected, self._parsers = name, expected, parsers
        self._batches: dict[str, list[Values]] = {way: [] for way in parsers}
        self._doubt = ""  # about the first cell on which the ways disagree

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        furthest = 0
        for way, batches in list(self._batches.items()):
            values: list[float] = []
            try:
                values.extend(map(self._parsers[way], cells))
                batches.append(np.array(values))
            except ValueError:
                furthest = max(furthest, len(values))
                del self._batches[way]
        if not self._batches:
            raise WorkloadError(f"{self._cell(cells, lines, furthest)}, which is not {self._expected}.")
        readings = [self._comparable(batches) for batches in self._batches.values()]
        if len(readings) > 1 and not self._doubt:
            differing = np.flatnonzero(abs(readings[0] - readings[1]) > 1e-5)
            if len(differing):
                self._doubt = self._cell(cells, lines, differing[0])

    def readings(self) -> list[Values]:
        """Each way's values so far."""
        return [np.concatenate(batches) for batches in self._batches.values()]

    def values(self) -> Values:
        first, *others = self._batches
        if others and self._doubt and not (first := self._likelier() or ""):
            raise WorkloadError(
                f"{self._doubt}, which can be read with {' or with '.join(self._batches)}. "
                "Write numbers with no thousands separator, and dates as 2026-01-31."
            )
        return np.concatenate(self._batches[first])

    def _comparable(self, batches: list[Values]) -> Values:
        return batches[-1]

    def _likelier(self) -> str | None:
        return None

    def _cell(self, cells: Sequence[str], lines: Sequence[int], row: int) -> str:
        value = f'"{shorten(cells[row], 60)}"' if cells[row] else "empty"
        return f'On line {lines[row]}, "{self._name}" is {value}'


_POINT, _COMMA = "a decimal point", "a decimal comma"


class Counts(Column):
    def __init__(self, name: str) -> None:
        expected = f"a whole number of tokens from 0 to {MAX_TOKENS:,}"
        super().__init__(name, expected, {_POINT: partial(_count, "."), _COMMA: partial(_count, ",")})
        self._has_bare_number = False
        self.is_ungrouped = False  # a count in the thousands has no separator

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        super().add(cells, lines)
        self._has_bare_number |= any(map(str.isdigit, cells))
        self.is_ungrouped |= any(len(cell) > 3 and cell.isdigit() for cell in cells)

    def _likelier(self) -> str | None:
        """A format with three decimals gives them to every cell, so beside `500`, `2.000` is thousands."""
        if not self._has_bare_number:
            return None
        return max(self._batches, key=lambda way: sum(map(np.sum, self._batches[way])))


class Times(Column):
    """Seconds, from any origin. `example` is the first cell, and `unit` what the heading says of numbers.

    The file's `separator` and its `counts` help to tell how it writes numbers.
    """

    def __init__(
        self, name: str, example: str, unit: float | None, separator: str, counts: Sequence[Counts]
    ) -> None:
        self._unit, self._separator, self._counts = unit, separator, counts
        self._clock = clock = _CLOCK.fullmatch(unicodedata.normalize("NFKC", example))
        parsers: dict[str, Parser]
        if not clock:
            expected = "a number of seconds, or a date and time such as 2026-01-31 14:00:05.25"
            parsers = {_POINT: partial(number, "."), _COMMA: partial(number, ",")}
        else:
            expected = f'a time in the form of the first, "{example}"'
            parsers = {"the day first": partial(_moment, clock[1] and "%d %m")}
            if clock[1] and not example[:4].isdigit():
                parsers["the month first"] = partial(_moment, "%m %d")
        super().__init__(name, expected, parsers)

    def readings(self) -> list[Values]:
        return list(map(self._in_seconds, super().readings()))

    def values(self) -> Values:
        values, clock = super().values(), self._clock
        if not clock and not self._unit and _are_day_numbers(values):
            raise WorkloadError(
                f'The times in "{self._name}", such as {values[0]}, may be a spreadsheet\'s day numbers. '
                "Give the column the format yyyy-mm-dd hh:mm:ss.000 or, if they are seconds, the name time_s."
            )
        seconds = self._in_seconds(values)
        # With no seconds shown, 12:30 may be minutes and seconds, and a minute's calls would go at once.
        has_seconds = not clock or clock[4] or clock[5]
        if clock and not has_seconds and (not clock[1] or len(np.unique(seconds)) < len(seconds)):
            raise WorkloadError(
                f'The times in "{self._name}", such as "{clock[0]}", do not show hours, minutes and seconds. '
                "A spreadsheet saves only what it shows: give the column the format yyyy-mm-dd hh:mm:ss.000."
            )
        return seconds

    def _in_seconds(self, values: Values) -> Values:
        if not self._clock:
            by_size = next((unit for least, unit in _EPOCH_UNITS if values.min() >= least), 1)
            return (values - float(values[0])) * (self._unit or by_size)
        if not self._clock[1]:  # The clock may have gone round.
            unwrapped = np.unwrap(values, period=86400 if self._clock[4] else 3600)
            if np.all(np.diff(unwrapped) >= 0):
                values = unwrapped
        return values - float(values[0])

    def _comparable(self, batches: list[Values]) -> Values:
        """Only the gaps matter, so within one day the order of day and month does not."""
        return batches[-1] - float(batches[0][0])

    def _likelier(self) -> str | None:
        readings = dict(zip(self._batches, self.readings(), strict=True))
        in_order = [way for way, seconds in readings.items() if np.all(np.diff(seconds) >= 0)]
        if self._clock:
            return in_order[0] if len(in_order) == 1 else None
        if self._separator == ",":
            return _POINT
        if len(in_order) == 1:
            return in_order[0]
        if any(counts.is_ungrouped for counts in self._counts):  # so the mark in a time is a decimal one
            return min(readings, key=lambda way: np.ptp(readings[way]))
        return None


def _are_day_numbers(values: Values) -> bool:
    """Days since 1900, from the years 2020 to 2049, within a month of each other."""
    return bool(43831 <= values.min() < 54789 and np.ptp(values) < 31 and np.any(values % 1))
