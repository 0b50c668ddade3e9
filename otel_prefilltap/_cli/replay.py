"""`prefilltap replay`"""

import json
import math
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from . import load
from .options import Duration, OutputFile, slo_options

if TYPE_CHECKING:
    from .._analysis.result import Report
    from .._load.replay import Replay, Result
    from .._load.workload import Workload

_Command = TypeVar("_Command", bound=Callable[..., Any])

_SERVICE = "prefilltap"
_COUNT = click.IntRange(min=1)


def _factor(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        factor = float(text.strip().lower().removesuffix("x"))
    except ValueError:
        factor = math.nan
    if not 1e-6 <= factor <= 1e6:
        raise click.BadParameter(f"{text!r} is not a factor from 0.000001 to 1000000, such as 2 or 0.5")
    return factor


def _factor_option(name: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(name, default="1", callback=_factor, metavar="X", help=help)


@click.command(
    short_help="Send a recorded workload at its own arrival times.",
    epilog="\b\nExamples:\n"
    "  prefilltap replay workload.csv --base-url http://localhost:8000/v1 --speed 2 --limit 500\n"
    "  prefilltap replay production.jsonl --base-url http://staging:8000/v1 --output staging.jsonl\n"
    "  prefilltap replay AzureLLMInferenceTrace_conv.csv --skip 10m --duration 5m --dry-run",
)
@click.argument("path", metavar="WORKLOAD", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@load.server_options
@click.option(
    "--output",
    "-o",
    type=OutputFile(".jsonl", ".json"),
    help="The trace file to write. By default, the first free one of traces.jsonl, traces-2.jsonl, ...",
)
@click.option("--skip", type=Duration(), help="Start this far into the workload.")
@click.option("--duration", type=Duration(), help="Take this much of the workload, before --speed.")
@click.option("--limit", type=_COUNT, metavar="N", help="Take at most this many calls.")
@_factor_option("--speed", "Send this many times as fast.")
@click.option("--max-gap", type=Duration(), help="Shorten longer pauses to this, after --speed.")
@click.option("--uniform", is_flag=True, help="Send the same calls evenly spaced, over the same time.")
@_factor_option("--input-scale", "Multiply the prompts' lengths.")
@_factor_option("--output-scale", "Multiply the replies' lengths.")
@click.option("--max-input-tokens", type=_COUNT, metavar="N", help="Cut longer prompts, after scaling.")
@click.option("--max-output-tokens", type=_COUNT, metavar="N", help="Cut longer replies, after scaling.")
@click.option("--tenant-column", metavar="NAME", help="The CSV column to take as the tenant.")
@click.option("--tenant-header", metavar="NAME", help="Send each call's tenant in this header.")
@slo_options
@click.option(
    "--dry-run",
    is_flag=True,
    is_eager=True,
    callback=load.needs_no_server,
    help="Only say what would be sent.",
)
def command(
    path: Path,
    *,
    output: Path | None,
    dry_run: bool,
    as_json: bool,
    endpoint: str | None,
    ttft_slo: float | None,
    tpot_slo: float | None,
    **options: Any,
) -> None:
    """Send a workload's calls at their recorded times, whether or not the server keeps up, and report.

    WORKLOAD is a CSV of time, input_tokens, output_tokens and an optional tenant; an Azure LLM inference
    trace; a BurstGPT trace; or a trace file from prefilltap. Prompts are made up.
    """
    import msgspec

    from .._load.workload_summary import summarise

    workload = _read(path, options)
    summary = summarise(workload)
    for note in workload.notes:
        load.warn(note)
    if dry_run:
        click.echo(json.dumps(msgspec.to_builtins(summary), indent=2) if as_json else summary.describe())
        return

    output = _choose_output(output, path)
    click.echo(summary.describe(), err=True)
    replay, interrupted = _replay(workload, output, endpoint, options)
    result, report = replay.result(), _analyse(output, ttft_slo, tpot_slo)
    if as_json:
        about = {"workload": summary, "output": str(output), "interrupted": interrupted}
        plain = msgspec.to_builtins(result) | msgspec.to_builtins(about)
        click.echo(json.dumps(plain | {"report": report and report.to_dict()}, indent=2))
    else:
        _print(result, report, output)
    for warning in result.warnings:
        load.warn(warning)
    if interrupted:
        load.warn("Interrupted. The calls that were still open are in the traces as cancelled.")
        sys.exit(load.INTERRUPTED)
    if replay.problem:
        raise load.failure(str(replay.problem))


def _read(path: Path, options: dict[str, Any]) -> "Workload":
    """Takes its own options out of `options`, which leaves the server's."""
    from dataclasses import fields

    from .._load.workload import Shape, Window, WorkloadError
    from .._load.workload_file import read_workload

    window, shape = (
        {field.name: options.pop(field.name) for field in fields(kind)} for kind in (Window, Shape)
    )
    window["skip"] = window["skip"] or 0.0
    try:
        with load.progress("Reading the workload"):
            return Shape(**shape).apply(read_workload(path, Window(**window), options.pop("tenant_column")))
    except WorkloadError as error:
        raise load.failure(str(error)) from None


def _choose_output(output: Path | None, workload_path: Path) -> Path:
    from .._traces.trace_paths import DEMO_SERVICE, default_paths, holds_only

    if output is None:
        return next(path for path in default_paths() if not os.path.lexists(path))
    if not output.exists():
        return output
    if not output.is_file():
        raise click.UsageError(f"{output} is not a plain file, and the traces must be read back.")
    if output.samefile(workload_path):
        raise click.UsageError(f"{output} is the workload. Give another --output.")
    if output.stat().st_size and not holds_only(
        output, lambda call: call.service in (_SERVICE, DEMO_SERVICE)
    ):
        raise click.UsageError(f"{output} holds more than an earlier replay or demo. Give another --output.")
    return output


def _replay(
    workload: "Workload", output: Path, endpoint: str | None, server: dict[str, Any]
) -> tuple["Replay", bool]:
    """The replay, and whether Ctrl-C ended it."""
    from .._load.replay import Replay

    started: list[Replay] = []

    async def main(telemetry: Any) -> None:
        async with load.connected(telemetry, **server) as target:
            replay = Replay(target, workload)
            with load.progress("Trying the largest call"):
                await replay.warm_up()
            await load.calibrate(target, max(arrival.input_tokens for arrival in workload.arrivals))
            output.write_bytes(b"")  # Only now, so that a false start spares the earlier run.
            with load.progress("Replaying", len(workload.arrivals)) as advance:
                started.append(replay)
                await replay.run(advance)

    existed = output.exists()
    try:
        with load.exporting(endpoint, output) as telemetry:
            load.run(main(telemetry))
    except KeyboardInterrupt:
        if not started:
            sys.exit(load.INTERRUPTED)
        return started[0], True
    finally:
        if not started and not existed:
            output.unlink(missing_ok=True)
    return started[0], False


def _analyse(output: Path, ttft_slo: float | None, tpot_slo: float | None) -> "Report | None":
    from .._analysis.analysis import analyse
    from .._analysis.result import Options
    from .._traces.calls import SourceError
    from .._traces.files import Files

    try:
        with load.progress("Reading the traces"):
            return analyse(Files([output]), Options(ttft_slo=ttft_slo, tpot_slo=tpot_slo))
    except SourceError as error:
        load.warn(str(error))
        return None


def _print(result: "Result", report: "Report | None", output: Path) -> None:
    from .._show.terminal import print_report
    from .._text import counted, duration, inert

    if report:
        click.echo()
        print_report(report)
    engine = " ".join(filter(None, (result.engine, result.engine_version)))
    unfinished = f", {result.unfinished:,} unfinished" if result.unfinished else ""
    lines = [
        f"Sent {result.sent:,} of {counted(result.planned, 'call')} to {result.model}"
        f"{f' ({engine})' if engine else ''} in {duration(result.seconds)}, open loop: "
        f"{result.succeeded:,} succeeded, {result.errors:,} failed{unfinished}.",
        *(f"  {count:,} failed: {message}" for message, count in result.failures.items()),
    ]
    if result.achieved_rate:
        lines.append(
            f"Achieved rate: {result.achieved_rate:,.2f} calls/s sent ({result.planned_rate:,.2f} planned), "
            f"{result.completed_rate:,.2f} completed."
        )
    if result.send_delay:
        lines.append(
            f"Up to {result.most_open:,} open at once; sent up to {duration(result.send_delay['max'])} late. "
            f"The {counted(result.warm_up_calls, 'warm-up call')} are in no figure."
        )
    lines.append(
        f"Wrote {output}. For charts: prefilltap report {shlex.quote(str(output))} --html report.html"
    )
    click.echo("".join(f"\n{inert(line)}" for line in lines))
