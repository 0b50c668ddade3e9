"""The report in a terminal: on one screen, in full, or kept up to date."""

from collections.abc import Iterable
from datetime import datetime, timezone

from rich.console import Group
from rich.live import Live
from rich.text import Text

from .._analysis.compare.comparison import Comparison
from .._analysis.result import Report
from .comparison import comparison_tables
from .overview import MAX_LINES, headline_style, overview
from .ranking import worst_first
from .screen import Screen
from .sentences import counting_notes, groups_left_out, slo_statement, summary
from .tables import blame_table, detail_tables, legend, overview_table

_MAX_GROUPS, _MAX_VICTIMS = 50, 15  # past these, a terminal is the wrong place to look


def print_report(report: Report, comparison: Comparison | None = None) -> None:
    screen = Screen()
    screen.write(overview(screen, report, comparison))


def print_details(report: Report, comparison: Comparison | None = None) -> None:
    screen = Screen()
    screen.say_each(report.warnings, "yellow", "! ")
    screen.say_each(comparison.verdict if comparison else (), "bold")
    if report.warnings or comparison:
        screen.say()
    for finding in report.findings:
        screen.say(finding.headline, headline_style(finding))
        screen.say(finding.evidence, label="  ")
        screen.say_each(finding.changes, "cyan", "  Change: ")
        if finding.trace_ids:
            screen.say(" ".join(finding.trace_ids), "dim", "  Traces: ")
        screen.say()

    screen.say(summary(report), "dim")
    screen.say(slo_statement(report))
    groups = [report.groups[position] for position in worst_first(report)[:_MAX_GROUPS]]
    screen.say_each(groups_left_out(report, _MAX_GROUPS), "dim")
    for table in (
        *(comparison_tables(comparison, report, _MAX_GROUPS) if comparison else ()),
        overview_table(report, groups)._replace(title="Worst first"),
        *detail_tables(report, groups),
        blame_table(report, _MAX_VICTIMS),
    ):
        screen.show(table)
    screen.say()
    screen.say_each(counting_notes(report) + legend(report) + report.notes, "dim")


def print_updates(updates: Iterable[Report | Exception]) -> None:
    """Each replaces the last in a terminal. In a log, each follows the last, unless it says the same."""
    screen = Screen()

    def body(update: Report | Exception) -> list[Text]:
        if isinstance(update, Exception):
            return screen.wrap(f"{update} Trying again.", "yellow", "! ")
        height = screen.console.height - 1 if screen.console.is_terminal else MAX_LINES
        return overview(screen, update, max_lines=min(height, MAX_LINES) - 1)

    def heading() -> Text:
        return Text(f"As of {datetime.now(timezone.utc):%H:%M:%S} UTC. Ctrl-C stops.", "reverse")

    if screen.console.is_terminal:
        with Live(console=screen.console, auto_refresh=False) as live:
            for update in updates:
                live.update(Group(heading(), *body(update)), refresh=True)
        return
    printed = None
    for lines in map(body, updates):
        if lines != printed:
            screen.write([heading(), *(printed := lines), Text()])
