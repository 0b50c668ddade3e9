"""Tell a report of the calls that have run for long, since a call's own span comes only when it ends.

A call is listed when it has run for FIRST_LISTING_SECONDS, again each time that its age doubles, and once
more when its first token comes. So a reader knows its phase at any time, and it takes little room.
"""

from collections.abc import Iterator
from itertools import islice
from secrets import randbits
from time import time_ns

from ... import _names as names
from ..._process import clock
from ..running import Trace
from ..tree import CallRecord, Event, PlainSpan, running_attributes

MAX_EVENTS = 16  # on one span, which then takes the GIL from the app for about a millisecond


class Listing:
    """It keeps only numbers, since thousands of new objects would set off a garbage collection in the app."""

    def __init__(self) -> None:
        self._listed: dict[int, int] = {}  # the stage at which each call was last listed, by its `id`

    def due(self, running: list[Trace]) -> Iterator[PlainSpan]:
        """A span's calls count as listed once the next span is asked for."""
        stages = {id(each): stage for each in running if (stage := _stage(each))}
        listed = self._listed = {key: self._listed.get(key, 0) for key in stages}
        due = (each for each in running if stages.get(id(each)) != listed.get(id(each)))
        while calls := list(islice(due, MAX_EVENTS)):
            events = [_event(record) for each in calls if (record := each.record_so_far())]
            count = {names.IN_FLIGHT_COUNT: len(running)}
            at = time_ns()
            yield PlainSpan(
                names.IN_FLIGHT_SPAN, at - 1, at, count, events, trace_id=randbits(128), span_id=randbits(64)
            )
            for key in map(id, calls):
                listed[key] = stages[key]


def _stage(call: Trace) -> int:
    """It grows whenever the call is due to be listed, and is 0 until then."""
    doublings = int((clock() - call.started_at) / names.FIRST_LISTING_SECONDS).bit_length()
    return doublings and doublings + call.has_first_token()


def _event(record: CallRecord) -> Event:
    span = record.span
    ids = {names.CALL_TRACE_ID: f"{span.trace_id:032x}", names.CALL_SPAN_ID: f"{span.span_id:016x}"}
    attributes = running_attributes(record.opening, record.call) | ids
    return names.RUNNING_EVENT, record.opening.started_ns, attributes
