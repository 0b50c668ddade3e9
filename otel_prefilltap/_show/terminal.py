"""The report in a terminal: the verdict, then the tables."""

import io
import sys

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from .._analysis.compare import Comparison
from .._analysis.result import Report
from .._text import inert, shorten
from .comparison import comparison_tables
from .tables import Table, advised_once, blame_table, group_tables, legend, summary

WIDTH = 100
_MAX_GROUPS, _MAX_VICTIMS, _MAX_FINDINGS = 15, 5, 8
_MIN_NAME_WIDTH = 10
_HARMLESS_KINDS = ("within_slo", "too_few", "no_cause")


class Screen:
    """Text and tables in at most WIDTH columns. Nothing in them is read as markup or as a control code."""

    def __init__(self, console: Console | None = None) -> None:
        if console is None and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # A pipe on Windows cannot take every name.
        self.console = console or Console(width=None if sys.stdout.isatty() else WIDTH)
        self._width = min(self.console.width, WIDTH)

    def say(self, text: str = "", style: str = "", label: str = "") -> None:
        """Wrapped lines hang under the first."""
        lines = Text(inert(text)).wrap(self.console, self._width - len(label))
        for number, line in enumerate(lines):
            margin = label if number == 0 else " " * len(label)
            self.console.print(Text.assemble((margin, "dim"), (line.plain.rstrip(), style)))

    def show(self, table: Table) -> None:
        if table.rows:
            self.say()
            self.say(table.title, "bold")
            self.console.print(_fitted(table, self._width), crop=False, width=WIDTH)


def print_report(
    report: Report, console: Console | None = None, comparison: Comparison | None = None
) -> None:
    screen = Screen(console)
    for warning in report.warnings:
        screen.say(warning, "yellow", "! ")
    for line in comparison.verdict if comparison else ():
        screen.say(line, "bold")
    if report.warnings or comparison:
        screen.say()
    _print_findings(report, screen)

    screen.say(summary(report), "dim")
    if len(report.groups) > _MAX_GROUPS:
        shown = f"the {_MAX_GROUPS} of {len(report.groups):,} groups that waited longest"
        screen.say(f"Shown: {shown}; --csv has all.", "dim")
    changes = comparison.to_dict()["groups"] if comparison else []
    for table in (
        *comparison_tables(changes[:_MAX_GROUPS], report.options.by),
        *group_tables(report, report.worst_groups(_MAX_GROUPS)),
        blame_table(report, _MAX_VICTIMS),
    ):
        screen.show(table)
    if notes := legend(report) + report.notes:
        screen.say()
        for note in notes:
            screen.say(note, "dim")


def _print_findings(report: Report, screen: Screen) -> None:
    for finding in advised_once(report.findings[:_MAX_FINDINGS]):
        is_harmless = finding.kind in _HARMLESS_KINDS
        colour = "red" if finding.kind == "noisy_tenant" else "yellow"
        screen.say(finding.headline, "bold" if is_harmless else f"bold {colour}")
        screen.say(finding.evidence, label="  ")
        for change in finding.changes:
            screen.say(change, "cyan", "  Change: ")
        if finding.trace_ids and not is_harmless:
            screen.say(" ".join(finding.trace_ids), "dim", "  Traces: ")
        screen.say()
    if len(report.findings) > _MAX_FINDINGS:
        screen.say(f"{len(report.findings) - _MAX_FINDINGS} more findings are in --json and --html.", "dim")


def _fitted(table: Table, width: int) -> RichTable:
    """Names give way, so that no figure is ever cut."""
    columns = list(zip(table.header, *table.rows, strict=True))
    widths = [max(cell_len(line) for cell in column for line in cell.split("\n")) for column in columns]
    figures_width = sum(widths[table.name_columns :])
    gap = 2 if figures_width + 2 * len(columns) + 2 * _MIN_NAME_WIDTH <= width else 1
    room = max((width - figures_width - gap * (len(columns) - 1)) // table.name_columns, _MIN_NAME_WIDTH)
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    for position, heading in enumerate(table.header):
        if position < table.name_columns:
            drawn.add_column(Text(heading), no_wrap=True, max_width=room)
        else:
            drawn.add_column(Text(heading), no_wrap=True, justify="right")
    for row in table.rows:
        names = [shorten(name, room) for name in row[: table.name_columns]]
        drawn.add_row(*map(Text, (*names, *row[table.name_columns :])))
    return drawn
