"""`prefilltap report`"""

import io
import json
import re
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from .options import OutputFile, parse_duration, slo_options

if TYPE_CHECKING:
    from .._analysis.result import Report

_DEFAULT_WINDOW = timedelta(hours=1)
_DIMENSIONS = ("tenant", "model", "server", "service", "prompt-length")


class _BadSource(click.ClickException):
    exit_code = 2  # 1 is a missed SLO


def _moment(context: click.Context, parameter: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        if seconds := parse_duration(text):
            moment = datetime.now(timezone.utc) - timedelta(seconds=seconds)
        else:
            moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        moment = moment.astimezone(timezone.utc) if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r} is neither an age, such as 1h, nor a time, such as 2026-05-01T14:00"
        ) from None
    return max(moment, datetime.fromtimestamp(0, timezone.utc))


def _dimensions(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    chosen = [part.strip().lower().replace("_", "-") for value in values for part in value.split(",")]
    for name in chosen:
        if name not in _DIMENSIONS:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(_DIMENSIONS)}")
    return tuple(dict.fromkeys(name.replace("-", "_") for name in chosen))


def _share(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number = float(match[1]) if (match := re.fullmatch(r"(\d*\.?\d+)\s*%?", text.strip())) else 0
    if not 0 < number <= 100:
        raise click.BadParameter(f"{text!r} is not a share of calls, such as 95%")
    return number if number <= 1 and "%" not in text else number / 100


def _url(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    import httpx

    url = text if "://" in text else f"http://{text}"
    try:
        if httpx.URL(url).scheme in ("http", "https") and urlsplit(url).hostname and urlsplit(url).port != 0:
            return url
    except (ValueError, httpx.InvalidURL):
        pass
    # Neither this nor a header is repeated in its error, since it may hold a password.
    raise click.BadParameter("it must be an HTTP URL, such as http://localhost:16686")


def _headers(lines: tuple[str, ...], token: str | None, org_id: str | None) -> dict[str, str]:
    lines += (f"Authorization: Bearer {token}",) * bool(token) + (f"X-Scope-OrgID: {org_id}",) * bool(org_id)
    matches = [re.fullmatch(r"([\w-]+)\s*[:=]\s*([ -~]*)", line.strip(), re.ASCII) for line in lines]
    if not all(matches):
        raise click.UsageError(
            "A header must be 'Name: value', and it, --token and --org-id must be plain ASCII."
        )
    return {match[1]: match[2] for match in matches if match}


@click.command(
    epilog="\b\nExamples:\n  prefilltap report traces.jsonl --ttft-slo chat --html report.html\n"
    "  prefilltap report --jaeger http://localhost:16686 --since 15m --by tenant,model\n"
    "  prefilltap report after.jsonl --compare before.jsonl --ttft-slo 500ms --fail-under 95%"
)
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option("--jaeger", metavar="URL", callback=_url, help="Read from Jaeger's query API.")
@click.option("--tempo", metavar="URL", callback=_url, help="Read from Tempo's query API.")
@click.option("--service", help="Only the calls of this service.")
@click.option("--since", metavar="WHEN", callback=_moment, help="An age (15m) or a UTC time. For a URL: 1h.")
@click.option("--until", metavar="WHEN", callback=_moment, help="An age or a UTC time.")
@click.option(
    "--by",
    multiple=True,
    default=["tenant"],
    callback=_dimensions,
    metavar="KEY[,KEY]",
    help=f"Group by {', '.join(_DIMENSIONS)}, or several. The default is tenant.",
)
@slo_options
@click.option(
    "--fail-under",
    metavar="SHARE",
    callback=_share,
    help="Exit 1 if a group meets the SLO less often, as in 95%.",
)
@click.option("--compare", metavar="BASELINE", help="Earlier trace files, or a report saved with --json.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--csv", "csv_path", type=OutputFile(".csv", allow_dash=True), help="Write a row per group; - prints it."
)
@click.option(
    "--html", "html_path", type=OutputFile(".html", ".htm"), help="Write a page that works offline."
)
@click.option(
    "--header", "-H", "header_lines", multiple=True, metavar="'NAME: VALUE'", help="Send to the backend."
)
@click.option("--token", envvar="PREFILLTAP_TOKEN", show_envvar=True, help="The backend's bearer token.")
@click.option("--org-id", help="Tempo's storage tenant, sent as X-Scope-OrgID.")
@click.option(
    "--traces-per-query",
    type=click.IntRange(2, 100_000),
    default=1000,
    show_default=True,
    metavar="N",
    help="At most the backend's limit on search results.",
)
def command(
    files: tuple[str, ...],
    *,
    by: tuple[str, ...],
    ttft_slo: float | None,
    tpot_slo: float | None,
    fail_under: float | None,
    compare: str | None,
    as_json: bool,
    csv_path: Path | None,
    html_path: Path | None,
    **where: Any,
) -> None:
    """Say which tenant is slow, in which phase, because of whom, and what to change.

    A FILE is OTLP JSON Lines or a download from Jaeger's UI, plain or gzipped. It may be a glob, or - for
    standard input.
    """
    if fail_under and not (ttft_slo or tpot_slo):
        raise click.UsageError("--fail-under needs --ttft-slo or --tpot-slo.")
    prints_csv = csv_path == Path("-")
    if as_json and prints_csv:
        raise click.UsageError("Only one of --json and --csv can go to standard output.")

    from .._analysis.analysis import analyse
    from .._analysis.compare import Comparison, load_baseline
    from .._analysis.result import Options
    from .._show.status import progress, warn
    from .._show.terminal import print_report
    from .._text import inert
    from .._traces.calls import SourceError

    source, since, until = _source(files, **where)
    options = Options(
        by=by,
        ttft_slo=ttft_slo,
        tpot_slo=tpot_slo,
        slo_share=fail_under or Options.slo_share,
        service=where["service"],
        since=since,
        until=until,
        charts=html_path is not None,
    )
    try:
        with progress("Reading traces") as bar:
            baseline = load_baseline(compare, options, bar.read) if compare else None
            report = analyse(source, options, bar.read)
    except SourceError as error:
        raise _BadSource(inert(str(error))) from error
    comparison = Comparison(baseline, report) if baseline else None

    if html_path:
        from .._show.html.report import render_html

        _write(html_path, render_html(report, comparison))
    if csv_path:
        _write(csv_path, _csv(report))
    if as_json:
        click.echo(
            json.dumps(report.to_dict() | ({"compare": comparison.to_dict()} if comparison else {}), indent=2)
        )
    elif prints_csv:
        for warning in report.warnings:
            warn(warning)
    else:
        print_report(report, comparison=comparison)
    if fail_under and (failure := report.slo_failure()):
        raise click.ClickException(failure)


def _source(
    files: tuple[str, ...],
    *,
    jaeger: str | None,
    tempo: str | None,
    since: datetime | None,
    until: datetime | None,
    header_lines: tuple[str, ...],
    token: str | None,
    org_id: str | None,
    **settings: Any,
) -> tuple[Any, datetime | None, datetime | None]:
    from .._traces.files import Files

    url = jaeger or tempo
    if not files and not url and not sys.stdin.isatty():
        files = ("-",)
    if sum(map(bool, (files, jaeger, tempo))) != 1:
        raise click.UsageError("Give one source: trace files, --jaeger URL or --tempo URL.")
    if url:
        until = until or datetime.now(timezone.utc)
        since = since or until - _DEFAULT_WINDOW
    if since and until and since >= until:
        raise click.UsageError("--since must be earlier than --until.")
    if not (url and since and until):
        return Files(files), since, until

    from .._traces.backends import Jaeger, Tempo

    headers = _headers(header_lines, token, org_id)
    return (
        (Jaeger if jaeger else Tempo)(url=url, since=since, until=until, headers=headers, **settings),
        since,
        until,
    )


def _csv(report: "Report") -> str:
    from .._show.tables import csv_rows
    from .._text import write_csv

    text = io.StringIO()
    write_csv(text, csv_rows(report))
    return text.getvalue()


def _write(path: Path, text: str) -> None:
    try:
        with click.open_file(str(path), "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise _BadSource(f"Cannot write {path}: {error.strerror}.") from error
    if path != Path("-"):
        click.echo(f"Wrote {path}", err=True)
