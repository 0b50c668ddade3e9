"""The report's tables as rows of text, for the terminal and the HTML page, and as numbers for CSV."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from .. import _names as names
from .._analysis.result import SHARES, UNREAD, WAIT_PHASES, Finding, Group, Report, Spread, name_of
from .._text import MISSING, counted, duration, percent, shorten

_PHASE_HEADINGS = {names.POOL_WAIT: "pool", names.NETWORK: "net"}
_ALWAYS_SHOWN = (names.NETWORK, names.QUEUE, names.PREFILL, names.DECODE)
_BLAME_ROWS_PER_VICTIM = 3
_MEANINGS = {
    "gave up": "timed out or cancelled before the first token, so in no TTFT percentile but an SLO miss",
    names.UNSPLIT: "time at the server that nothing divides into queue, prefill and decode",
    UNREAD: "time that the app spent not reading its streams",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    name_columns: int = 1  # the first columns hold names, the rest figures


def summary(report: Report) -> str:
    seconds = (report.end - report.start).total_seconds()
    long = f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
    return (
        f"{counted(report.requests, 'call')} over {duration(seconds) if seconds < 600 else long} "
        f"from {report.start:%Y-%m-%d %H:%M:%S} UTC, in {shorten(report.source, 200)}"
    )


def advised_once(findings: Iterable[Finding]) -> Iterator[Finding]:
    """The findings, less the changes that an earlier one has spelled out."""
    advised: set[str] = set()
    for finding in findings:
        fresh = [change for change in finding.changes if change not in advised]
        advised.update(fresh)
        if len(fresh) < len(finding.changes):
            fresh.append("Also as above." if fresh else "As above.")
        yield msgspec.structs.replace(finding, changes=fresh)


def group_tables(report: Report, groups: Sequence[Group]) -> list[Table]:
    def table(title: str, columns: Mapping[str, Callable[[Group], str]]) -> Table:
        header = [" / ".join(report.options.by).replace("_", " "), *columns]
        return Table(
            title, header, [[group.name, *(cell(group) for cell in columns.values())] for group in groups]
        )

    counts: dict[str, Callable[[Group], str]] = {
        "calls": lambda group: f"{group.requests:,}",
        "errors": lambda group: f"{group.errors:,}",
        "cancelled": lambda group: f"{group.cancelled:,}",
        "gave up": lambda group: f"{group.gave_up:,}",
    }
    slos = {f"{target.upper()}\nSLO met": _slo(target) for target in report.overall.slo if target != "all"}
    others: dict[str, Callable[[Group], str]] = {
        "output\ntokens/s": lambda group: _number(group.output_tokens_per_second),
        "cache\nhits": lambda group: percent(group.cache_hit_rate),
        "stalls": lambda group: f"{group.stalls:,}",
        "stalled": lambda group: duration(group.stall_seconds),
    }
    sources = {
        "reported": "server",
        "first\nbyte": "first_byte",
        "estimated": "estimated",
        "unknown": "unknown",
    }
    shown = [phase for phase in SHARES if phase in _ALWAYS_SHOWN or report.overall.seconds[phase]]
    shares = {_PHASE_HEADINGS.get(phase, phase): _share("share", phase) for phase in shown}
    tails = {
        f"tail\n{_PHASE_HEADINGS.get(phase, phase)}": _share("tail_share", phase)
        for phase in shown
        if phase in WAIT_PHASES
    }
    return [
        table("Calls, and time to first token", counts | _spread("ttft", "TTFT") | slos),
        table(
            "Time per token, and total time of completed calls",
            _spread("tpot", "token") | _spread("total", "total"),
        ),
        table("Share of all time, and of the TTFT of the slowest 5% (tail)", shares | tails),
        table(
            "Throughput, stalls, and how the line between queue and prefill was found",
            others | {heading: _share("split", source) for heading, source in sources.items()},
        ),
    ]


def legend(report: Report) -> list[str]:
    """What the less obvious columns mean, for those that hold anything."""
    seconds = report.overall.seconds
    amounts = {
        "gave up": report.overall.gave_up,
        names.UNSPLIT: seconds[names.UNSPLIT],
        UNREAD: seconds[UNREAD],
    }
    return [f"{column}: {meaning}." for column, meaning in _MEANINGS.items() if amounts[column]]


def _number(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def _slo(target: str) -> Callable[[Group], str]:
    return lambda group: percent(group.slo[target].share)


def _share(field: str, key: str) -> Callable[[Group], str]:
    return lambda group: percent((getattr(group, field) or {}).get(key))


def _spread(field: str, heading: str) -> dict[str, Callable[[Group], str]]:
    def cell(statistic: str) -> Callable[[Group], str]:
        def text(group: Group) -> str:
            spread: Spread = getattr(group, field)
            mark = "~" if field == "tpot" and group.tpot_from_chunks else ""
            return f"{spread.n:,}" if statistic == "n" else mark + duration(getattr(spread, statistic))

        return text

    return {f"{heading}\n{statistic}": cell(statistic) for statistic in Spread.__struct_fields__}


def waits_by_victim(report: Report) -> dict[str | None, float]:
    """All the seconds that blame accounts for, largest first."""
    totals: dict[str | None, float] = defaultdict(float)
    for entries in (report.blame, report.blame_other_causes, report.unexplained):
        for entry in entries:
            totals[entry.victim] += entry.seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def blame_table(report: Report, max_victims: int) -> Table:
    totals = waits_by_victim(report)
    unexplained = {entry.victim: entry.seconds for entry in report.unexplained}
    pairs = defaultdict(list)
    for pair in report.blame:
        pairs[pair.victim].append(pair)
    rows = []
    for victim, total in list(totals.items())[:max_victims]:
        named = pairs[victim][:_BLAME_ROWS_PER_VICTIM]
        causes = [
            ("(its own calls)" if pair.cause == victim else name_of(pair.cause), pair.seconds, pair)
            for pair in named
        ]
        rest = total - sum(pair.seconds for pair in named) - unexplained.get(victim, 0)
        remainders = [("(other tenants)", rest, None), ("(unexplained)", unexplained.get(victim, 0), None)]
        for cause, seconds, entry in (*causes, *remainders):
            if seconds >= 0.001:
                parts = [duration(entry.queued), duration(entry.stalled)] if entry else ["", ""]
                rows.append([name_of(victim), cause, duration(seconds), percent(seconds / total), *parts])
    title = "Blame: whose calls occupied the server while a tenant was queued or stalled"
    if len(totals) > max_victims:
        title += f" (top {max_victims} of {len(totals):,})"
    return Table(title, ["victim", "cause", "time", "share", "queued", "stalled"], rows, name_columns=2)


def csv_rows(report: Report) -> list[dict[str, Any]]:
    """A row for each group, with the keys of the JSON joined by underscores."""
    rows = [_flat(group | {"likely": {}}) for group in report.to_dict()["groups"]]
    columns = {column: None for row in rows for column in row if column not in ("tail_share", "waited")}
    whole = {"complete": report.complete, "seen_share": report.seen_share}
    return [{column: row.get(column) for column in columns} | whole for row in rows]


def _flat(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}_")
        else:
            flat[prefix + key] = " ".join(value) if isinstance(value, list) else value
    return flat
