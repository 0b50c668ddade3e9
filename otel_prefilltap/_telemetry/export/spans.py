"""Calls as plain spans, ready for any sender."""

from __future__ import annotations

import os
from collections.abc import Sequence
from time import time_ns

import msgspec

from ... import _names as names
from ..tree import Attributes, CallRecord, Event, build_span_tree

INTERNAL, CLIENT = 1, 3  # OTLP's span kinds
MAX_EVENTS = 100  # on one span; SDKs and backends drop those past 128
_CHILD_ID_STEP = 0x9E3779B97F4A7C15  # any large odd number gives distinct ids


class PlainSpan(msgspec.Struct, gc=False):
    trace_id: int
    span_id: int
    parent_id: int  # 0 for a root
    name: str
    started_ns: int
    ended_ns: int
    attributes: Attributes
    events: Sequence[Event] = ()
    trace_state: str = ""
    kind: int = INTERNAL
    failed: bool = False


def spans_of_ended_calls(records: Sequence[CallRecord]) -> list[PlainSpan]:
    return [span for record in records for span in _spans_of_call(record)]


def _spans_of_call(record: CallRecord) -> list[PlainSpan]:
    opening, trace_id, span_id = record.opening, record.span.trace_id, record.span.span_id
    state = record.span.trace_state.to_header() if record.span.trace_state else ""
    tree = build_span_tree(opening, record.call)
    parent = PlainSpan(
        trace_id,
        span_id,
        opening.parent.span_id,
        opening.name,
        opening.started_ns,
        tree.children[-1].ended_ns,
        opening.attributes | tree.attributes,
        trace_state=state,
        kind=CLIENT,
        failed=tree.failed,
    )
    # Derived from the parent's, so that every destination, and every retry, gets the same tree.
    child_ids = record.child_ids or [
        (span_id + number * _CHILD_ID_STEP) % 2**64 or 1 for number in range(1, len(tree.children) + 1)
    ]
    return [parent] + [
        PlainSpan(
            trace_id, own_id, span_id, it.name, it.started_ns, it.ended_ns, it.attributes, it.events, state
        )
        for own_id, it in zip(child_ids, tree.children, strict=True)
    ]


def spans_of_running_calls(records: Sequence[CallRecord]) -> list[PlainSpan]:
    """See IN_FLIGHT_SPAN. They have a trace of their own, so that each call's tree stays clean."""
    events, now_ns, trace_id = list(map(_running_event, records)), time_ns(), _random_id(16)
    return [
        PlainSpan(
            trace_id,
            span_id=_random_id(8),
            parent_id=0,
            name=names.IN_FLIGHT_SPAN,
            started_ns=now_ns - 1,
            ended_ns=now_ns,
            attributes={names.IN_FLIGHT_COUNT: len(events)},
            events=events[first : first + MAX_EVENTS],
        )
        for first in range(0, len(events), MAX_EVENTS)
    ]


def _running_event(record: CallRecord) -> Event:
    opening, span = record.opening, record.span
    ids = {names.CALL_TRACE_ID: f"{span.trace_id:032x}", names.CALL_SPAN_ID: f"{span.span_id:016x}"}
    attributes = opening.attributes | build_span_tree(opening, record.call).attributes | ids
    return names.RUNNING_EVENT, opening.started_ns, attributes


def _random_id(size: int) -> int:
    return int.from_bytes(os.urandom(size), "big")
