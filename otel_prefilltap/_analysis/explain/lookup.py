"""Find the calls that a user asks about, reading no more of a backend than it takes to explain them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ... import _names as names
from ..._text import counted, listed, moment, name_of
from ..._traces.calls import MICROSECONDS, SourceError
from ..._traces.source import Progress, Searchable, Source
from ..analysis import analysed
from ..options import Options
from ..store import Store
from .calls import explain_rows
from .result import Explanation

# How far from the time given a call may be, and how much earlier traffic shows what is usual.
_NEARBY_SECONDS = 120
_MINUTE_SECONDS, _DAY_SECONDS = 60, 86_400
_MAX_LISTED = 50  # calls in the way of each
_WITH_ID = "SELECT rowid FROM calls WHERE trace_id = $trace OR response_id = $response ORDER BY start_us"


@dataclass(frozen=True, kw_only=True)
class Question:
    """A trace id, a response id, or a time with or without a tenant."""

    trace_id: str | None = None
    response_id: str | None = None
    tenant: str | None = None
    at: float | None = None  # since 1970
    on_any_day: bool = False  # `at` was given as a time of day


@dataclass
class Answer:
    calls: list[Explanation]  # in order of start
    notes: list[str]
    warnings: list[str]


def explain(source: Source, options: Options, question: Question, progress: Progress) -> Answer:
    """Raises SourceError if no call answers the question."""
    if isinstance(source, Searchable):  # Files are read once and whole, since they cannot be searched.
        since, until = map(moment, _period_to_read(source, question))
        source = source.between(since, until)
        options = replace(options, since=since, until=until)
    with analysed(source, options, progress) as analysis:
        if question.at is not None:
            rows, notes = _rows_at(analysis.store, question.at, question)
        else:
            rows = analysis.store.column(_WITH_ID, trace=question.trace_id, response=question.response_id)
            notes = []
        if not rows:
            raise _not_found(source, question)
        calls = explain_rows(analysis.lost, rows, _MAX_LISTED)
        warnings = analysis.warnings
    _mark_waited_for(calls)
    return Answer(calls, notes, warnings)


def _period_to_read(source: Searchable, question: Question) -> tuple[float, float]:
    if question.at is not None:
        return question.at - _NEARBY_SECONDS, question.at + _NEARBY_SECONDS
    if not (found := source.find(trace_id=question.trace_id, response_id=question.response_id)):
        raise _not_found(source, question)
    last = max(call.start_us / MICROSECONDS + call.seconds for call in found)
    return found[0].start_us / MICROSECONDS - _NEARBY_SECONDS, last


def _not_found(source: Source | Searchable, question: Question) -> SourceError:
    wanted = f"trace id {question.trace_id}" if question.trace_id else f"response id {question.response_id}"
    return SourceError(
        f"No call in {source} has the {wanted}. It may be outside --since and --until, or not "
        "have been sampled. If you know whose it was and when, try --tenant and --at."
    )


def _rows_at(store: Store, at: float, question: Question) -> tuple[list[int], list[str]]:
    """The slowest call under way in that minute or second, or else the nearest."""
    whose = "" if question.tenant is None else f" of {name_of(question.tenant)}"
    own = "FROM calls WHERE counted AND ($tenant IS NULL OR coalesce(tenant, '') = $tenant)"
    first, last = store.value(
        f"SELECT [min(start_us) / 1e6, max(start_us / 1e6 + total)] {own}", tenant=question.tenant
    )
    if first is None:
        others = listed(map(name_of, store.tenants))
        raise SourceError(f"No call{whose} was found. The tenants are {others}.")

    if question.on_any_day:
        at -= math.ceil((at - last - _NEARBY_SECONDS) / _DAY_SECONDS) * _DAY_SECONDS  # the latest that fits
    unit, length = ("second", 1) if at % _MINUTE_SECONDS else ("minute", _MINUTE_SECONDS)
    [(row, away, under_way)] = store.tuples(
        "SELECT rowid, greatest(start_us / 1e6 - $until, $since - start_us / 1e6 - total, 0) AS away, "
        f"count(*) FILTER (away = 0) OVER () {own} ORDER BY away, slowness DESC LIMIT 1",
        tenant=question.tenant,
        since=at,
        until=at + length,
    )
    when = f"{moment(at):%F %T} UTC"
    if away > _NEARBY_SECONDS:
        raise SourceError(
            f"No call{whose} is near {when}. They run from {moment(first):%F %T} to "
            f"{moment(last):%F %T} UTC. For a local time, add its offset, as in 14:05+02:00."
        )
    if away:
        return [row], [f"No call{whose} was under way at {when}. This is the nearest."]
    return [row], [f"The slowest of {counted(under_way, 'call')}{whose} in the {unit} from {when}."]


def _mark_waited_for(calls: Sequence[Explanation]) -> None:
    """Follow the chain of calls back from the last to end: each began when the one before it ended.

    Traces do not say which call needed which, so this is inferred from their times.
    """
    finished = [call for call in calls if call.outcome == names.OK]
    # A call that was cancelled once a parallel one had answered lost a race, and nobody waited for it.
    candidates = [
        call
        for call in calls
        if call.outcome != names.CANCELLED or not any(call.start < it.end <= call.end for it in finished)
    ]
    last: Explanation | None = max(candidates, key=lambda call: call.end)
    while last:
        last.waited_for = True
        start = last.start
        # The next call may begin just before a stream is closed, so mostly earlier is enough.
        candidates = [call for call in candidates if call.start + call.total / 2 < start]
        last = min(candidates, key=lambda call: abs(start - call.end), default=None)
