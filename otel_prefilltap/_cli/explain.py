"""`prefilltap explain`"""

import re
from typing import Any

import click

from .options import json_option, when
from .source import select_source, source_options


def _trace_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{1,32}", digits := text.strip().lower()):
        raise click.BadParameter("a trace id is 32 hexadecimal digits. Is this a --response-id?")
    return digits.zfill(32)  # Jaeger and Tempo drop leading zeros.


@click.command(
    epilog="\b\nExamples:\n  prefilltap explain traces.jsonl --tenant acme --at 14:05\n"
    "  prefilltap explain --jaeger http://localhost:16686 --trace 4bf92f3577b34da6a3ce929d0e0e4736",
)
@click.option("--trace", metavar="ID", type=_trace_id, help="Explain every call of this trace.")
@click.option("--response-id", metavar="ID", help="The id in the server's reply, such as chatcmpl-...")
@click.option("--tenant", metavar="NAME", help="With --at: only this tenant's calls.")
@click.option(
    "--at",
    metavar="WHEN",
    help="Explain the slowest call at a UTC time (14:05), one with an offset, or an age (15m).",
)
@json_option
@source_options
def command(
    trace: str | None,
    response_id: str | None,
    tenant: str | None,
    at: str | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Say why one call was slow, and which calls were in its way."""
    if tenant is not None and at is None:
        raise click.UsageError("--tenant needs a time, as in --at 14:05.")
    if sum(map(bool, (trace, response_id, at))) != 1:
        raise click.UsageError("Say which call: --trace ID, --response-id ID, or [--tenant NAME] --at WHEN.")

    import msgspec

    from .._analysis.explain.lookup import Question, explain
    from .._show.explanation import print_answer
    from .._show.status import print_json, progress

    question = Question(
        trace_id=trace,
        response_id=response_id,
        tenant=tenant,
        at=when(at).timestamp() if at else None,
        on_any_day=bool(re.match(r"\s*\d\d?:", at or "")),
    )
    source, options = select_source(where)
    with progress("Reading traces") as bar:
        answer = explain(source, options, question, bar.read)
    if as_json:
        print_json(msgspec.to_builtins(answer))
    else:
        print_answer(answer)
