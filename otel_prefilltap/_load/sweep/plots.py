"""A sweep as one HTML page."""

from collections.abc import Callable

from ..._names import DECODE, NETWORK, POOL_WAIT, PREFILL, QUEUE, UNSPLIT
from ..._show.html.plots import Line, LineChart, PhaseBars, render_plots
from ..figures.row import Row
from ..figures.tally import TTFT
from .findings import Findings, verdict

_AXES = {"concurrency": "at once", "input_length": "input tokens"}
_Figure = Callable[[Row], float | None]


def sweep_page(findings: Findings) -> str:
    rows = findings.rows
    charts = [
        LineChart(
            title=f"Time to first token, by {by}",
            caption="Solid lines are p95, and dotted ones p50.",
            x_title=_AXES[along],
            y_title="TTFT",
            lines=_lines(rows, along, lambda row: row.seconds(TTFT, 95), lambda row: row.seconds(TTFT, 50)),
            in_seconds=True,
            slo=findings.slo.ttft,
        )
        for along, by in (("concurrency", "load"), ("input_length", "prompt length"))
        if len({getattr(row, along) for row in rows}) > 1
    ]
    throughput = LineChart(
        title="Throughput",
        caption="Solid lines are of all streams together, and dotted ones of one stream while it decodes.",
        x_title=_AXES["concurrency"],
        y_title="output tokens a second",
        lines=_lines(
            rows, "concurrency", lambda row: row.output_tokens_per_second, lambda row: row.decode_tps
        ),
    )
    return render_plots(
        "prefilltap sweep",
        summary=" ".join([f"{findings.title}.", *findings.notes()]),
        warnings=findings.warnings,
        headline=findings.goal,
        verdicts=list(map(verdict, findings.cliffs)),
        changes=findings.changes,
        charts=[*charts, throughput] if any(row.output_tokens_per_second for row in rows) else charts,
        phases=PhaseBars(
            title="Where the time goes",
            caption="The median of each phase. Medians need not add up to the median call.",
            bars={f"{row.input_length:,} tokens, {row.concurrency:,} at once": _medians(row) for row in rows},
        ),
        tables=findings.tables(),
    )


def _lines(rows: list[Row], along: str, solid: _Figure, dotted: _Figure) -> list[Line]:
    """Along one of `_AXES`, with a line for each step of the other."""
    [across] = _AXES.keys() - {along}

    def points(step: int, figure: _Figure) -> list[tuple[float, float | None]]:
        return [(getattr(row, along), figure(row)) for row in rows if getattr(row, across) == step]

    steps = sorted({getattr(row, across) for row in rows})
    return [Line(f"{step:,} {_AXES[across]}", points(step, solid), points(step, dotted)) for step in steps]


def _medians(row: Row) -> dict[str, float]:
    waits = (UNSPLIT,) if row.prefill_p50_ms is None else (QUEUE, PREFILL)
    return {phase: row.seconds(phase, 50) or 0.0 for phase in (POOL_WAIT, NETWORK, *waits, DECODE)}
