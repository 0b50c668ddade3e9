"""The report's tables as rows of text, for the terminal and the page."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from .. import _names as names
from .._analysis.groups import SHARES, UNREAD, WAIT_PHASES, Group, Spread
from .._analysis.result import Report
from .._text import MISSING, duration, name_of, number, percent

_Cell = Callable[[Group], str]
_Columns = Mapping[str, _Cell]  # by heading

_PHASE_HEADINGS = {names.POOL_WAIT: "pool", names.NETWORK: "net"}
SOURCE_NAMES = {
    names.FROM_SERVER: "reported",
    names.FROM_FIRST_BYTE: "first\nbyte",
    names.ESTIMATED: "estimated",
    names.UNKNOWN: "unknown",
}
_BOUND_WORDS = {"within_slo": MISSING, "too_few": MISSING, "scheduling": "queue at p95", "reader": "slow app"}
_BLAME_ROWS_PER_VICTIM = 3
MIN_SHOWN_SECONDS = 0.001  # less would be shown as 0ms


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    name_columns: int = 1  # the first columns hold names, the rest figures


def name_heading(report: Report) -> str:
    return " / ".join(report.options.by).replace("_", " ")


def slo_share(share: float | None) -> str:
    """Rounded down, so that a share under its target never reads as the target."""
    if share is None:
        return MISSING
    return "100%" if share == 1 else f"{math.floor(round(share * 1000, 6)) / 10:.1f}%"


def overview_table(report: Report, groups: Sequence[Group]) -> Table:
    """The few figures that matter most, as the app saw them. Columns that would be empty are left out."""
    overall = report.overall
    columns = {
        "calls": count_of("app.calls"),
        "failed": count_of("app.errors"),
        "gave up": overall.gave_up and count_of("gave_up"),
        "running": overall.running and count_of("running"),
        "met\nSLO": overall.slo and _slo(report, "all"),
        "TTFT\np50": overall.ttft.n and _time("app.ttft.p50"),
        "TTFT\np95": overall.ttft.n and _time("app.ttft.p95"),
        "per token\np95": overall.tpot.n and _time("tpot.p95"),
        "total\np95": _time("app.total.p95"),
        "per trace\np95": overall.per_trace and _per_trace("p95"),
        "bound by": _bound_by,
    }
    return _table(report, groups, "", {heading: cell for heading, cell in columns.items() if callable(cell)})


def detail_tables(report: Report, groups: Sequence[Group]) -> list[Table]:
    overall = report.overall
    counts = {
        "calls": count_of("requests"),
        "errors": count_of("errors"),
        "cancelled": count_of("cancelled"),
        "gave up": count_of("gave_up"),
    }
    phases = {
        phase: _PHASE_HEADINGS.get(phase, phase)
        for phase in SHARES
        if phase in names.MAIN_PHASES or overall.seconds[phase]
    }
    shares = {heading: _share("share", phase) for phase, heading in phases.items()}
    tails = {
        f"tail\n{phases[phase]}": _share("tail_share", phase) for phase in WAIT_PHASES if phase in phases
    }
    others = {
        "output\ntokens/s": lambda group: number(group.output_tokens_per_second),
        "cache\nhits": lambda group: percent(group.cache_hit_rate),
        "stalls": count_of("stalls"),
        "stalled": _time("stall_seconds"),
        **{heading: _share("split", source) for source, heading in SOURCE_NAMES.items()},
    }
    in_app = {"retried": count_of("retried"), "client\nlag": _time("client_lag_seconds")}
    slos = {f"met\n{target}": _slo(report, target) for target in overall.slo if target != "all"}
    tables = {
        "Each attempt, and its time to first token": counts | _spread("ttft", "TTFT"),
        "Time per token, and total time of completed calls": _spread("tpot", "token")
        | _spread("total", "total"),
        "Share of all time, and of the TTFT of the slowest 5% (tail)": shares | tails,
        "Throughput, stalls, and how the line between queue and prefill was found": others,
    }
    if overall.retried or overall.client_lag_seconds:
        tables["As the app saw it, with retries and its own lag"] = in_app | _spread("app.ttft", "TTFT")
    if overall.per_trace:
        tables["Time for which a trace had any LLM call under way"] = {
            f"per trace\n{statistic}": _per_trace(statistic) for statistic in ("p50", "p95", "p99")
        }
    if len(slos) > 1:
        tables["Each target of the SLO"] = slos
    return [_table(report, groups, title, columns) for title, columns in tables.items()]


def legend(report: Report) -> list[str]:
    """What the less obvious columns mean, for those that hold anything."""
    overall = report.overall
    meanings = {
        "gave up: timed out or cancelled before the first token, so in no TTFT percentile but an SLO miss.": (
            overall.gave_up
        ),
        "unsplit: time at the server that could not be divided into queue, prefill and decode.": (
            overall.seconds[names.UNSPLIT]
        ),
        "unread: time that the app spent not reading its streams.": overall.seconds[UNREAD],
        "per trace: for how long a trace, such as an agent's, had any LLM call under way.": overall.per_trace,
    }
    return [meaning for meaning, amount in meanings.items() if amount]


def _table(report: Report, groups: Sequence[Group], title: str, columns: _Columns) -> Table:
    rows = [[group.name, *(cell(group) for cell in columns.values())] for group in groups]
    return Table(title, [name_heading(report), *columns], rows)


def _bound_by(group: Group) -> str:
    return _BOUND_WORDS.get(group.bound_by, group.bound_by.replace("_", " "))


def count_of(field: str) -> Callable[[object], str]:
    """The cell for a count that each row has."""
    value = attrgetter(field)
    return lambda row: f"{value(row):,}"


def _time(field: str) -> _Cell:
    value = attrgetter(field)
    is_per_token = field.startswith("tpot")
    return lambda group: "~" * bool(is_per_token and group.tpot_from_chunks) + duration(value(group))


def _per_trace(statistic: str) -> _Cell:
    return lambda group: duration(getattr(group.per_trace, statistic, None))


def _share(field: str, key: str) -> _Cell:
    return lambda group: percent((getattr(group, field) or {}).get(key))


def _slo(report: Report, target: str) -> _Cell:
    marks = {True: " ✗", False: " ✓", None: ""}
    wanted = report.options.slo_share
    return lambda group: slo_share(group.slo[target].share) + marks[group.misses(target, wanted)]


def _spread(field: str, heading: str) -> dict[str, _Cell]:
    return {
        f"{heading}\n{statistic}": (count_of if statistic == "n" else _time)(f"{field}.{statistic}")
        for statistic in Spread.__struct_fields__
    }


def blame_table(report: Report, max_victims: int) -> Table:
    totals = defaultdict[str | None, float](float)
    pairs = defaultdict(list)
    for entry in chain(report.blame, report.blame_other_causes, report.unexplained):
        totals[entry.victim] += entry.seconds
    for pair in report.blame:
        pairs[pair.victim].append(pair)
    unexplained = {entry.victim: entry.seconds for entry in report.unexplained}
    rows = []
    for victim in sorted(totals, key=totals.__getitem__, reverse=True)[:max_victims]:
        causes = [
            (
                "(its own calls)" if it.cause == victim else name_of(it.cause),
                it.seconds,
                duration(it.queued),
                duration(it.stalled),
            )
            for it in pairs[victim][:_BLAME_ROWS_PER_VICTIM]
        ]
        behind_nobody = unexplained.get(victim, 0)
        behind_others = totals[victim] - behind_nobody - sum(cause[1] for cause in causes)
        causes += [("(other tenants)", behind_others, "", ""), ("(unexplained)", behind_nobody, "", "")]
        rows += [
            [name_of(victim), cause, duration(seconds), percent(seconds / totals[victim]), *parts]
            for cause, seconds, *parts in causes
            if seconds >= MIN_SHOWN_SECONDS
        ]
    title = "Whose calls were in the way (of the slow part of slow calls, if there are any)"
    if len(totals) > max_victims:
        title += f" (top {max_victims} of {len(totals):,})"
    return Table(title, ["tenant", "behind", "time", "share", "queued", "stalled"], rows, name_columns=2)
