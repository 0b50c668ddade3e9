"""The report as one page that can be explored, of a size that does not depend on the number of calls.

The verdict is in the HTML. All else is compressed JSON, which the scripts in static/ draw.
"""

import base64
import gzip
import shlex

import msgspec

from ... import _names as names
from ..._analysis.analysis import Analysis
from ..._analysis.compare.comparison import Comparison
from ..._analysis.explain.calls import calls_of_traces, explain_rows
from ..._analysis.explain.result import Explanation
from ..._analysis.groups import SHARES, Group
from ..._analysis.result import Report
from ..._text import duration, escape_controls, name_of
from ..._types import Json
from .. import explanation, waterfall
from ..comparison import comparison_tables
from ..ranking import worst_first
from ..sentences import HARMLESS_KINDS, counting_notes, group_noun, groups_left_out, slo_statement, summary
from ..tables import detail_tables, legend, name_heading
from .links import PLACEHOLDER
from .periods import STEP_LENGTHS, slow_calls, summarise_periods
from .render import render

# How many groups to list and how many calls to explain. The first pair that fits is used; only thousands of
# long names that compress badly need any but the first.
_SIZE_LIMITS = ((10_000, 5_500), (10_000, 1_000), (5_000, 500), (1_000, 500))
_MAX_DATA_BYTES = 9_000_000  # the libraries and the verdict take the rest of 10 MB
_EXPLAINED_BESIDES_ONE_A_GROUP = 500
_MAX_VERDICTS = 30  # of a comparison; the tables have the rest
_AXIS_TICKS = 5  # what fits on a phone


def render_html(
    analysis: Analysis, report: Report, comparison: Comparison | None, trace_link: str | None
) -> str:
    """`trace_link` is from links.py."""
    for max_groups, max_explained in _SIZE_LIMITS:
        data = _data(analysis, report, comparison, max_groups, max_explained)
        data["trace_link"] = trace_link and trace_link.split(PLACEHOLDER)
        packed = base64.b64encode(gzip.compress(msgspec.json.encode(data), compresslevel=5))
        if len(packed) <= _MAX_DATA_BYTES:
            break
    return render(
        "report.html",
        title="prefilltap report",
        summary=summary(report),
        warnings=report.warnings + groups_left_out(report, max_groups),
        slo=slo_statement(report),
        comparison=comparison.verdict[:_MAX_VERDICTS] if comparison else [],
        findings=report.findings,
        harmless_kinds=HARMLESS_KINDS,
        noun=group_noun(report),
        counting_notes=counting_notes(report),
        notes=legend(report) + report.notes,
        data=packed.decode(),
    )


def _data(
    analysis: Analysis, report: Report, comparison: Comparison | None, max_groups: int, max_explained: int
) -> Json:
    listed = worst_first(report)[:max_groups]
    groups = [report.groups[position] for position in listed]
    findings = report.findings
    periods = summarise_periods(analysis, report.overall, listed)
    slow = slow_calls(analysis.store, min(len(groups) + _EXPLAINED_BESIDES_ONE_A_GROUP, max_explained))
    cited = calls_of_traces(analysis.store, [trace for finding in findings for trace in finding.trace_ids])
    rows = list(dict.fromkeys([*(call["row"] for call in slow), *cited.values()]))
    explained = explain_rows(analysis.lost, rows, waterfall.MAX_LISTED)

    return {
        "heading": name_heading(report),
        "noun": group_noun(report),
        "phases": [names.LAG, *SHARES],
        "slo_share": report.options.slo_share if report.options.slo_targets else None,
        "groups": [_group(group, report) for group in (*groups, report.overall)],
        "periods": periods,
        "step_lengths": STEP_LENGTHS,
        "slow_calls": sorted(slow, key=lambda call: -call["slowness"]),
        "explained": dict(zip(rows, map(_explained, explained), strict=True)),
        "cited": {escape_controls(trace_id): row for trace_id, row in cited.items()},
        "about": [finding.about[:max_groups] for finding in findings],
        "comparison": comparison_tables(comparison, report, max_groups) if comparison else [],
        "details": detail_tables(report, groups),
    }


def _group(group: Group, report: Report) -> Json:
    """With its percentiles over the whole report, which cannot be had from those of the steps."""
    assert group.app
    tenant = group.key.get("tenant", report.options.tenant)
    headline, _, _ = group.diagnosis.removeprefix(f"{group.name}: ").partition(". ")
    return {
        "name": group.name,
        "verdict": escape_controls(headline),
        "tenant": tenant and shlex.quote(escape_controls(tenant)),  # for a command
        "slo": report.options.slo_for(tenant),
        "from_chunks": bool(group.tpot_from_chunks),
        "ttft_p50": group.app.ttft.p50,
        "ttft_p95": group.app.ttft.p95,
        "tpot_p95": group.tpot.p95,
        "total_p95": group.app.total.p95,
    }


def _explained(call: Explanation) -> Json:
    """What `explain` prints, with places on the time axis in thousandths of its length, or beyond it."""
    drawing = waterfall.with_calls_in_the_way(call)

    def place(seconds: float) -> int:
        return round(1000 * (seconds - drawing.start) / (drawing.end - drawing.start))

    return {
        "tenant": name_of(call.tenant),
        "trace_id": escape_controls(call.trace_id),
        "start": call.start,
        "ttft": call.ttft and round(call.retry_elapsed + call.lag_before_first_token + call.ttft, 6),
        "total": round(call.retry_elapsed + call.total, 6),
        "heading": explanation.heading(call),
        "sentences": call.sentences,
        "facts": explanation.facts(call),
        "times": {phase: duration(seconds) for phase, seconds in waterfall.phase_times(call).items()},
        "ticks": [(place(seconds), label) for seconds, label in waterfall.ticks(drawing, _AXIS_TICKS)],
        "bars": [
            (bar.label, [(part.phase, place(part.start), place(part.end)) for part in bar.segments])
            for bar in drawing.bars
        ],
        "in_the_way": explanation.in_the_way(call),
        "remainder": explanation.remainder(call),
    }
