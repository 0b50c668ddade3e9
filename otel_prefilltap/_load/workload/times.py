"""A workload's column of times, in seconds."""

import numpy as np
from numpy.typing import NDArray

from ..table import SavedTable, Values

SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "days": 86400.0}
_EPOCH_SECONDS = (1e9, 4.1e9)  # the years 2001 to 2099
_MAX_PLAIN_SECONDS = 1e11  # over 3,000 years, so a larger number is in some smaller unit
_DAY_NUMBERS = (43831, 54789)  # 2020 to 2049, as a spreadsheet counts days
_SHORT_SHARE = 0.25  # of a day: times that are this close across midnight did not span the whole day
_DATES = ["%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %m %d"]
_DAY_AND_MONTH = {"day-first": "%d %m", "month-first": "%m %d"}
_CLOCKS = ["%H:%M:%S%z", "%I:%M:%S%p%z"]
_ISO = (
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)?"  # which DuckDB casts several times faster
)
_CLOCK_REWRITES = {
    r"[ \x{202f}]|Z$|UTC|GMT": "",
    r"^(\d+:\d+[.,])": r"0:\1",  # 17:04.5, as Excel shows a time that has a fraction, has no hours
    r"[.,]\d+": "",  # the fraction is read apart, since releases of DuckDB differ on short ones
    r"^([^-+]*)$": r"\1+00",
}


def from_numbers(table: SavedTable, numbers: Values, said: list[str], chosen: str | None) -> Values:
    """`said` has the units that the headings suggest, and `chosen` is from --time-format."""
    units = [chosen] if chosen in SECONDS_PER_UNIT else _possible_units(numbers[~np.isnan(numbers)], said)
    if np.nanmax(numbers) > _EPOCH_SECONDS[0] and not (chosen or said):
        table.refuse_any(numbers <= 0, "time", "is no time since 1970, as the others are")
    gaps = numbers - np.nanmin(numbers)
    return table.settle(["time"], {way: [gaps * SECONDS_PER_UNIT[way]] for way in units}, "--time-format")[0]


def _possible_units(numbers: Values, said: list[str]) -> list[str]:
    first = numbers.min()
    last = numbers.max()
    if last > _MAX_PLAIN_SECONDS:
        earliest, latest = _EPOCH_SECONDS
        small_units = ["ms", "us", "ns"]
        epoch = [each for each in small_units if earliest <= last * SECONDS_PER_UNIT[each] <= latest]
        return list(dict.fromkeys([*said, *epoch] if len(said) == 1 else epoch or small_units))
    if not said and _DAY_NUMBERS[0] <= first < _DAY_NUMBERS[1] and last - first < 31 and np.any(numbers % 1):
        return ["s", "days"]
    return said or ["s"]


def from_clocks(table: SavedTable, wanted: NDArray[np.bool_], chosen: str | None) -> Values:
    """Dates with times, or times of day. The rows that are not `wanted` get NaN."""
    if table.select(f"bool_and(regexp_full_match(coalesce(time, ''), '{_ISO}'))")[0]:
        times = table.convert("time", "epoch_us(TRY_CAST(time AS TIMESTAMPTZ)) / 1e6")
        return table.settle(["time"], {"": [np.where(wanted, times, np.nan)]}, "")[0]
    has_dates = table.select(r"coalesce(bool_or(regexp_matches(time, '^[^:]*\d[ ,T]+\d+:')), false)")[0]
    text = "time"
    if not has_dates and "date" in table.positions:
        text = "(date || ' ' || time)"
        has_dates = True
    date = rf"regexp_replace(regexp_extract({text}, '^([^:]*\d)[ ,T]+\d+:', 1), '[-/., ]+', ' ', 'g')"
    clock = rf"upper(regexp_extract({text}, '\d+:.*'))"
    for pattern, replacement in _CLOCK_REWRITES.items():
        clock = f"regexp_replace({clock}, '{pattern}', '{replacement}', 'g')"
    fraction = rf"('0.' || regexp_extract({text}, ':\d\d[.,](\d+)', 1) || '0')::DOUBLE"
    seconds = f"epoch(try_strptime({clock}, {_CLOCKS})) - epoch(DATE '1900-01-01') + {fraction}"

    readings = {}
    for order in [chosen] if chosen in _DAY_AND_MONTH else _DAY_AND_MONTH:
        formats = [f"{_DAY_AND_MONTH[order]} %y", f"{_DAY_AND_MONTH[order]} %Y", *_DATES]
        midnight = f"epoch(try_strptime({date}, {formats}))" if has_dates else "0"
        values = np.where(wanted, table.convert("time", f"{midnight} + ({seconds})"), np.nan)
        # Only the gaps matter, so within one day the order of day and month does not.
        readings[order] = [values - next(iter(values[np.isfinite(values)]), 0)]
    [times] = table.settle(["time"], readings, "--time-format")
    if not has_dates:  # The clock may have gone round.
        period = 86400 if table.select("bool_or(time LIKE '%:%:%')")[0] else 3600
        unwrapped = np.unwrap(times[wanted], period=period)
        steps = np.diff(unwrapped)
        short = period * _SHORT_SHARE
        is_newest_first = np.all((steps <= 0) & (steps > -short))
        if np.all(steps >= 0) or is_newest_first or np.ptp(unwrapped) < short:
            times[wanted] = unwrapped
    return times
