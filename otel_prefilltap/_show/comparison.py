"""A comparison with a baseline as tables, made from the same figures that `--json` prints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._analysis.result import SHARES, name_of
from .._text import MISSING, duration, percent
from .tables import Table

_Change = Mapping[str, Any]  # one of the `groups` of `Comparison.to_dict()`

_FIRST_TOKEN = {"ttft_p50": "TTFT p50", "ttft_p95": "TTFT p95", "unanswered": "failed", "slo": "SLO met"}
_LATER = {"tpot_p50": "token p50", "tpot_p95": "token p95", "total_p95": "total p95"}


def comparison_tables(changes: Sequence[_Change], by: Sequence[str]) -> list[Table]:
    def table(title: str, headings: Mapping[str, str], cell: Callable[[_Change, str], str]) -> Table:
        known = [key for key in headings if any(_has(change, key) for change in changes)]
        rows = [
            [" / ".join(name_of(change[key], key) for key in by), *(cell(change, key) for key in known)]
            for change in changes
        ]
        return Table(title, [" / ".join(by).replace("_", " "), *map(headings.__getitem__, known)], rows)

    return [
        table("Baseline → now", _FIRST_TOKEN, _before_and_after),
        table("Baseline → now: time per token, and total time", _LATER, _before_and_after),
        table("Change in the mean time of each phase, per call", {key: key for key in SHARES}, _difference),
    ]


def _has(change: _Change, key: str) -> bool:
    return key in change["before"] or key in change["after"]


def _before_and_after(change: _Change, key: str) -> str:
    spell = percent if key in ("unanswered", "slo") else duration
    return f"{spell(change['before'].get(key))}→{spell(change['after'].get(key))}"


def _difference(change: _Change, key: str) -> str:
    seconds = change["change"].get(key)
    return MISSING if seconds is None else "+" * (seconds > 0) + duration(round(seconds, 4) or 0)
