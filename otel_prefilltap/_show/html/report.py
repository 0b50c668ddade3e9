"""The report as one HTML page, of a size that does not depend on the number of calls."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from ... import _names as names
from ..._analysis.compare import Comparison
from ..._analysis.result import SHARES, UNREAD, Charts, Finding, Report, name_of
from ..._text import duration, shorten
from ..comparison import comparison_tables
from ..sentences import summary
from ..tables import blame_table, detail_tables, legend, waits_by_victim
from .page import PHASE_COLOURS, chart, chart_text, figures, page, section, table, tag

_MAX_BARS, _MAX_ROWS, _MAX_FINDINGS = 20, 500, 30
_MATRIX_VICTIMS, _MATRIX_CAUSES = 12, 6
_COLOURS = {**PHASE_COLOURS, UNREAD: "#009e73"}
_GROUP_COLOURS = ("#332288", "#44aa99", "#cc6677", "#999933", "#88ccee", "#aa4499", "#117733")
_LABEL_WIDTH = 18


def render_html(report: Report, comparison: Comparison | None = None) -> str:
    """Needs a report made with `Options(charts=True)`."""
    assert report.charts
    return page("prefilltap report", _sections(report, report.charts, comparison))


def _sections(report: Report, charts: Charts, comparison: Comparison | None) -> Iterator[str]:
    yield tag("p", summary(report), "quiet")
    yield from (tag("p", warning, "box warning") for warning in report.warnings)
    yield from (tag("p", line, "box") for line in (comparison.verdict if comparison else ()))
    yield from map(_finding, report.findings[:_MAX_FINDINGS])
    yield from map(figures, comparison_tables(comparison, report, _MAX_ROWS) if comparison else ())
    yield _phase_bars(report)
    yield _blame_matrix(report)
    yield _waterfall(report, charts)
    yield _timeline(report, charts)
    yield _scatter(report, charts)
    yield from map(figures, detail_tables(report, report.worst_groups(_MAX_ROWS)))
    yield figures(blame_table(report, _MAX_BARS))
    notes = legend(report) + report.notes + _cut(len(report.groups), _MAX_ROWS, "The tables show")
    yield from (tag("p", note, "quiet") for note in notes)


def _cut(count: int, most: int, subject: str = "Shown are") -> list[str]:
    return [f"{subject} the {most} of {count:,} groups that waited longest in all."] if count > most else []


def _finding(finding: Finding) -> str:
    changes = "".join(tag("li", f"Change: {change}") for change in finding.changes)
    traces = tag("p", f"Traces: {', '.join(finding.trace_ids)}", "quiet") if finding.trace_ids else ""
    urgency = " warning" if finding.kind in ("noisy_tenant", "errors", "gave_up") else ""
    text = tag("h3", finding.headline) + tag("p", finding.evidence)
    return f'<div class="box{urgency}">{text}{changes and f"<ul>{changes}</ul>"}{traces}</div>'


def _named_axis(labels: Sequence[str], **more: Any) -> dict[str, Any]:
    """Positions with labels, since as categories two names that shorten alike would merge."""
    ticks = [chart_text(shorten(label, _LABEL_WIDTH)) for label in labels]
    return {"tickvals": list(range(len(labels))), "ticktext": ticks, "showgrid": False, **more}


def _stacked(labels: list[str], hovers: list[str], rows: list[dict[str, float]], axis_title: str) -> str:
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": list(range(len(rows))),
            "x": [row[phase] for row in rows],
            "marker": {"color": _COLOURS[phase]},
            "hoverinfo": "text",
            "hovertext": [
                f"{chart_text(hover)}<br>{phase}: {duration(row[phase])}"
                for hover, row in zip(hovers, rows, strict=True)
            ],
        }
        for phase in SHARES
        if any(row[phase] for row in rows)
    ]
    xaxis, yaxis = {"title": {"text": axis_title}}, _named_axis(labels, autorange="reversed")
    return chart(
        traces, height=130 + 22 * len(rows), barmode="stack", showlegend=True, xaxis=xaxis, yaxis=yaxis
    )


def _phase_bars(report: Report) -> str:
    groups = report.worst_groups(_MAX_BARS)
    labels = [group.name for group in groups]
    means = [{phase: group.seconds[phase] / group.requests for phase in SHARES} for group in groups]
    captions = ["The mean call of each group.", *_cut(len(report.groups), _MAX_BARS)]
    return section("Where the time goes", captions, _stacked(labels, labels, means, "seconds per call"))


def _waterfall(report: Report, charts: Charts) -> str:
    calls = charts.slowest
    labels = [report.groups[call["group_id"]].name for call in calls]
    hovers = [f"{call['trace_id']} ({call['outcome']}, split: {call['source']})" for call in calls]
    rows = [
        [
            label,
            call["trace_id"],
            call["outcome"],
            duration(call[names.QUEUE]),
            duration(sum(call[p] for p in SHARES)),
        ]
        for label, call in zip(labels, calls, strict=True)
    ]
    header = ["group", "trace id", "outcome", "queue", "total"]
    ids = f"<details><summary>Trace ids</summary>{table(header, rows)}</details>"
    captions = [
        "Those that waited longest for a first token, or for the reply if there was none.",
        "No one group takes all the places." * (len(report.groups) > 1),
    ]
    return section(
        "The slowest calls", captions, _stacked(labels, hovers, calls, "seconds from sending") + ids
    )


def _series(
    report: Report, charts: Charts, rows: list[dict[str, Any]]
) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    """The rows of each group that is drawn apart, after those of all the rest, with the look of its trace."""
    looks = [(None, "(the rest)", "#bbbbbb")]
    for group_id, colour in zip(charts.groups, _GROUP_COLOURS, strict=False):
        looks.append((group_id, report.groups[group_id].name, colour))  # type: ignore[arg-type]
    for drawn_id, name, colour in looks:
        if own := [row for row in rows if row["group_id"] == drawn_id]:
            label = chart_text(shorten(name, _LABEL_WIDTH))
            yield {"name": label, "legendgroup": colour, "marker": {"color": colour, "size": 6}}, own


def _slo_line(report: Report) -> list[dict[str, Any]]:
    slo = report.options.ttft_slo
    look = {"line": {"dash": "dot", "width": 1, "color": "#1c1e21"}, "name": "SLO", "showlegend": True}
    return [{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": slo, "y1": slo, **look}] if slo else []


def _timeline(report: Report, charts: Charts) -> str:
    traces = []
    for look, rows in _series(report, charts, charts.timeline):
        moments = [
            datetime.fromtimestamp(row["step_us"] / 1e6, timezone.utc).replace(tzinfo=None) for row in rows
        ]
        hovers = [f"{row['calls']:,} calls, {row['failed']:,} failed or gave up" for row in rows]
        shared = {"x": moments, "hovertext": hovers}
        traces.append({**look, **shared, "mode": "markers", "y": [row["p95"] for row in rows]})
        bars = {"type": "bar", "yaxis": "y2", "showlegend": False, "width": charts.step_seconds * 900}
        traces.append({**look, **shared, **bars, "y": [row["calls"] for row in rows]})
    html = chart(
        traces,
        height=460,
        barmode="stack",
        showlegend=True,
        shapes=_slo_line(report),
        xaxis={"type": "date", "anchor": "y2", "title": {"text": "UTC"}},
        yaxis={"domain": [0.36, 1], "title": {"text": "TTFT p95, seconds"}, "rangemode": "tozero"},
        yaxis2={"domain": [0, 0.3], "title": {"text": "calls sent"}, "automargin": True},
    )
    captions = [f"In steps of {duration(charts.step_seconds)}. A call that gave up counts with its wait."]
    return section("Timeline", captions, html)


def _scatter(report: Report, charts: Charts) -> str:
    title = "Time to first token against prompt length"
    if not charts.sample:
        return section(title, ["No call has both a first token and a prompt length."], "")
    traces = [
        {
            **look,
            "mode": "markers",
            "opacity": 0.75,
            "x": [r["size"] for r in rows],
            "y": [r["ttft"] for r in rows],
        }
        for look, rows in _series(report, charts, charts.sample)
    ]
    log_axis = {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
    html = chart(
        traces,
        height=420,
        showlegend=True,
        shapes=_slo_line(report),
        xaxis={**log_axis, "title": {"text": f"prompt, in {charts.sample_unit}"}},
        yaxis={**log_axis, "title": {"text": "TTFT, seconds"}},
    )
    captions = ["The lower edge is the cost of prefill; points above it waited."]
    if len(charts.sample) < report.overall.ttft.n:
        captions.append(f"Drawn from {len(charts.sample):,} of {report.overall.ttft.n:,} calls.")
    return section(title, captions, html)


def _blame_matrix(report: Report) -> str:
    totals = waits_by_victim(report)
    if not totals:
        return section(
            "Blame", ["Withheld, as said above." if report.blame_withheld else "No call waited."], ""
        )
    victims = list(totals)[:_MATRIX_VICTIMS]
    seconds = {(pair.victim, pair.cause): pair.seconds for pair in report.blame if pair.victim in victims}
    notable = (cause for (victim, cause), time in seconds.items() if time >= 0.02 * totals[victim])
    causes = list(dict.fromkeys(notable))[:_MATRIX_CAUSES]
    unexplained = {entry.victim: entry.seconds for entry in report.unexplained}
    cells = [[seconds.get((victim, cause), 0.0) for cause in causes] for victim in victims]
    rests = [
        totals[victim] - sum(row) - unexplained.get(victim, 0)
        for victim, row in zip(victims, cells, strict=True)
    ]
    has_rest = max(rests) >= 0.001
    for victim, row, rest in zip(victims, cells, rests, strict=True):
        row += [max(rest, 0)] * has_rest + [unexplained.get(victim, 0)]
    columns = [*map(name_of, causes), *["(other tenants)"] * has_rest, "(unexplained)"]
    rows = list(map(name_of, victims))
    heatmap = {
        "type": "heatmap",
        "z": [[cell / totals[victim] for cell in row] for victim, row in zip(victims, cells, strict=True)],
        "text": [[duration(cell) if cell >= 0.001 else "" for cell in row] for row in cells],
        "texttemplate": "%{text}",
        "hoverinfo": "text",
        "hovertext": [
            [
                chart_text(f"{victim} waited {duration(cell)} for {cause}")
                for cause, cell in zip(columns, row, strict=True)
            ]
            for victim, row in zip(rows, cells, strict=True)
        ],
        "textfont": {"color": "#1c1e21"},
        "colorscale": [[0, "#f7f7f7"], [1, "#f08a3c"]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    html = chart(
        [heatmap],
        height=130 + 32 * len(rows),
        least_width=110 + 95 * len(columns),
        xaxis=_named_axis(columns, side="top", ticklabeloverflow="allow", title={"text": "cause"}),
        yaxis=_named_axis(rows, autorange="reversed", title={"text": "victim"}),
    )
    captions = [
        "Time queued or stalled, by whose calls occupied the server. Darker is more of that victim's time."
    ]
    if len(totals) > len(victims):
        captions.append(f"Shown are the {len(victims)} of {len(totals):,} tenants that lost the most.")
    return section("Blame", captions, html)
