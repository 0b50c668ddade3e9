"""What the terminal and the page both say about a report, beside its findings."""

from collections.abc import Mapping

from .. import _names as names
from .._analysis.result import Report
from .._text import counted, duration, length_of_time, listed, name_of, percent, shorten

HARMLESS_KINDS = ("within_slo", "too_few")  # of findings
_TARGETS = {"ttft": "first token within {}", "tpot": "{} a token", "total": "whole call within {}"}
_SPLITS = {
    names.FROM_MODEL: "estimated by a model of the engine",
    names.FROM_SERVER: "reported by the server",
    names.FROM_FIRST_BYTE: "taken from when the headers came",
    names.ESTIMATED: "estimated from other calls' waits",
    names.UNKNOWN: "unknown",
}
_MAX_SOURCE_LENGTH = 200  # a glob may have expanded to thousands of files


def summary(report: Report) -> str:
    length = length_of_time((report.end - report.start).total_seconds())
    whose = f" of {name_of(report.options.tenant)}" if report.options.tenant else ""
    return (
        f"{counted(report.requests, 'call')}{whose} over {length} "
        f"from {report.start:%Y-%m-%d %H:%M:%S} UTC, in {shorten(report.source, _MAX_SOURCE_LENGTH)}"
    )


def group_noun(report: Report) -> str:
    [first, *rest] = report.options.by
    return "group" if rest else first.replace("_", " ")


def groups_left_out(report: Report, max_groups: int) -> list[str]:
    """A sentence if there are more groups than are shown."""
    count = len(report.groups)
    sentence = f"Shown: the worst {max_groups:,} of {count:,} {group_noun(report)}s. --csv has all."
    return [sentence] if count > max_groups else []


def slo_statement(report: Report) -> str:
    """Its value, and how many groups miss it."""
    options = report.options
    if not options.slo_targets:
        return "No SLO was given. Add one, such as --ttft-slo 500ms, to see only what misses it."
    common = targets_in_words(options.slo_for(None).targets)
    own = [
        f"{name_of(tenant)}: {targets_in_words(options.slo_for(tenant).targets)}"
        for tenant in options.tenant_slos
    ]
    targets = f"{common} ({listed(own)})" if common and own else common or listed(own)
    verdicts = [group.misses("all", options.slo_share) for group in report.groups]
    judged = counted(len(verdicts) - verdicts.count(None), group_noun(report))
    if not report.overall.slo["all"].judged:
        result = "No call can be judged by it. For calls that are not streamed, give --total-slo."
    elif any(verdicts):
        result = f"Missed (✗) for {verdicts.count(True):,} of {judged}."
    else:
        result = f"Met (✓) for {judged}."
    return f"SLO: {targets}, for {options.slo_share * 100:g}% of calls. {result}"


def targets_in_words(targets: Mapping[str, float]) -> str:
    return ", ".join(_TARGETS[name].format(_exact(seconds)) for name, seconds in targets.items())


def _exact(seconds: float) -> str:
    return f"{seconds * 1000:g}ms" if seconds < 1 else f"{seconds:g}s"


def split_statement(calls_by_source: Mapping[str, int]) -> str:
    """With the number of calls for each source, if there are several."""
    ways = (
        _SPLITS[source] + f" for {counted(calls, 'call')}" * (len(calls_by_source) > 1)
        for source, calls in calls_by_source.items()
    )
    return f"The line between queue and prefill is {listed(ways)}."


def counting_notes(report: Report) -> list[str]:
    """Both views of the calls that were retried, and the calls that have not ended."""
    overall, app, notes = report.overall, report.overall.app, []
    if app and overall.retried:
        notes.append(
            f"With retries, the app saw {counted(app.calls, 'call')}: {percent(app.errors / app.calls)} "
            f"failed, TTFT p95 {duration(app.ttft.p95)}. The SLO judges these. The server saw "
            f"{counted(overall.requests, 'attempt')}: {percent(overall.errors / overall.requests)} failed, "
            f"TTFT p95 {duration(overall.ttft.p95)}."
        )
    if overall.running:
        busiest = sorted(report.groups, key=lambda group: -group.running)
        whose = listed(f"{group.running:,} of {group.name}" for group in busiest if group.running)
        notes.append(f"Still running when last seen: {whose}. They count with their time so far.")
    return notes
