"""Figures as people read them, and names from traces made harmless for a terminal or a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from typing import TextIO

MISSING = "-"
# Where a formula would begin. A spreadsheet that splits cells at semicolons ignores quotes within one.
_BEFORE_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@])')
BYTES_PER_TOKEN = 4  # of English, for a prompt with no count
FIGURE_NAMES = {"ttft": "TTFT", "wait": "TTFT", "tpot": "time per token", "total": "total time"}


def escape_controls(text: str) -> str:
    """Spell out control characters, which could redraw a terminal or reorder a line.

    Rich markup is a separate matter: hand the result to rich as `Text`, never as `str`.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    """Cut out the middle, since long names tend to differ at one end or the other."""
    if len(text) <= width:
        return text
    tail = (width - 1) // 3
    return f"{text[: width - 1 - tail]}…{text[len(text) - tail :]}"


def write_csv(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """A row is its cells. Text that a spreadsheet would run gets a leading apostrophe."""
    csv.writer(file, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: object) -> object:
    return _BEFORE_FORMULA.sub(r"\1'", escape_controls(value)) if isinstance(value, str) else value


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    size = abs(seconds)
    if size < 0.9995:
        return f"{seconds * 1000:.{1 if 0 < size < 0.00995 else 0}f}ms"
    return f"{seconds:,.{2 if size < 9.995 else 1 if size < 99.95 else 0}f}s"


def length_of_time(seconds: float) -> str:
    """A `duration` that may be long, such as that of some traffic."""
    if seconds < 600:
        return duration(seconds)
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    """To about three digits."""
    if value is None:
        return MISSING
    return f"{value:,.{0 if value >= 100 or value == round(value) else 1 if value >= 1 else 2}f}"


def signed(seconds: float) -> str:
    """A difference of two times."""
    return "+" * (seconds > 0) + duration(seconds)


def percent(share: float | None) -> str:
    """Never rounds to all or nothing, which would hide the few calls that failed."""
    if share is None:
        return MISSING
    if 1e-9 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the names in the rest as they are."""
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], max_names: int = 4) -> str:
    """`a, b and c`, or `a, b, c and 9 more`."""
    parts = list(names)
    if len(parts) > max_names:
        parts[max_names - 1 :] = [f"{len(parts) - max_names + 1:,} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


_MAX_NAME_CHARS = 256  # as long as the library records, so that no two names are cut to the same


def name_of(value: str | None, dimension: str = "tenant") -> str:
    """A tenant, model or other name as it is written in a sentence or a table."""
    if not value:
        return f"(no {dimension.replace('_', ' ')})"
    return shorten(escape_controls(f'"{value}"' if value.isspace() else value), _MAX_NAME_CHARS)


def moment(seconds: float) -> datetime:
    """In UTC, from seconds since 1970."""
    return datetime.fromtimestamp(seconds, timezone.utc)


def time_of_day(seconds: float, traces_seconds: float) -> str:
    """With its date, if the traces last so long that the time comes twice."""
    return moment(seconds).strftime("%F %T UTC" if timedelta(seconds=traces_seconds).days else "%T UTC")
