"""`prefilltap explain`"""

import json
import re
from typing import Any

import click

from .options import Moment
from .source import BadSource, select_source, source_options


def _trace_id(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    if not re.fullmatch(r"[0-9a-f]{1,32}", digits := text.strip().lower()):
        raise click.BadParameter("a trace id is 32 hexadecimal digits. Is this a --response-id?")
    return digits.zfill(32)  # Jaeger and Tempo drop leading zeros.


@click.command(
    epilog="\b\nExamples:\n  prefilltap explain traces.jsonl --tenant acme --at 14:05\n"
    "  prefilltap explain --jaeger http://localhost:16686 --trace 4bf92f3577b34da6a3ce929d0e0e4736"
)
@click.option("--trace", metavar="ID", callback=_trace_id, help="Explain every call of this trace.")
@click.option("--response-id", metavar="ID", help="The id in the server's reply, such as chatcmpl-...")
@click.option("--tenant", metavar="NAME", help="With --at: only this tenant's calls.")
@click.option(
    "--at",
    metavar="WHEN",
    help="Explain the slowest call at a UTC time (14:05), one with an offset, or an age (15m).",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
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
    from .._show.status import progress
    from .._text import escape_controls
    from .._traces.calls import SourceError

    question = Question(
        trace_id=trace,
        response_id=response_id,
        tenant=tenant,
        at=Moment()(at).timestamp() if at else None,
        on_any_day=bool(re.match(r"\s*\d\d?:", at or "")),
    )
    selection = select_source(**where)
    try:
        with progress("Reading traces") as bar:
            answer = explain(selection, question, bar.read)
    except SourceError as error:
        raise BadSource(escape_controls(str(error))) from error
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(answer), indent=2))
    else:
        print_answer(answer)
