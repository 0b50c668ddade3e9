"""`prefilltap report`"""

import re
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import click

from .._text import listed
from .options import OutputFile, json_option, slo_settings, traced_slo_options, url, when
from .source import select_source, source_options

if TYPE_CHECKING:
    from .._analysis.options import Options
    from .._analysis.result import Report
    from .._traces.source import Source

_DIMENSIONS = ("tenant", "model", "server", "replica", "service", "host", "prompt-length", "hour", "day")
_CSV = OutputFile(".csv", allow_dash=True)


def _dimensions(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    chosen = [part.strip().lower().replace("_", "-") for value in values for part in value.split(",")]
    for name in chosen:
        if name not in _DIMENSIONS:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(_DIMENSIONS)}")
    return tuple(dict.fromkeys(name.replace("-", "_") for name in chosen))


def _share(text: str) -> float:
    number = float(match[1]) if (match := re.fullmatch(r"(\d*\.?\d+)\s*%?", text.strip())) else 0
    if not 0 < number <= 100:
        raise click.BadParameter(f"{text!r} is not a share of calls, such as 95%")
    return number if number <= 1 and "%" not in text else number / 100


@click.command(
    epilog="\b\nExamples:\n  prefilltap report traces.jsonl --ttft-slo chat --html report.html\n"
    "  prefilltap report --jaeger http://localhost:16686 --ttft-slo 500ms --ttft-slo batch=10s --follow\n"
    "  prefilltap report after.jsonl --compare before.jsonl --fail-on-regression",
)
@click.option("--tenant", metavar="NAME", help="Only this tenant's figures. The others can still be blamed.")
@click.option(
    "--by",
    multiple=True,
    default=["tenant"],
    callback=_dimensions,
    metavar="KEY[,KEY]",
    help=f"Group by {', '.join(_DIMENSIONS)}, or several.",
)
@traced_slo_options
@click.option("--details", is_flag=True, help="Print every finding and table, not one screen.")
@click.option("--follow", is_flag=True, help="Keep the screen up to date, over --since (5m).")
@json_option
@click.option("--csv", "csv_path", type=_CSV, help="Write a row per group; - prints it.")
@click.option("--calls", "calls_path", type=_CSV, help="Write a row per call as CSV; - prints it.")
@click.option(
    "--html", "html_path", type=OutputFile(".html", ".htm"), help="Write a page to explore offline."
)
@click.option("--jaeger-ui", type=url, help="Link the page's trace ids to this Jaeger.  [default: --jaeger]")
@click.option("--grafana", type=url, help="Link the page's trace ids to this Grafana.")
@click.option("--grafana-data-source", metavar="UID", help="Its Tempo data source.  [default: tempo]")
@click.option("--compare", metavar="BASELINE", help="Earlier trace files, or a report saved with --json.")
@click.option("--fail-on-regression", is_flag=True, help="Exit 1 if a group is worse by more than chance.")
@click.option(
    "--fail-under",
    metavar="SHARE",
    type=_share,
    help="Exit 1 if a group meets the SLO less often, as in 95%.",
)
@source_options
def command(**given: Any) -> None:
    """Say which tenant is slow, in which phase, because of whom, and what to change.

    A FILE is OTLP JSON Lines or a download from Jaeger's UI, plain or compressed. It may be a glob, or - for
    standard input.
    """
    from .._analysis.compare.comparison import compared
    from .._analysis.follow import WINDOW_SECONDS, follow
    from .._show.outputs import Outputs
    from .._show.status import progress
    from .._show.terminal import print_updates

    outputs = Outputs(**{field.name: given[field.name] for field in fields(Outputs)})
    baseline = given["compare"]
    fail_under = given["fail_under"]
    fail_on_regression = given["fail_on_regression"]
    if fail_under and not (given["ttft_slo"] or given["tpot_slo"] or given["total_slo"]):
        raise click.UsageError("--fail-under needs --ttft-slo, --tpot-slo or --total-slo.")
    if fail_on_regression and not baseline:
        raise click.UsageError("--fail-on-regression needs --compare.")
    if outputs.printed_formats > 1:
        raise click.UsageError("Only one of --json, --csv and --calls can go to standard output.")
    if given["follow"]:
        if outputs != Outputs() or baseline or fail_under or given["until"]:
            raise click.UsageError("--follow only shows the screen: it takes no output, check or --until.")
        given["since"] = given["since"] or when(f"{WINDOW_SECONDS}s")
        with suppress(KeyboardInterrupt):  # the way to stop it
            print_updates(follow(*read_options(given)))
        return

    source, options = read_options(given)
    with ExitStack() as stack:
        with progress("Reading traces") as bar:
            analysis, report, comparison = stack.enter_context(compared(source, options, baseline, bar.read))
        replace(outputs, jaeger_ui=outputs.jaeger_ui or given["jaeger"]).write(analysis, report, comparison)
    if (fail_under or fail_on_regression) and not report.complete:
        raise click.ClickException("A pass cannot be confirmed, because the traces are cut off.")
    failures = [
        _slo_failure(report) if fail_under else None,
        comparison.regression() if comparison and fail_on_regression else None,
    ]
    if any(failures):
        raise click.ClickException(" ".join(filter(None, failures)))


def _slo_failure(report: "Report") -> str | None:
    """Why these calls do not meet the SLO, or cannot confirm it. None if every group meets it."""
    if not report.overall.slo["all"].judged:
        return "The SLO cannot be confirmed, because no call has the figures that it is about."
    share = report.options.slo_share
    missed = [
        f"{group.name} ({group.slo['all'].met:,} of {group.slo['all'].judged:,})"
        for group in report.groups
        if group.misses("all", share)
    ]
    return f"Under {share * 100:g}% of calls met the SLO for {listed(missed)}." if missed else None


def read_options(given: dict[str, Any]) -> tuple["Source", "Options"]:
    from .._analysis.slo import USUAL_SHARE

    share = given["fail_under"] or USUAL_SHARE
    return select_source(
        given, by=given["by"], tenant=given["tenant"], slo_share=share, **slo_settings(given)
    )
