"""A sweep as one HTML page."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from ... import _names as names
from ..._load.sweep_row import Row
from ..._load.tally import TTFT, WAIT
from ..._show.html.page import PHASE_COLOURS, chart, figures, page, section, tag
from ..._text import duration
from ..load import failure
from .findings import Findings, verdict

_COLOURS = ("#332288", "#44aa99", "#cc6677", "#999933", "#88ccee", "#aa4499", "#117733", "#882255")
_SYMBOLS = ("circle", "square", "diamond")
_AXES = {"concurrency": "at once", "input_length": "input tokens"}
_MOST_BARS = 120

_Trace = dict[str, Any]


def write_page(path: Path, findings: Findings) -> None:
    try:
        path.write_text(page("prefilltap sweep", _sections(findings)), encoding="utf-8")
    except OSError as error:
        raise failure(f"Cannot write {path}: {error.strerror}.") from None
    click.echo(f"Wrote {click.format_filename(path)}", err=True)


def _sections(findings: Findings) -> Iterator[str]:
    yield tag("p", " ".join([f"{findings.title}.", *findings.notes()]), "quiet")
    yield from (tag("p", warning, "box warning") for warning in findings.warnings)
    verdicts = "".join(tag("p", verdict(cliff)) for cliff in findings.cliffs)
    changes = "".join(tag("li", change) for change in findings.changes)
    yield f'<div class="box">{tag("h3", findings.goal)}{verdicts}{changes and f"<ul>{changes}</ul>"}</div>'
    yield _first_token(findings, "concurrency", "Time to first token, by load")
    yield _first_token(findings, "input_length", "Time to first token, by prompt length")
    yield _phases(findings.rows)
    yield _throughput(findings.rows)
    yield from map(figures, findings.tables())


def _lines(
    rows: list[Row], along: str, value: Callable[[Row], float | None], *, dotted: bool = False
) -> list[_Trace]:
    """Along one of `_AXES`, with a line for each step of the other."""
    [across] = _AXES.keys() - {along}
    traces = []
    for at, step in enumerate(sorted({getattr(row, across) for row in rows})):
        series = [row for row in rows if getattr(row, across) == step]
        turn, colour = divmod(at, len(_COLOURS))
        label = f"{step:,} {_AXES[across]}"
        traces.append(
            {
                "x": [getattr(row, along) for row in series],
                "y": [value(row) for row in series],
                "hovertext": [f"{row.samples:,} calls, {row.errors:,} failed" for row in series],
                "name": label,
                "legendgroup": label,
                "showlegend": not dotted,
                "mode": "lines+markers",
                "line": {"color": _COLOURS[colour], "dash": "dot" if dotted else "solid"},
                "marker": {"symbol": _SYMBOLS[turn % len(_SYMBOLS)], "size": 4 if dotted else 8},
            }
        )
    return traces


def _plot(traces: list[_Trace], along: str, steps: list[int], y_title: str, **y_axis: Any) -> str:
    x_axis = {"type": "log", "tickvals": steps, "title": {"text": _AXES[along]}}
    return chart(traces, showlegend=True, xaxis=x_axis, yaxis={"title": {"text": y_title}, **y_axis})


def _first_token(findings: Findings, along: str, title: str) -> str:
    rows = findings.rows
    steps = sorted({getattr(row, along) for row in rows})
    if len(steps) == 1:
        return ""
    traces = _lines(rows, along, lambda row: row.seconds(TTFT, 95))
    traces += _lines(rows, along, lambda row: row.seconds(TTFT, 50), dotted=True)
    if slo := findings.slo.ttft:
        look = {"name": "SLO", "mode": "lines", "line": {"color": "#1c1e21", "dash": "dash", "width": 1}}
        traces.append({"x": [steps[0], steps[-1]], "y": [slo, slo], **look})
    html = _plot(traces, along, steps, "TTFT, seconds", type="log", minorloglabels="complete")
    return section(title, ["Solid lines are p95, and dotted ones p50."], html)


def _throughput(rows: list[Row]) -> str:
    if all(row.output_tokens_per_second is None for row in rows):
        return ""
    traces = _lines(rows, "concurrency", lambda row: row.output_tokens_per_second)
    traces += _lines(rows, "concurrency", lambda row: row.decode_tps, dotted=True)
    steps = sorted({row.concurrency for row in rows})
    html = _plot(traces, "concurrency", steps, "output tokens a second", rangemode="tozero")
    captions = ["Solid lines are of all streams together, and dotted ones of one stream while it decodes."]
    return section("Throughput", captions, html)


def _phases(rows: list[Row]) -> str:
    shown = rows[:_MOST_BARS]
    labels = [f"{row.input_length:,} tokens, {row.concurrency:,} at once" for row in shown]
    traces = []
    for phase in (names.POOL_WAIT, names.NETWORK, names.QUEUE, names.PREFILL, names.UNSPLIT, names.DECODE):
        seconds = [_median(row, phase) for row in shown]
        if any(seconds):
            hovers = [f"{phase}: {duration(each)}" for each in seconds]
            bars = {"type": "bar", "orientation": "h", "marker": {"color": PHASE_COLOURS[phase]}}
            traces.append(
                {**bars, "name": phase, "y": labels, "x": seconds, "hoverinfo": "text", "hovertext": hovers}
            )
    html = chart(
        traces,
        height=130 + 22 * len(shown),
        barmode="stack",
        showlegend=True,
        xaxis={"title": {"text": "seconds"}},
        yaxis={"autorange": "reversed", "showgrid": False, "ticksuffix": " "},
    )
    captions = ["The median of each phase. Medians need not add up to the median call."]
    if len(rows) > len(shown):
        captions.append(f"Shown are the first {len(shown)} of {len(rows):,} rows.")
    return section("Where the time goes", captions, html)


def _median(row: Row, phase: str) -> float | None:
    if phase == names.UNSPLIT:
        return row.seconds(WAIT, 50) if row.prefill_p50_ms is None else None
    return row.seconds(phase, 50)
