"""The options that say where traces come from, shared by report, explain and whatif."""

import re
import sys
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any

import click

from .options import together, url, when

if TYPE_CHECKING:
    from .._analysis.options import Options
    from .._traces.source import Source


_DEFAULT_WINDOW = timedelta(hours=1)


# What `select_source` reads.
source_options = together(
    click.argument("files", metavar="[FILE]...", nargs=-1),
    click.option("--jaeger", type=url, help="Read from Jaeger's query API."),
    click.option("--tempo", type=url, help="Read from Tempo's query API."),
    click.option("--service", help="Only the calls of this service."),
    click.option("--since", type=when, help="An age (15m) or a UTC time (14:05). A backend's default: 1h."),
    click.option("--until", type=when, help="An age or a UTC time."),
    click.option("--hosted", multiple=True, metavar="HOST", help="A gateway to a hosted API."),
    click.option("--header", "-H", multiple=True, metavar="'NAME: VALUE'", help="Send to the backend."),
    click.option("--token", envvar="PREFILLTAP_TOKEN", show_envvar=True, help="The backend's bearer token."),
    click.option("--org-id", help="The backend's storage tenant, where it has several."),
    click.option(
        "--traces-per-query",
        type=click.IntRange(2, 100_000),
        default=1000,
        metavar="N",
        help="At most the backend's limit on search results.",
    ),
)


def select_source(given: dict[str, Any], **asked: Any) -> tuple["Source", "Options"]:
    """From a command's keywords: the source, and the options that select from it, with those `asked` for."""
    from .._analysis.options import Options
    from .._traces.files import Files

    files, jaeger, tempo, since, until = map(
        given.__getitem__, ("files", "jaeger", "tempo", "since", "until")
    )
    if not (files or jaeger or tempo or sys.stdin.isatty()):
        files = ("-",)
    if sum(map(bool, (files, jaeger, tempo))) != 1:
        raise click.UsageError("Give one source: trace files, --jaeger URL or --tempo URL.")
    if not files:
        until = until or datetime.now(timezone.utc)
        since = since or until - _DEFAULT_WINDOW
    if since and until and since >= until:
        raise click.UsageError("--since must be earlier than --until.")
    options = Options(service=given["service"], since=since, until=until, hosted=given["hosted"], **asked)
    if files:
        return Files(files, since, until), options

    from .._traces.backends.jaeger import Jaeger
    from .._traces.backends.tempo import Tempo

    kind = Jaeger if jaeger else Tempo
    lines = given["header"]
    lines += (f"Authorization: Bearer {given['token']}",) if given["token"] else ()
    lines += (f"{kind.TENANT_HEADER}: {given['org_id']}",) if given["org_id"] else ()
    return kind(
        jaeger or tempo, since, until, options.service, _headers(lines), given["traces_per_query"]
    ), options


def _headers(lines: tuple[str, ...]) -> dict[str, str]:
    matches = [re.fullmatch(r"([\w-]+)\s*[:=]\s*([ -~]*)", line.strip(), re.ASCII) for line in lines]
    if not all(matches):  # The header is not repeated, since it may hold a password.
        raise click.UsageError(
            "A header must be 'Name: value', and it, --token and --org-id must be plain ASCII."
        )
    return {match[1]: match[2] for match in matches if match}
