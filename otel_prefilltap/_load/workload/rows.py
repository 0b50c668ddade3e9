"""A workload in a table: the Azure LLM inference traces, BurstGPT, Mooncake, or one's own."""

from dataclasses import dataclass, replace
from itertools import product
from typing import TextIO

import numpy as np

from ..._text import counted, listed
from ..table import Column, SavedTable, Values, open_table, plain
from .arrivals import MAX_TOKENS, MOONCAKE_BLOCK_TOKENS, Calls, Window, Workload
from .times import from_clocks, from_numbers

# Characters read by the end of each pass. The first is about 100,000 rows, and the last holds the largest
# public trace. A file in order of time is read only until it covers the window.
_PASSES = (2**22, 2**27, 2**29, 2**31)


def _spellings(*parts: str) -> list[str]:
    """Each part is a choice among its words, of which `-` is none."""
    return ["".join(words).replace("-", "") for words in product(*map(str.split, parts))]


def _tokens(sides: str, others: str) -> Column:
    spellings = [*_spellings("- num n", sides, "tokens tokencount length len"), *others.split()]
    expected = f"a whole number of tokens from 0 to {MAX_TOKENS:,}"
    return Column(spellings, True, expected, f"value % 1 = 0 AND value BETWEEN 0 AND {MAX_TOKENS}")


_TIME_NAMES = (
    "timestamp arrivaltime arrival arrivedat time datetime starttime start sentat createdat offset ts t "
    "started startedat created sent received receivedat begin submittedat eventtime epoch unixtime"
)
_UNIT_SPELLINGS = {
    "s": "s sec secs seconds",
    "ms": "ms millis milliseconds",
    "us": "us \u03bcs",
    "ns": "ns",
    "min": "min minutes",
}
_UNITS = {
    name: unit for unit, words in _UNIT_SPELLINGS.items() for name in _spellings(f"{_TIME_NAMES} -", words)
}
del _UNITS["ts"]  # short for timestamp, not for t in seconds
_TIME = (
    "a number, or a time with hours, minutes and seconds. A spreadsheet saves only what it shows: "
    "give the column the format yyyy-mm-dd hh:mm:ss.000"
)
_TIMES = dict.fromkeys(_spellings(_TIME_NAMES, f"- utc {' '.join(_UNIT_SPELLINGS.values())}"))
_MOONCAKE = {"timestamp", "input_length", "output_length"}  # in JSON Lines, where `hash_ids` may be left out
_BLOCK_SIZES = [MOONCAKE_BLOCK_TOKENS, *(2**power for power in range(13))]  # of those that fit, the first
_SIZING_ROWS = 10_000  # more do not make the size of a block surer
_TENANTS = "tenant customer team org organization organisation account workspace project"
_COLUMNS = {
    "time": Column([*_TIMES, *_UNITS, "date"], True, _TIME),
    "input_tokens": _tokens("input prompt context request prefill in", "tokensin input isl"),
    "output_tokens": _tokens(
        "output completion generated response decode out", "tokensout output osl maxtokens"
    ),
    "tenant": Column(_spellings(_TENANTS, "- id name")),
    "date": Column(["date"]),
    "hash_ids": Column(["hashids"]),  # Mooncake's ids of each prompt's blocks
}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """What the user says of a table, where the file does not settle it."""

    tenant_column: str | None = None
    time_column: str | None = None
    time_format: str | None = None
    decimal: str | None = None
    encoding: str | None = None


