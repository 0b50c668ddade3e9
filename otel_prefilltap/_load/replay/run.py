"""Read a workload, send it, and report on the traces that it leaves."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..._analysis.options import Options
from ..._analysis.report import analyse
from ..._analysis.result import Report
from ..._errors import UserError, check_tenants
from ..._names import LOAD_SERVICE
from ..._show.screen import Screen
from ..._show.status import inform, progress, warn
from ..._show.terminal import print_report
from ..._text import counted, duration
from ..._traces.calls import SourceError
from ..._traces.files import Files
from ..._traces.trace_paths import DEMO_SERVICE, free_path, holds_only
from ..._types import Json
from ..client.errors import LoadError
from ..client.target import WARM_UP_OUTPUT_TOKENS, Target
from ..figures.warnings import served_by
from ..session import ServerOptions, run_load
from ..workload.arrivals import Calls, Shape, Window
from ..workload.reader import read_workload
from ..workload.rows import TableOptions
from ..workload.summary import summarise
from .open_loop import OpenLoop


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(ServerOptions, TableOptions, Window, Shape):
    path: Path
    tenant_limits: dict[str, int]  # calls at once
    ttft_slo: float | None
    tpot_slo: float | None
    dry_run: bool


def run_replay(options: ReplayOptions) -> None:
    with progress("Reading the workload"):
        workload = read_workload(options.path, options, options)
    check_tenants(set(workload.calls.tenant), options.without, *options.tenant_limits)
    workload = options.reshape(workload)
    summary, description = summarise(workload)
    for note in workload.notes:
        warn(note)
    if options.dry_run:
        options.show(summary, partial(print, *description, sep="\n"))
        return
    output = _choose_output(options.traces, options.path)
    for line in description:
        inform(line)

    loop, existed, interrupted = None, output.exists(), False

    async def send(target: Target) -> None:
        nonlocal loop
        await _try_largest_call(target, workload.calls)
        await target.calibrate(workload.calls.input_tokens.max())
        output.write_bytes(b"")  # Only now, so that a false start spares the earlier run.
        with progress("Replaying", len(workload.calls)) as bar:
            await (loop := OpenLoop(target, workload, options.tenant_limits)).run(bar)
        loop.tally.require_success()
        if loop.tally.permanent_error:
            raise loop.tally.permanent_error

    try:
        run_load(replace(options, traces=output), send)
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        if loop:
            result = loop.result()
            report = _analyse(output, options)
            result |= {"workload": summary, "output": str(output), "interrupted": interrupted}
            result["report"] = report and report.to_dict()
            options.show(result, partial(_print, result, report))
        elif not existed:
            output.unlink(missing_ok=True)


def _choose_output(output: Path | None, workload_path: Path) -> Path:
    if output is None:
        return free_path()
    if not output.exists():
        return output
    if not output.is_file():
        why = "is not a plain file, and the traces must be read back"
    elif output.samefile(workload_path):
        why = "is the workload"
    elif output.stat().st_size and not holds_only(
        output, lambda call: call.service in (LOAD_SERVICE, DEMO_SERVICE)
    ):
        why = "holds more than an earlier replay or demo"
    else:
        return output
    raise UserError(f"{output} {why}. Give another --output.")


async def _try_largest_call(target: Target, calls: Calls) -> None:
    """So that a workload that does not fit the server's context fails now, not hours in."""
    largest = np.argmax(calls.input_tokens + calls.output_tokens)
    prompt = int(calls.input_tokens[largest])
    reply = int(calls.output_tokens[largest])
    short_reply = min(reply, WARM_UP_OUTPUT_TOKENS)
    try:
        with progress("Trying the largest call"):
            await target.warm_up(prompt + reply - short_reply, short_reply)
    except LoadError as error:
        if error.kind != "too_long":
            raise
        raise LoadError(
            f"The largest call has {prompt:,} input and {reply:,} output "
            f"tokens; lower them with --max-input-tokens or --max-output-tokens. {error}"
        ) from None


def _analyse(output: Path, options: ReplayOptions) -> Report | None:
    try:
        with progress("Reading the traces"):
            return analyse(Files([output]), Options(ttft_slo=options.ttft_slo, tpot_slo=options.tpot_slo))
    except SourceError as error:
        warn(str(error))
        return None


def _print(result: Json, report: Report | None) -> None:
    screen = Screen()
    output = result["output"]
    if report:
        screen.say()
        print_report(report)
    unfinished = f", {result['unfinished']:,} unfinished" if result["unfinished"] else ""
    screen.say()
    screen.say(
        f"Sent {result['sent']:,} of {counted(result['planned'], 'call')} to "
        f"{served_by(result)} in {duration(result['seconds'])}, open loop: "
        f"{result['succeeded']:,} succeeded, {result['errors']:,} failed{unfinished}."
    )
    for message, count in result["failures"].items():
        screen.say(message, label=f"  {count:,} failed: ")
    if result["achieved_rate"]:
        rates = (
            "{achieved_rate:,.2f} calls/s sent ({planned_rate:,.2f} planned), {completed_rate:,.2f} completed"
        )
        screen.say(f"Achieved rate: {rates.format_map(result)}.")
    if result["send_delay"]:
        screen.say(
            f"Up to {result['most_open']:,} open at once; sent up to {duration(result['send_delay']['max'])} "
            f"late. The {counted(result['warm_up_calls'], 'warm-up call')} are in no figure."
        )
    screen.say(f"Wrote {output}. For charts: prefilltap report {shlex.quote(output)} --html report.html")
