"""Traffic that is hard to show."""

from otel_prefilltap import _names as names
from tests.support.traces import bursts, call, served

HOSTILE = [
    "</script><img src=x onerror=alert(1)>",
    "<a href='//x'>y</a> %{x} &amp;",
    "=cmd|' /C calc'!A0",
    "'; DROP TABLE calls; -- {x} $1 ?",
    "\x1b[2J[bold red]x[/] :fire:\n\u202e",
    "名前" * 60,
]


def hostile_calls():
    calls = bursts(small=HOSTILE[1:], heavy=HOSTILE[0])
    for spans in calls:
        spans[0]["attributes"] |= {names.REQUEST_MODEL: HOSTILE[4], names.SERVER_ADDRESS: HOSTILE[4]}
    return calls


def crowd(tenants=500, calls_each=4):
    """Many small tenants on one engine, and one that sends bursts of long prompts."""
    count = tenants * calls_each
    arrivals = [(f"tenant-{n % tenants:04}", n * 0.2, 0.05, 0.2) for n in range(count)]
    arrivals += [("bulk", at + 0.01 * n, 1.0, 0.5) for at in range(3, count // 5, 20) for n in range(4)]
    return [spans[:1] for spans in served(arrivals, slots=2)]


def retried(at):
    """A 429, and two seconds later the SDK's retry."""
    refused = call(at=at, server=0.01, outcome="error", attributes={names.ERROR_TYPE: "429"})
    link = {names.RETRY_OF: refused[0]["span_id"], names.RETRY_ELAPSED: 2.0}
    return [refused, call(at=at + 2, attributes=link)]
