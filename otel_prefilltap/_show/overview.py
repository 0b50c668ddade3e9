"""A report on one screen.

Everything that could be said is laid out as paragraphs, each with a rank. They are then taken in order of
rank for as long as they fit, so no input can make the screen longer, and a small one leaves nothing out.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import chain, repeat
from typing import Any, NamedTuple

from rich.text import Text

from .._analysis.compare.comparison import Comparison
from .._analysis.result import Finding, Report
from .._text import counted, escape_controls, listed
from .comparison import comparison_tables
from .ranking import worst_first
from .screen import Screen, shorten_apart
from .sentences import HARMLESS_KINDS, counting_notes, group_noun, slo_statement, summary
from .tables import Table, blame_table, overview_table

MAX_LINES = 40
_MAX_PARAGRAPH_LINES, _MAX_WORD_WIDTH = 5, 60  # names can make a sentence of any length
_MAX_ROWS = 24  # a day of hours
_FIRST_ROWS = 5  # these are kept in preference to a second finding
_IN_OWN_ORDER = {"hour", "day", "prompt_length"}


class _Rank(IntEnum):
    ESSENTIAL = 0
    IMPORTANT = 1
    USEFUL = 2
    LATER_ROW = 3  # each further row of the table is one more
    OPTIONAL = LATER_ROW + _MAX_ROWS


class _Paragraph(NamedTuple):
    rank: int
    lines: list[Text]
    kind: str = ""  # what to call it if it is left out


def overview(
    screen: Screen, report: Report, comparison: Comparison | None = None, max_lines: int = MAX_LINES
) -> list[Text]:
    paragraphs = [
        *_verdict(screen, report, comparison),
        *_figures(screen, report, comparison),
        *_notes(screen, report),
    ]
    counts = Counter(paragraph.kind for paragraph in paragraphs)
    counts[group_noun(report)] = len(comparison.changes if comparison else report.groups)

    # The footer is at its longest before anything is shown.
    free = max_lines - len(_footer(screen, report, counts))
    shown = {}
    for position, paragraph in sorted(enumerate(paragraphs), key=lambda item: item[1].rank):
        if len(paragraph.lines) <= free:
            free -= len(paragraph.lines)
            shown[position] = paragraph.lines
            counts[paragraph.kind] -= 1
    lines = [line for position in sorted(shown) for line in shown[position]]
    return lines + _footer(screen, report, counts)


def headline_style(finding: Finding) -> str:
    if finding.kind in HARMLESS_KINDS:
        return "bold"
    return "bold red" if finding.kind == "noisy_tenant" else "bold yellow"


def _clipped(screen: Screen, text: str, style: str = "", label: str = "") -> list[Text]:
    """Shorten long names, then cut out the middle lines, since a headline ends with its cause."""
    lines = screen.wrap(
        " ".join(shorten_apart(escape_controls(text).split(" "), _MAX_WORD_WIDTH)), style, label
    )
    if len(lines) > _MAX_PARAGRAPH_LINES:
        kept = _MAX_PARAGRAPH_LINES // 2
        lines[kept:-kept] = [Text(" " * len(label) + "…", "dim")]
    return lines


def _verdict(screen: Screen, report: Report, comparison: Comparison | None) -> Iterator[_Paragraph]:
    for rank, warning in _ranked(report.warnings, _Rank.IMPORTANT, _Rank.USEFUL):
        yield _Paragraph(rank, _clipped(screen, warning, "yellow", "! "), "warning")
    for rank, line in _ranked(comparison.verdict if comparison else (), _Rank.USEFUL, _Rank.OPTIONAL):
        yield _Paragraph(rank, _clipped(screen, line, "bold"), "comparison")
    for rank, finding in _ranked(report.findings, _Rank.USEFUL, _Rank.OPTIONAL):
        lines = _clipped(screen, finding.headline, headline_style(finding))
        lines += _clipped(screen, finding.evidence, label="  ") if finding.evidence else []
        yield _Paragraph(rank, lines, "finding")
    for change in [change for finding in report.findings for change in finding.changes][:1]:
        yield _Paragraph(_Rank.ESSENTIAL, [Text(), *_clipped(screen, change, "cyan", "Best change: ")])


def _ranked(items: Iterable[Any], next_two: int, rest: int) -> Iterator[tuple[int, Any]]:
    """The first of each kind is essential."""
    return zip(chain([_Rank.ESSENTIAL, next_two, next_two], repeat(rest)), items, strict=False)


def _figures(screen: Screen, report: Report, comparison: Comparison | None) -> Iterator[_Paragraph]:
    slo_style = "" if report.options.slo_targets else "dim"
    yield _Paragraph(_Rank.IMPORTANT, [Text(), *_clipped(screen, summary(report), "dim")])
    yield _Paragraph(_Rank.ESSENTIAL, _clipped(screen, slo_statement(report), slo_style))

    worst = worst_first(report)[:_MAX_ROWS]
    if comparison:
        table = comparison_tables(comparison, report, _MAX_ROWS)[0]
    else:
        table = overview_table(report, [report.groups[position] for position in worst])
    lines = screen.lay_out(_narrowed(screen, table))
    header = lines[: -len(table.rows)]
    rows = list(enumerate(lines[-len(table.rows) :]))
    yield _Paragraph(_Rank.ESSENTIAL, [Text(), *(screen.wrap(table.title) if table.title else ()), *header])
    if not comparison and set(report.options.by) <= _IN_OWN_ORDER:
        rows.sort(key=lambda row: worst[row[0]])  # The worst are still the ones that are kept.
    for number, row in rows:
        rank = _Rank.IMPORTANT if number < _FIRST_ROWS else _Rank.LATER_ROW + number
        yield _Paragraph(rank, [row], group_noun(report))


def _notes(screen: Screen, report: Report) -> Iterator[_Paragraph]:
    yield _Paragraph(_Rank.ESSENTIAL, [Text()])
    if report.options.tenant and (rows := blame_table(report, 1).rows):
        causes = ", ".join(f"{cause} {time} ({share})" for _, cause, time, share, *_ in rows)
        yield _Paragraph(_Rank.IMPORTANT, _clipped(screen, f"Queued or stalled behind: {causes}."))
    for note in counting_notes(report):
        yield _Paragraph(_Rank.IMPORTANT, _clipped(screen, note), "note")
    for note in report.notes:
        yield _Paragraph(_Rank.USEFUL, _clipped(screen, note, "dim"), "note")


def _footer(screen: Screen, report: Report, left_out: Counter[str]) -> list[Text]:
    missing = [counted(count, f"more {kind}") for kind, count in left_out.items() if kind and count]
    more = f"Not shown: {listed(missing)}. " if missing else ""
    lines = screen.wrap(f"{more}For more, add --details or --html report.html.", "dim")
    worst = report.groups[worst_first(report)[0]]
    for trace_id in (worst.trace_ids["wait"] or worst.trace_ids["total"])[:1]:
        lines += screen.wrap(f"One slow call: prefilltap explain ... --trace {trace_id}", "dim")
    return lines


def _narrowed(screen: Screen, table: Table) -> Table:
    """Drop columns from the right until the table fits the terminal."""
    while len(table.header) > 2 and max(line.cell_len for line in screen.lay_out(table)) > screen.width:
        table = table._replace(header=table.header[:-1], rows=[row[:-1] for row in table.rows])
    return table
