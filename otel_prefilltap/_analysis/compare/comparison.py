"""What changed since a baseline, for each group and phase."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..._text import listed, percent, signed
from ..._traces.calls import SourceError
from ..._traces.files import Files
from ..._traces.source import Progress, Readable, unwatched
from ..._types import Json, known
from ..analysis import Analysis, analysed
from ..groups import SHARES, Group
from ..options import Options
from ..report import make_report
from ..result import Report
from ..statistics.describe import describe
from .moves import Move, find_moves

_HITS = "cache_hit_rate"
_NOTABLE_HIT_RATE = 0.1  # a smaller change seldom moves a percentile

_VERDICTS = {
    "worse": "Worse than the baseline",
    "mixed": "Partly better and partly worse",
    "better": "Better than the baseline",
    "same": "No clear change",
    "too_few": "Too few calls to compare",
    "new": "Not in the baseline",
    "gone": "Only in the baseline",
}


class Baseline(msgspec.Struct):
    source: str
    options: Options
    groups: list[Group]
    warnings: list[str]


@contextmanager
def compared(
    source: Readable, options: Options, pattern: str | None, progress: Progress = unwatched
) -> Iterator[tuple[Analysis, Report, "Comparison | None"]]:
    """A report, and how it compares with the baseline that `pattern` names, if any."""
    baseline = _load_baseline(pattern, options, progress) if pattern else None
    with analysed(source, options, progress) as analysis:
        report = make_report(analysis)
        yield analysis, report, Comparison(baseline, report) if baseline else None


def _load_baseline(pattern: str, options: Options, progress: Progress) -> Baseline:
    """Trace files, or a report saved with `--json`."""
    if not _is_saved_report(pattern):
        # A baseline is from another time, so the window does not apply to it.
        with analysed(Files([pattern]), replace(options, since=None, until=None), progress) as analysis:
            warnings = analysis.warnings  # this also sorts the calls into groups
            _, groups = describe(analysis.store)
        return Baseline(analysis.source, options, groups, warnings)
    try:
        saved = json.loads(Path(pattern).read_bytes())
        for group in saved["groups"]:
            group["key"] = {dimension: group[dimension] for dimension in saved["options"]["by"]}
        baseline = msgspec.convert({**saved, "source": pattern}, Baseline, strict=False)
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise SourceError(
            f"{pattern} is not a whole report from `prefilltap report --json`: {error}"
        ) from error
    if baseline.options.by != options.by:
        raise SourceError(f"{pattern} is grouped by {listed(baseline.options.by)}. Give the same --by.")
    return baseline


class GroupComparison(NamedTuple):
    group: Group  # the later one, if there are two
    moves: list[Move]
    verdict: str
    # The figures that are known. A phase's is its mean time per call.
    before: dict[str, float]
    after: dict[str, float]
    change: dict[str, float]


class Comparison:
    def __init__(self, baseline: Baseline, report: Report) -> None:
        self.baseline = baseline
        old_slo, new_slo = ((it.slo_for(None), it.tenant_slos) for it in (baseline.options, report.options))
        before, after = ({tuple(it.key.values()): it for it in run.groups} for run in (baseline, report))
        pairs = {key: (before[key], after[key]) for key in after if key in before}
        moves = find_moves(pairs)
        self.changes = []
        for key, group in (before | after).items():
            if key in moves:
                first, *more = {move.verdict for move in moves[key]} - {"same"} or {"same"}
                verdict = "mixed" if more else first
            else:
                verdict = "too_few" if key in pairs else "new" if key in after else "gone"
            old, new = (
                _figures(run[key], old_slo == new_slo) if key in run else {} for run in (before, after)
            )
            change = {name: new[name] - old[name] for name in new if name in old}
            self.changes.append(GroupComparison(group, moves.get(key, []), verdict, old, new, change))
        self.changes.sort(key=lambda change: (list(_VERDICTS).index(change.verdict), -change.group.requests))

    @property
    def verdict(self) -> list[str]:
        lines = [f"In the baseline: {warning}" for warning in self.baseline.warnings]
        alike = defaultdict(list)
        for change in self.changes:
            # One's gain can be another's loss, which a line for both would hide.
            moves = {(move.subject, move.verdict) for move in change.moves if move.verdict != "same"}
            alike[change.verdict, frozenset(moves)].append(change)
        for first, *rest in alike.values():
            names = listed(change.group.name for change in (first, *rest))
            whose = f" (figures of {first.group.name})" if rest and first.moves else ""
            lines.append(f"{_VERDICTS[first.verdict]}: {names}{whose}.{_reasons(first)}")
        return lines

    def regression(self) -> str | None:
        """Which groups are worse by more than chance, or why that cannot be told. None if none is."""
        if not any(change.verdict in ("worse", "mixed", "better", "same") for change in self.changes):
            return "A regression cannot be ruled out, because no group has enough calls in both runs."
        worse = [
            f"{change.group.name} ({moves[0]})"
            for change in self.changes
            if (moves := [move for move in change.moves if move.is_worse and move.beyond_chance])
        ]
        return f"Worse than the baseline by more than chance: {listed(worse)}." if worse else None

    def to_dict(self) -> Json:
        groups = [
            it.group.key
            | {"verdict": it.verdict, "before": it.before, "after": it.after, "change": it.change}
            for it in self.changes
        ]
        return {"baseline": self.baseline.source, "diagnosis": "\n".join(self.verdict), "groups": groups}


def _figures(group: Group, has_same_slo: bool) -> dict[str, float]:
    # A report of an earlier release does not count the calls that have each phase.
    calls = group.calls_by_phase
    answered = group.requests - group.unanswered
    figures = {
        "requests": group.requests,
        "unanswered": group.unanswered / group.requests,
        "slo": group.slo["all"].share if has_same_slo and group.slo else None,
        "ttft_p50": group.ttft.p50,
        "ttft_p95": group.ttft.p95,
        "tpot_p50": group.tpot.p50,
        "tpot_p95": group.tpot.p95,
        "total_p95": group.total.p95,
        "cache_hit_rate": group.cache_hit_rate,
        **{phase: seconds / (calls.get(phase, answered) or 1) for phase, seconds in group.seconds.items()},
    }
    return known(figures)


def _reasons(it: GroupComparison) -> str:
    text = ""
    for verdict, label in (("better", "Better"), ("worse", "Worse"), ("same", "Could be chance")):
        if moves := listed(str(move) for move in it.moves if move.verdict == verdict):
            text += f" {label}: {moves}."
    if it.moves and it.verdict != "same":
        phase = max(SHARES, key=lambda phase: abs(it.change[phase]))
        text += f" Of the phases, {phase} changed most, by {signed(it.change[phase])} a call."
        if abs(it.change.get(_HITS, 0)) > _NOTABLE_HIT_RATE:
            text += (
                f" The cache hit rate went from {percent(it.before[_HITS])} to {percent(it.after[_HITS])}."
            )
    return text


def _is_saved_report(path: str) -> bool:
    """By its first key, whichever that is: a trace file may be too large to parse just to find out."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        first_key = re.search(rb'"(\w+)"', file.peek().replace(b"\0", b""))
    return first_key is not None and first_key[1].decode() in (*Report.__struct_fields__, "compare")
