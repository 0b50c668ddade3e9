"""Draw a few telling calls as bars on one time scale."""

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from .. import _names
from .._text import duration
from .._traces.calls import TracedCall
from .traffic import BURSTER, CHATTERS

# Each phase has a texture too, for output without colour.
_LOOKS = {
    _names.POOL_WAIT: ("·", "white"),
    _names.NETWORK: ("━", "cyan"),
    _names.QUEUE: ("░", "red"),
    _names.PREFILL: ("█", "yellow"),
    _names.DECODE: ("▒", "green"),
    _names.SERVER: ("▓", "blue"),
    _names.UNSPLIT: ("▓", "magenta"),
}
_LABEL_WIDTH = 19


class Waterfall:
    """A typical and the slowest first token of one chatting tenant, and the bursts' longest prefill."""

    def __init__(self, calls: list[TracedCall]) -> None:
        def by_ttft(name: str) -> list[TracedCall]:
            own = (call for call in calls if call.tenant == name and call.ttft is not None)
            return sorted(own, key=lambda call: call.ttft or 0)

        self._shown: dict[str, TracedCall] = {}
        if chats := by_ttft(CHATTERS[0]):
            self._shown["median"] = chats[len(chats) // 2]
            self._shown["slowest"] = chats[-1]
        if bursts := by_ttft(BURSTER):
            self._shown["burst"] = max(bursts, key=lambda call: call.prefill)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self._shown:
            return
        longest_s = max(sum(_phases(call).values()) for call in self._shown.values())
        cells_per_s = max(min(options.max_width, 100) - _LABEL_WIDTH - 1, 10) / longest_s
        for which, call in self._shown.items():
            yield _heading(which, call)
            start_s = 0.0
            for phase, duration_s in _phases(call).items():
                mark, colour = _LOOKS[phase]
                left, right = round(start_s * cells_per_s), round((start_s + duration_s) * cells_per_s)
                bar = mark * (right - left) or "|"
                yield Text.assemble(f"  {phase:<9}{duration(duration_s):>7} ", " " * left, (bar, colour))
                start_s += duration_s
            yield Text()


def _heading(which: str, call: TracedCall) -> Text:
    size = f"{call.input_tokens} prompt tokens, " if call.input_tokens else ""
    return Text.assemble(
        (f"{call.tenant}, {which}", "bold"),
        f": {size}first token at {duration(call.ttft)} ",
        (f"(source: {call.source})", "dim"),
    )


def _phases(call: TracedCall) -> dict[str, float]:
    renamed = {_names.PREFILL: _names.UNSPLIT} if call.source == "unknown" else {}
    return {
        renamed.get(phase, phase): seconds for phase in _names.PHASES if (seconds := getattr(call, phase))
    }