def read_table(file: TextIO, window: Window, options: TableOptions) -> Workload:
    chosen_columns = {"time": options.time_column, "tenant": options.tenant_column}
    columns = _COLUMNS | {
        name: replace(_COLUMNS[name], spellings=[plain(heading)])
        for name, heading in chosen_columns.items()
        if heading
    }
    with open_table(file, columns, options.decimal) as table:
        for chars in np.diff([0, *_PASSES]):
            ended = table.read(chars)
            _check_columns(table, options)
            times, inputs, outputs, block_tokens = _figures(table, options)
            served = np.flatnonzero(~np.isnan(times))
            if ended or window.ends_within(times[served]):
                break
        else:
            raise ValueError(f"It is over {_PASSES[-1] >> 30} GB before the chosen part ends. Split it.")
        every = Calls(times, inputs, outputs, tenant=table.texts("tenant"), blocks=table.texts("hash_ids"))
        calls = window.select(every[served])
        if "tenant" in table.positions:
            why = "is not UTF-8. Give the file's --encoding, such as cp1252"
            table.refuse_any(table.select("contains(coalesce(tenant, ''), '\ufffd')"), "tenant", why)

    notes = [] if ended else [f"Read only the first {len(times):,} rows, which are in order of time."]
    if 1 < len(np.unique(calls.at)) < len(calls) and not np.any(calls.at % 1):
        notes.append("The times are whole seconds, so the calls of each second are sent at once.")
    unused = [each for at, each in enumerate(table.headings) if each and at not in table.positions.values()]
    if unused and "tenant" not in table.positions:
        notes.append(f"The calls have no tenant. --tenant-column can name one: {listed(unused, 10)}.")
    if not (table.header_line or table.is_json):
        notes.append(f"The file has no header, so its columns are taken as {listed(table.headings)}.")
    if failed := len(times) - len(served):
        notes.append(
            f"Left out {failed:,} of the {counted(len(times), 'row')} read, for an empty or 0 token count, "
            "which marks a call that failed."
        )
    return Workload(calls, notes, block_tokens)


def _check_columns(table: SavedTable, options: TableOptions) -> None:
    if options.tenant_column and "tenant" not in table.positions:
        raise ValueError(f'It has no column "{options.tenant_column}", only {listed(table.headings, 10)}.')
    # A column such as `time_ms` may be a latency. A date goes only with a heading that gives no unit.
    rivals = [heading for heading in table.headings if plain(heading) in _TIMES]
    if "date" in table.positions and plain(table.heading("time")) in _UNITS:
        rivals = [table.heading("date"), table.heading("time")]
    if len(rivals) > 1 and not options.time_column:
        raise ValueError(f"The arrival time may be in {' or in '.join(rivals)}. Give --time-column.")


def _figures(table: SavedTable, options: TableOptions) -> tuple[Values, Values, Values, float]:
    """Seconds, input tokens, output tokens, and the tokens in a block. A call that failed has no time."""
    is_clock = table.select("count(*) FILTER (time LIKE '%:%') > count(time) / 2")[0]
    inputs, outputs, *numbers = table.numbers(["input_tokens", "output_tokens", *["time"] * (not is_clock)])
    served = (inputs > 0) & (outputs > 0)
    if not served.any():
        raise ValueError("Every row has 0 input or output tokens, which marks a call that failed.")
    table.refuse_any(served & table.select("time IS NULL"), "time")
    block_tokens = _block_tokens(table, inputs) if "hash_ids" in table.positions else MOONCAKE_BLOCK_TOKENS
    if is_clock:
        return from_clocks(table, served, options.time_format), inputs, outputs, block_tokens
    times = np.where(served, numbers[0], np.nan)
    units = []
    if unit := _UNITS.get(plain(table.heading("time"))):
        units = [unit]
    elif "hash_ids" in table.positions or (table.is_json and set(table.headings) >= _MOONCAKE):
        # Mooncake has whole milliseconds. Of the traces that copy its headings, some have seconds.
        is_mooncake = block_tokens == MOONCAKE_BLOCK_TOKENS and not np.any(times[served] % 1)
        units = ["ms"] if is_mooncake else ["s", "ms"]
    return from_numbers(table, times, units, options.time_format), inputs, outputs, block_tokens


def _block_tokens(table: SavedTable, inputs: Values) -> float:
    """The size for which most prompts have as many ids as blocks. Ids may also name only a prompt's start."""
    text = f"if(rowid < {_SIZING_ROWS}, coalesce(hash_ids, ''), '')"
    ids = table.select(f"len(regexp_extract_all({text}, '[0-9.]+'))")
    has_ids = (ids > 0) & (inputs > 0)
    if not has_ids.any():
        return MOONCAKE_BLOCK_TOKENS
    ids = ids[has_ids]
    tokens = inputs[has_ids]
    fits = np.mean(np.abs(tokens / np.vstack(_BLOCK_SIZES) - ids) < 1, axis=1)
    if 2 * fits.max() > 1:
        return float(_BLOCK_SIZES[fits.argmax()])
    return min(MOONCAKE_BLOCK_TOKENS, float(np.max(tokens / ids)))
