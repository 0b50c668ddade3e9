"""What the demo shows of its traces: a few calls, the report, what to try next, and the best change."""

import shlex
import shutil
import sys
from pathlib import Path

from rich.text import Text

from .. import _names as names
from .._analysis.groups import WAIT_PHASES
from .._analysis.options import Options
from .._show import waterfall
from .._show.screen import Screen
from .._text import duration
from .._traces.calls import TracedCall
from .._traces.trace_paths import DEMO_SERVICE
from .traffic import BURSTER, CHATTERS

OPTIONS, SLO_OPTION = Options(ttft_slo=0.5), "--ttft-slo 500ms"


def draw_calls(screen: Screen, calls: list[TracedCall]) -> None:
    """A typical and the slowest first token of one chatting tenant, and the bursts' longest prefill."""
    timed = sorted((call for call in calls if call.ttft is not None), key=lambda call: call.ttft or 0)
    shown = {}
    if chats := [call for call in timed if call.tenant == CHATTERS[0]]:
        shown = {"median": chats[len(chats) // 2], "slowest": chats[-1]}
    if bursts := [call for call in timed if call.tenant == BURSTER]:
        shown["burst"] = max(bursts, key=lambda call: call.prefill)
    bars = [waterfall.Bar(f"{call.tenant}, {which}", _segments(call)) for which, call in shown.items()]
    if bars:
        waterfall.show(screen, waterfall.whole(bars))
        screen.say(f"First tokens at {', '.join(duration(call.ttft) for call in shown.values())}.", "dim")


def _segments(call: TracedCall) -> list[waterfall.Segment]:
    return waterfall.in_turn([(phase, getattr(call, phase)) for phase in (*WAIT_PHASES, names.DECODE)])


def suggest(screen: Screen, path: Path, *, endpoint: str | None, simulated: bool) -> None:
    program = _program()
    steps = {"Charts of this run": [f"{program} report {path} --html report.html"]}
    if endpoint:
        steps["These calls in Jaeger or Tempo"] = [f"look for the service {DEMO_SERVICE}"]
    else:
        steps["The spans in Jaeger, at http://localhost:16686"] = [
            "docker compose -f examples/compose.yaml up -d",
            f"{program} demo --endpoint http://localhost:4318",
        ]
    if simulated:
        steps["A real server"] = [f"{program} demo --base-url http://localhost:8000/v1 --model NAME"]
    steps["Your own app"] = ['from otel_prefilltap import instrument; instrument(file="app.jsonl")']
    heading(screen, "Try next")
    for title, lines in steps.items():
        screen.write([Text(f"  {title}:"), *(Text(f"    {line}", "cyan") for line in lines)])


def heading(screen: Screen, text: str) -> None:
    screen.write([Text(), Text(text, "bold underline"), Text()])


def _program() -> str:
    """A command that works if pasted: after `make demo`, ours is in .venv and not on the PATH."""
    if shutil.which("prefilltap"):
        return "prefilltap"
    is_script = Path(sys.argv[0]).stem == "prefilltap"
    return shlex.join([sys.argv[0]] if is_script else [sys.executable, "-m", "otel_prefilltap"])
