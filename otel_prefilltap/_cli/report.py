"""`prefilltap report`"""

import json
import re
from pathlib import Path
from typing import Any

import click

from .options import OutputFile, slo_options
from .source import BadSource, select_source, source_options

_DIMENSIONS = ("tenant", "model", "server", "service", "prompt-length")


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


@click.command(
    epilog="\b\nExamples:\n  prefilltap report traces.jsonl --ttft-slo chat --html report.html\n"
    "  prefilltap report --jaeger http://localhost:16686 --since 15m --by tenant,model\n"
    "  prefilltap report after.jsonl --compare before.jsonl --ttft-slo 500ms --fail-under 95%"
)
@source_options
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
def command(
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
    from .._analysis.options import Options
    from .._show.status import output_file, progress, warn
    from .._show.tables import csv_rows
    from .._show.terminal import print_report
    from .._text import inert, write_csv
    from .._traces.calls import SourceError

    source, service, since, until = select_source(**where)
    options = Options(
        by=by,
        ttft_slo=ttft_slo,
        tpot_slo=tpot_slo,
        slo_share=fail_under or Options.slo_share,
        service=service,
        since=since,
        until=until,
        charts=html_path is not None,
    )
    try:
        with progress("Reading traces") as bar:
            baseline = load_baseline(compare, options, bar.read) if compare else None
            report = analyse(source, options, bar.read)
    except SourceError as error:
        raise BadSource(inert(str(error))) from error
    comparison = Comparison(baseline, report) if baseline else None

    if html_path:
        from .._show.html.report import render_html

        with output_file(html_path) as file:
            file.write(render_html(report, comparison))
    if csv_path:
        with output_file(csv_path) as file:
            write_csv(file, csv_rows(report))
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
