"""A comparison with a baseline as tables, made from the same figures that `--json` prints."""

from collections.abc import Callable, Mapping

from .._analysis.compare.comparison import Comparison, GroupComparison
from .._analysis.groups import SHARES
from .._analysis.result import Report
from .._text import MISSING, duration, percent, shorten, signed
from .tables import Table, name_heading, slo_share

_MAIN = {"slo": "SLO met", "unanswered": "failed", "ttft_p95": "TTFT p95", "total_p95": "total p95"}
_OTHER = {"ttft_p50": "TTFT p50", "tpot_p50": "token p50", "tpot_p95": "token p95"}
_SPELLINGS = {"slo": slo_share, "unanswered": percent}
# In capitals, so that a regression stands out where there is no colour.
_VERDICTS = {"worse": "WORSE", "mixed": "MIXED", "same": "no change", "too_few": "too few"}


def comparison_tables(comparison: Comparison, report: Report, max_groups: int) -> list[Table]:
    """The first has the main figures. Regressions are the first rows of each."""
    changes = comparison.changes[:max_groups]

    def table(title: str, headings: Mapping[str, str], cell: Callable[[GroupComparison, str], str]) -> Table:
        keys = [key for key in headings if any(_is_of_interest(change, key) for change in changes)]
        rows = [
            [it.group.name, _VERDICTS.get(it.verdict, it.verdict), *(cell(it, key) for key in keys)]
            for it in changes
        ]
        return Table(title, [name_heading(report), "verdict", *(headings[key] for key in keys)], rows)

    return [
        table(f"Baseline ({shorten(comparison.baseline.source, 60)}) → now", _MAIN, _before_and_after),
        table("Baseline → now: median TTFT, and time per token", _OTHER, _before_and_after),
        table("Change in the mean time of each phase, per call", {key: key for key in SHARES}, _difference),
    ]


def _is_of_interest(change: GroupComparison, key: str) -> bool:
    values = change.before.get(key), change.after.get(key)
    return any(values) or (key == "slo" and 0 in values)


def _before_and_after(change: GroupComparison, key: str) -> str:
    spell = _SPELLINGS.get(key, duration)
    text = "→".join(spell(side.get(key)) for side in (change.before, change.after) if side)
    return f"{text} ({_difference(change, key)})" if spell is duration and key in change.change else text


def _difference(change: GroupComparison, key: str) -> str:
    return signed(round(change.change[key], 4) or 0) if key in change.change else MISSING  # and so never -0
