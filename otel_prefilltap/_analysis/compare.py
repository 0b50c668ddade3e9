"""What changed since a baseline, for each group and phase."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .._show.tables import Table
from .._text import MISSING, duration, listed, percent
from .._traces.calls import SourceError
from .._traces.files import Files, Progress
from .analysis import analyse
from .diagnosis.bounds import MIN_CALLS
from .result import SHARES, Group, Options, Report

_NOTABLE_RATIO, _NOTABLE_SECONDS = 1.2, 0.001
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
        report = analyse(Files([pattern]), replace(options, since=None, until=None, charts=False), progress)
        return Baseline(report.source, report.options, report.groups, report.warnings)
    try:
        saved = json.loads(Path(pattern).read_bytes())
        for group in saved["groups"]:
            group["key"] = {dimension: group[dimension] for dimension in saved["options"]["by"]}
        baseline = msgspec.convert({**saved, "source": pattern}, Baseline)
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise SourceError(
            f"{pattern} is not a whole report from `prefilltap report --json`: {error}"
        ) from error
    if baseline.options.by != options.by:
        raise SourceError(f"{pattern} is grouped by {listed(baseline.options.by)}. Give the same --by.")
    return baseline


class Move(NamedTuple):
    subject: str
    statistic: str
    verdict: str  # that this move alone would give
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.subject} {self.statistic} from {self.before} to {self.after}"


@dataclass
class Change:
    before: Group | None
    after: Group | None
    verdict: str
    moves: list[Move] = field(default_factory=list)

    @property
    def group(self) -> Group:
        group = self.after or self.before
        assert group
        return group


class Comparison:
    def __init__(self, baseline: Baseline, report: Report) -> None:
        self._baseline = baseline
        self._heading = " / ".join(report.options.by).replace("_", " ")
        targets = [(options.ttft_slo, options.tpot_slo) for options in (baseline.options, report.options)]
        self._has_slo = targets[0] == targets[1] and any(targets[0])
        before, after = (
            {tuple(group.key.values()): group for group in groups}
            for groups in (baseline.groups, report.groups)
        )
        changes = [_change(before.get(key), after.get(key)) for key in after | before]
        order = list(_VERDICTS)
        self.changes = sorted(
            changes, key=lambda change: (order.index(change.verdict), -change.group.requests)
        )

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

    def tables(self, most_groups: int) -> list[Table]:
        shown = self.changes[:most_groups]
        pairs = [(self._figures(change.before), self._figures(change.after)) for change in shown]

        def table(title: str, headings: dict[str, str], cell: Callable[[str, Any, Any], str]) -> Table:
            rows = [
                [change.group.name, *(cell(key, before.get(key), after.get(key)) for key in headings)]
                for change, (before, after) in zip(shown, pairs, strict=True)
            ]
            return Table(title, [self._heading, *headings.values()], rows)

        def arrow(key: str, before: float | None, after: float | None) -> str:
            spell = percent if key in ("unanswered", "slo") else duration
            return f"{spell(before)}→{spell(after)}"

        first = {"ttft_p50": "TTFT p50", "ttft_p95": "TTFT p95", "unanswered": "failed or\ngave up"}
        later = {"tpot_p50": "token p50", "tpot_p95": "token p95", "total_p95": "total p95"}
        phases = {phase: phase for phase in SHARES if any(side.get(phase) for pair in pairs for side in pair)}
        return [
            table("Baseline → now", first | ({"slo": "SLO met"} if self._has_slo else {}), arrow),
            table("Baseline → now: time per token, and total time", later, arrow),
            table("Change in the mean time of each phase, per call", phases, lambda _, *pair: _signed(*pair)),
        ]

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
            **_phase_means(group),
        }
        return {name: value for name, value in figures.items() if value is not None}


def _phase_means(group: Group) -> dict[str, float]:
    return {phase: seconds / group.requests for phase, seconds in group.seconds.items()}


def _signed(before: float | None, after: float | None) -> str:
    if before is None or after is None:
        return MISSING
    return (
        "0ms" if abs(after - before) < 5e-5 else f"{'+' if after > before else ''}{duration(after - before)}"
    )


def _change(before: Group | None, after: Group | None) -> Change:
    if before is None or after is None:
        return Change(before, after, "new" if after else "gone")
    if min(before.requests, after.requests) < MIN_CALLS:
        return Change(before, after, "too_few")
    moves = list(_failure_moves(before, after))
    # Percentiles improve when the slowest calls drop out of them, so more failures settle the matter.
    if not moves or moves[0].verdict == "better":
        moves += _percentile_moves(before, after)
    verdicts = {move.verdict for move in moves} - {"same"} or {"same"}
    return Change(before, after, verdicts.pop() if len(verdicts) == 1 else "mixed", moves)


def _failure_moves(before: Group, after: Group) -> Iterator[Move]:
    old, new = (group.unanswered / group.requests for group in (before, after))
    pooled = (before.unanswered + after.unanswered) / (before.requests + after.requests)
    error = math.sqrt(pooled * (1 - pooled) * (1 / before.requests + 1 / after.requests))
    if new - old >= max(0.005, min(2 * error, 0.04)) or old - new > max(0.005, 2 * error):
        verdict = "worse" if new > old else "better"
        yield Move("unanswered", "calls", verdict, percent(old), percent(new))


def _percentile_moves(before: Group, after: Group) -> Iterator[Move]:
    subjects = {"wait": "TTFT", "tpot": "time per token", "total": "total time"}
    for key in ["wait_p95", "wait_p50", "tpot_p95", "tpot_p50"] if after.wait.n else ["total_p95"]:
        spread, statistic = key.split("_")
        old, new = (getattr(getattr(group, spread), statistic) for group in (before, after))
        if old and new and abs(new - old) >= _NOTABLE_SECONDS and max(old / new, new / old) >= _NOTABLE_RATIO:
            lower, higher = sorted(filter(None, (before.likely[key], after.likely[key])))
            verdict = "same" if lower[1] >= higher[0] else "worse" if new > old else "better"
            yield Move(subjects[spread], statistic, verdict, duration(old), duration(new))


def _reasons(change: Change) -> str:
    text = ""
    for verdict, label in (("better", "Better"), ("worse", "Worse"), ("same", "Could be chance")):
        if moves := [move for move in change.moves if move.verdict == verdict]:
            said = listed(map(str, moves))
            text += f" {label}: {said}."
    if change.before and change.after and change.moves and change.verdict != "same":
        old, new = _phase_means(change.before), _phase_means(change.after)
        phase = max(SHARES, key=lambda phase: abs(new[phase] - old[phase]))
        text += f" Of the phases, {phase} changed most, by {_signed(old[phase], new[phase])} a call."
    return text


def _is_saved_report(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return b'"requests"' in file.read(64).replace(b"\0", b"")
