"""What changed since a baseline, for each group and phase."""

import json
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..._text import listed, percent, signed
from ..._traces.calls import SourceError
from ..._traces.files import Files
from ..._traces.source import Progress
from ..groups import SHARES, Group
from ..options import Options
from ..report import analyse
from ..result import Report
from .moves import Move, find_moves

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


def load_baseline(pattern: str, options: Options, progress: Progress) -> Baseline:
    """Trace files, or a report saved with `--json`."""
    if not _is_saved_report(pattern):
        # A baseline is from another time, so the window does not apply to it.
        report = analyse(Files([pattern]), replace(options, since=None, until=None), progress)
        return Baseline(report.source, report.options, report.groups, report.warnings)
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
    before: Group | None
    after: Group | None
    verdict: str
    moves: list[Move]


class Comparison:
    def __init__(self, baseline: Baseline, report: Report) -> None:
        self._baseline, self._is_complete = baseline, report.complete
        old, new = ((it.slo_for(None), it.tenant_slos) for it in (baseline.options, report.options))
        self._has_slo = old == new and bool(report.options.slo_targets)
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
            self.changes.append(
                GroupComparison(group, before.get(key), after.get(key), verdict, moves.get(key, []))
            )
        self.changes.sort(key=lambda change: (list(_VERDICTS).index(change.verdict), -change.group.requests))

    @property
    def verdict(self) -> list[str]:
        lines = [f"In the baseline: {warning}" for warning in self._baseline.warnings]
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
        if not self._is_complete:
            return "A regression cannot be ruled out, because the traces are cut off."
        if not any(change.verdict in ("worse", "mixed", "better", "same") for change in self.changes):
            return "A regression cannot be ruled out, because no group has enough calls in both runs."
        worse = [
            f"{change.group.name} ({moves[0]})"
            for change in self.changes
            if (moves := [move for move in change.moves if move.is_worse and move.beyond_chance])
        ]
        return f"Worse than the baseline by more than chance: {listed(worse)}." if worse else None

    def to_dict(self) -> dict[str, Any]:
        groups = []
        for change in self.changes:
            before, after = self._figures(change.before), self._figures(change.after)
            difference = {key: after[key] - before[key] for key in after if key in before}
            groups.append(
                {
                    **change.group.key,
                    "verdict": change.verdict,
                    "before": before,
                    "after": after,
                    "change": difference,
                }
            )
        return {"baseline": self._baseline.source, "diagnosis": "\n".join(self.verdict), "groups": groups}

    def _figures(self, group: Group | None) -> dict[str, float]:
        """Those that are known. A phase's is its mean time per call."""
        if group is None:
            return {}
        figures = {
            "requests": group.requests,
            "unanswered": group.unanswered / group.requests,
            "slo": group.slo["all"].share if self._has_slo else None,
            "ttft_p50": group.ttft.p50,
            "ttft_p95": group.ttft.p95,
            "tpot_p50": group.tpot.p50,
            "tpot_p95": group.tpot.p95,
            "total_p95": group.total.p95,
            "cache_hit_rate": group.cache_hit_rate,
            **_phase_means(group),
        }
        return {name: value for name, value in figures.items() if value is not None}


def _phase_means(group: Group) -> dict[str, float]:
    """Of the calls that have each phase. A report of an earlier release does not count those."""
    calls, answered = group.calls_by_phase, group.requests - group.unanswered
    return {phase: seconds / (calls.get(phase, answered) or 1) for phase, seconds in group.seconds.items()}


def _reasons(change: GroupComparison) -> str:
    text = ""
    for verdict, label in (("better", "Better"), ("worse", "Worse"), ("same", "Could be chance")):
        if moves := [move for move in change.moves if move.verdict == verdict]:
            text += f" {label}: {listed(map(str, moves))}."
    if change.before and change.after and change.moves and change.verdict != "same":
        old, new = _phase_means(change.before), _phase_means(change.after)
        phase = max(SHARES, key=lambda phase: abs(new[phase] - old[phase]))
        text += f" Of the phases, {phase} changed most, by {signed(new[phase] - old[phase])} a call."
        rates = np.array([change.before.cache_hit_rate, change.after.cache_hit_rate], float)
        if np.ptp(rates) > _NOTABLE_HIT_RATE:
            text += " The cache hit rate went from {} to {}.".format(*map(percent, rates))
    return text


def _is_saved_report(path: str) -> bool:
    """By its first key, whichever that is: a trace file may be too large to parse just to find out."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        first_key = re.search(rb'"(\w+)"', file.peek().replace(b"\0", b""))
    return first_key is not None and first_key[1].decode() in (*Report.__struct_fields__, "compare")
