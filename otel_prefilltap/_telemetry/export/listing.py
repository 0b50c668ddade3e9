"""Tell a report of the calls that have run for long, since a call's own span comes only when it ends.

A call is listed when it has run for FIRST_LISTING_SECONDS, again each time that its age doubles, and once
more when its first token comes. So a reader knows its phase at any time, and it takes little room.
"""

from __future__ import annotations

from collections.abc import Iterator
from secrets import randbits
from time import time_ns
from weakref import WeakKeyDictionary

from ... import _names as names
from ..._process import clock
from ..running import Trace
from ..tree import CallRecord, Event, PlainSpan, running_attributes

MAX_EVENTS = 100  # on one span; SDKs and backends drop those past 128


class Listing:
    def __init__(self) -> None:
        # For each call as it was last listed: how often its age had doubled, and whether it had a token.
        self._stages = WeakKeyDictionary[Trace, tuple[int, bool]]()

    def due(self, running: list[Trace]) -> Iterator[PlainSpan]:
        """A span's calls count as listed once the next span is asked for."""
        now = clock()
        due = [
            (each, stage)
            for each in running
            if (doublings := int((now - each.started_at) / names.FIRST_LISTING_SECONDS).bit_length())
            and (stage := (doublings, each.has_first_token())) != self._stages.get(each)
        ]
        for first in range(0, len(due), MAX_EVENTS):
            calls = dict(due[first : first + MAX_EVENTS])
            events = [_event(record) for each in calls if (record := each.record_so_far())]
            count, now_ns = {names.IN_FLIGHT_COUNT: len(running)}, time_ns()
            yield PlainSpan(
                names.IN_FLIGHT_SPAN,
                now_ns - 1,
                now_ns,
                count,
                events,
                trace_id=randbits(128),
                span_id=randbits(64),
            )
            self._stages.update(calls)


def _event(record: CallRecord) -> Event:
    span = record.span
    ids = {names.CALL_TRACE_ID: f"{span.trace_id:032x}", names.CALL_SPAN_ID: f"{span.span_id:016x}"}
    attributes = running_attributes(record.opening, record.call) | ids
    return names.RUNNING_EVENT, record.opening.started_ns, attributes
