"""Calls as bars on one time axis. The terminal draws them here, and the page in static/call.js."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from rich.cells import cell_len
from rich.text import Text

from .. import _names as names
from .._analysis.explain.result import Explanation, TimedCall
from .._analysis.groups import UNREAD, WAIT_PHASES
from .._text import duration, name_of
from .screen import Screen, shorten_apart

MAX_LISTED = 6  # calls in the way; a burst is plain from its first few
STALL = "stall"
# Each has a texture too, for output without colour.
_LOOKS = {
    names.LAG: ("~", "green"),
    names.POOL_WAIT: ("·", "magenta"),
    names.NETWORK: ("─", "cyan"),
    names.QUEUE: ("░", "red"),
    names.PREFILL: ("█", "yellow"),
    names.UNSPLIT: ("▓", "white"),
    names.DECODE: ("▒", "blue"),
    UNREAD: ("=", "green"),
    STALL: ("×", "bright_red"),  # noqa: RUF001
}
_MAX_LABEL_WIDTH = 24
_TICK_CELLS = 10  # the least between two labels of the axis
_TAIL_SHARE = 0.25  # of the axis, for the decode that follows the last delay


class Segment(NamedTuple):
    phase: str
    start: float
    end: float


class Bar(NamedTuple):
    label: str
    segments: list[Segment]  # later ones are drawn over earlier ones


class Waterfall(NamedTuple):
    bars: list[Bar]
    start: float  # of the axis; a bar may run past either end
    end: float


def bar_of(call: TimedCall, label: str, start: float = 0.0) -> Bar:
    """The call as if it began at `start`."""
    before_token = call.lag_before_first_token if call.ttft is not None else call.lag_before_send
    lengths = [
        (names.LAG, call.lag_before_send),
        *((phase, call.phases.get(phase, 0)) for phase in WAIT_PHASES),
        (names.LAG, before_token - call.lag_before_send),
        *((phase, call.phases.get(phase, 0)) for phase in (names.DECODE, UNREAD)),
        # When in the stream the app lagged or did not read is not recorded, so that time is drawn last.
        (names.LAG, call.phases.get(names.LAG, 0) - before_token),
    ]
    stalls = [Segment(STALL, start + at, start + at + seconds) for at, seconds in call.stalls]
    return Bar(label, in_turn(lengths, start) + stalls)


def in_turn(lengths: list[tuple[str, float]], now: float = 0.0) -> list[Segment]:
    """Each phase begins when the one before it ends."""
    return [Segment(phase, now, now := now + seconds) for phase, seconds in lengths if seconds > 0]


def whole(bars: list[Bar]) -> Waterfall:
    """On an axis from zero to the end of the last."""
    return Waterfall(bars, 0, max((part.end for bar in bars for part in bar.segments), default=0) or 1)


def with_calls_in_the_way(call: Explanation) -> Waterfall:
    """The axis is of the call's delays, which a long reply or a long neighbour would squeeze out of view."""
    own = bar_of(call, "this call")
    # Their own stalls would only hide their prefill, which is what delays others.
    others = [
        bar_of(replace(other, stalls=[]), f"{number}. {name_of(other.tenant)}", other.start - call.start)
        for number, other in enumerate(call.delayed_by[:MAX_LISTED], start=1)
    ]
    if not others:
        return whole([own])
    delayed_until = max((part.end for part in own.segments if part.phase != names.DECODE), default=call.total)
    earliest = min(other.start - call.start for other in call.delayed_by[:MAX_LISTED])
    start = max(min(earliest, 0), -delayed_until * _TAIL_SHARE)
    return Waterfall([own, *others], start, min(call.total, delayed_until * (1 + _TAIL_SHARE)))


def ticks(waterfall: Waterfall, max_count: int) -> list[tuple[float, str]]:
    """Round times on the axis, with their labels."""
    least = (waterfall.end - waterfall.start) / max(max_count, 1)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
    numbers = range(math.ceil(waterfall.start / step), math.floor(waterfall.end / step) + 1)
    scale, unit = (1000, "ms") if waterfall.end < 1 else (1, "s")
    return [(number * step, f"{number * step * scale:g}{unit if number else ''}") for number in numbers]


def show(screen: Screen, waterfall: Waterfall, call: TimedCall | None = None) -> None:
    """The bars, and under them their key."""
    screen.write([*draw(waterfall, screen.width), Text()])
    screen.write(key(waterfall.bars, call).wrap(screen.console, screen.width))


def draw(waterfall: Waterfall, width: int) -> list[Text]:
    """The axis, and a line for each bar."""
    labels = shorten_apart([bar.label for bar in waterfall.bars], min(_MAX_LABEL_WIDTH, max(width // 3, 4)))
    margin = max(map(cell_len, labels)) + 2
    cells = max(width - margin, _TICK_CELLS)

    def cell(seconds: float) -> int:
        return round((seconds - waterfall.start) / (waterfall.end - waterfall.start) * cells)

    axis = ""
    for seconds, label in ticks(waterfall, cells // _TICK_CELLS):
        if cell(seconds) + len(label) < cells:
            axis = f"{axis:{cell(seconds) or ''}}╷{label}"
    lines = [Text(" " * margin + axis, "dim")]
    for label, bar in zip(labels, waterfall.bars, strict=True):
        marks = [(" ", "")] * cells
        for phase, start, end in bar.segments:
            # However short a prefill is, it shows where the first token came.
            first = cell(start) - (phase == names.PREFILL and 0 < cell(start) == cell(end))
            for position in range(max(first, 0), min(cell(end), cells)):
                marks[position] = _LOOKS[phase]
        if any(cell(part.start) < 0 for part in bar.segments):
            marks[0] = ("<", "dim")
        if any(cell(part.end) > cells for part in bar.segments):
            marks[-1] = (">", "dim")
        lines.append(Text.assemble(label + " " * (margin - cell_len(label)), *marks))
        lines[-1].rstrip()
    return lines


def key(bars: Sequence[Bar], call: TimedCall | None = None) -> Text:
    """What each texture means, with its time in `call` if one is given."""
    drawn = {part.phase for bar in bars for part in bar.segments}
    times = phase_times(call) if call else {}
    entries = [
        Text.assemble(look, f" {phase}", f" {duration(times[phase])}" if phase in times else "")
        for phase, look in _LOOKS.items()
        if phase in drawn or phase in times
    ]
    return Text("  ").join(entries)


def phase_times(call: TimedCall) -> dict[str, float]:
    """Stalls are a part of decode."""
    return call.phases | ({STALL: call.stall_seconds} if call.stall_seconds else {})
