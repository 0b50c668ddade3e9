"""Measure a sweep's rows, or read them back, and show what they say."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..._analysis.slo import Slo
from ..._show.status import ProgressBar, inform, output_file, progress, warn
from ..._traces.trace_paths import free_path
from ..client.errors import LoadError
from ..client.sender import Sent
from ..client.target import Target
from ..figures.row import Row, make_row
from ..figures.tally import Tally
from ..session import ServerOptions, run_load
from .advice import CallLog
from .file import read_rows, write_row
from .findings import Findings
from .plots import sweep_page

_USUAL_SAMPLES, _USUAL_TURNS = 12, 3


@dataclass(frozen=True, kw_only=True)
class SweepOptions(ServerOptions):
    input_lengths: list[int]
    concurrencies: list[int]
    samples: int | None
    output_length: int
    warm_up: int  # calls before each input length
    ttft_slo: float | None
    tpot_slo: float | None
    output: Path | None
    html: Path | None
    saved: Path | None
    decimal: str | None

    def samples_at(self, concurrency: int) -> int:
        """With fewer calls than streams, the concurrency would never be reached."""
        return max(self.samples or max(_USUAL_SAMPLES, _USUAL_TURNS * concurrency), concurrency)


def run_sweep(options: SweepOptions) -> None:
    if options.saved:
        _show(read_rows(options.saved, options.decimal), None, options, complete=True)
        return
    rows = list[Row]()
    log = CallLog()
    output = options.output or free_path("sweep.csv")

    def keep(row: Row) -> None:
        rows.append(row)
        write_row(output, row, is_first=len(rows) == 1)

    try:
        run_load(options, partial(_measure, options, keep, log))
    finally:
        if succeeded := any(row.samples > row.errors for row in rows):
            _show(
                rows,
                log,
                options,
                complete=len(rows) == len(options.input_lengths) * len(options.concurrencies),
            )
            inform(f"Wrote {output}")
    if not succeeded:
        raise LoadError(f"No call succeeded. {rows[0].error}")


async def _measure(options: SweepOptions, keep: Callable[[Row], None], log: CallLog, target: Target) -> None:
    async def send(length: int) -> Sent:
        log.add((sent := await target.send(length, options.output_length)).call)
        return sent

    async def measure_length(length: int, bar: ProgressBar) -> None:
        for _ in range(options.warm_up):
            await target.warm_up(length, options.output_length)
        for concurrency in options.concurrencies:
            tally = Tally()
            advance = partial(bar.advance, f"{length:,} tokens, {concurrency:,} at once")
            await target.sender.open_connections(concurrency)
            await tally.run_closed_loop(
                partial(send, length), advance, concurrency, options.samples_at(concurrency)
            )
            keep(make_row(target, tally, length, options.output_length, concurrency))
            if tally.permanent_error and not tally.succeeded:
                raise tally.permanent_error

    await target.calibrate(options.input_lengths[-1])
    if options.samples and options.samples < options.concurrencies[-1]:
        warn("Where the concurrency is above --samples, one call is sent for each stream.")
    calls = len(options.input_lengths) * sum(map(options.samples_at, options.concurrencies))
    with progress("Sweeping", calls) as bar:
        for length in options.input_lengths:
            try:
                await measure_length(length, bar)
            except LoadError as error:
                raise LoadError(f"At {length:,} input tokens: {error}") from None


def _show(rows: list[Row], log: CallLog | None, options: SweepOptions, *, complete: bool) -> None:
    findings = Findings(rows, Slo(options.ttft_slo, options.tpot_slo), log)
    options.show(findings.to_dict() | {"complete": complete}, findings.print)
    if options.html:
        with output_file(options.html) as file:
            file.write(sweep_page(findings))
