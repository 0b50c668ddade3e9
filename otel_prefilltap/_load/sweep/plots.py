"""A sweep as one HTML page. The template escapes all text, and `drawLines` in charts.js draws each chart."""

from collections.abc import Callable

from ..._names import DECODE, NETWORK, POOL_WAIT
from ..._show.html.render import render
from ..._types import Json
from ..figures.row import Row
from ..figures.tally import TTFT
from .findings import Findings, verdict

_AXES = {"concurrency": "at once", "input_length": "input tokens"}
_Figure = Callable[[Row], float | None]


def sweep_page(findings: Findings) -> str:
    rows = findings.rows
    charts = [
        {
            "title": f"Time to first token, by {by}",
            "caption": "Solid lines are p95, and dotted ones p50.",
            "y_title": "TTFT",
            "in_seconds": True,
            "slo": findings.slo.ttft,
            **_lines(rows, along, lambda row: row.seconds(TTFT, 95), lambda row: row.seconds(TTFT, 50)),
        }
        for along, by in (("concurrency", "load"), ("input_length", "prompt length"))
        if len({getattr(row, along) for row in rows}) > 1
    ]
    throughput = {
        "title": "Throughput",
        "caption": "Solid lines are of all streams together, and dotted ones of one stream while it decodes.",
        "y_title": "output tokens a second",
        **_lines(rows, "concurrency", lambda row: row.output_tokens_per_second, lambda row: row.decode_tps),
    }
    bars = {f"{row.input_length:,} tokens, {row.concurrency:,} at once": _medians(row) for row in rows}
    return render(
        "plots.html",
        title="prefilltap sweep",
        summary=" ".join([f"{findings.title}.", *findings.notes()]),
        warnings=findings.warnings,
        findings=findings,
        verdicts=map(verdict, findings.cliffs),
        charts=[*charts, throughput] if any(row.output_tokens_per_second for row in rows) else charts,
        bars=bars,
        phases={phase: None for bar in bars.values() for phase in bar if bar[phase]},
        longest=max(sum(bar.values()) for bar in bars.values()) or 1,
    )


def _lines(rows: list[Row], along: str, solid: _Figure, dotted: _Figure) -> Json:
    """Along one of `_AXES`, with a line for each step of the other."""
    [across] = _AXES.keys() - {along}

    def points(step: int, figure: _Figure) -> list[tuple[float, float | None]]:
        return [(getattr(row, along), figure(row)) for row in rows if getattr(row, across) == step]

    lines = [
        {"name": f"{step:,} {_AXES[across]}", "points": points(step, solid), "dotted": points(step, dotted)}
        for step in sorted({getattr(row, across) for row in rows})
    ]
    return {"x_title": _AXES[along], "lines": lines}


def _medians(row: Row) -> dict[str, float]:
    return {phase: row.seconds(phase, 50) or 0.0 for phase in (POOL_WAIT, NETWORK, *row.waits, DECODE)}
