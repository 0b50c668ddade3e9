"""Tempo: a TraceQL search gives each call's figures, and a trace is fetched only for what that leaves out."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from ... import _names as names
from .. import documents
from ..calls import FIELD_OF_ATTRIBUTE, MICROSECONDS, is_timed
from ..documents import Attribute, Document, Record
from .backend import Backend, Stretch
from .connection import parsed
from .windows import Found, Search, WindowTooLong

_FETCHES_AT_ONCE = 4
_SELECTED = ", ".join(
    f"{'resource' if name in (names.SERVICE_NAME, names.HOST_NAME) else 'span'}.{name}"
    for name in FIELD_OF_ATTRIBUTE
    if name not in (names.CALL_TRACE_ID, names.CALL_SPAN_ID)  # only events have these
)


class _SearchSpan(msgspec.Struct, rename="camel"):
    span_id: str = msgspec.field(name="spanID")
    start_time_unix_nano: int = 0
    duration_nanos: int = 0
    attributes: tuple[Attribute, ...] = ()


class _SpanSet(msgspec.Struct):
    matched: int = 0
    spans: tuple[_SearchSpan, ...] = ()


class _Trace(msgspec.Struct, rename="camel"):
    trace_id: str = msgspec.field(name="traceID")
    span_sets: tuple[_SpanSet, ...] = ()


class _SearchResult(msgspec.Struct):
    traces: tuple[_Trace, ...] | None = None
    metrics: dict[str, Any] | None = None


class Tempo(Backend):
    TENANT_HEADER = "X-Scope-OrgID"
    _TICK_US = MICROSECONDS
    _PORT = 3200
    # Tempo 3 moves a search's end to 30 s ago, and a start after that to 15 minutes ago.
    # The rest allows for clocks that differ.
    _HIDDEN_SECONDS = 35

    def _call_stretches(self, first_us: int, last_us: int) -> list[Stretch]:
        """It finds the traces that overlap a window, so also the calls that began long before it."""
        if datetime.now(timezone.utc) - self.until < timedelta(seconds=self._HIDDEN_SECONDS):
            self._reading.notes.append("Tempo 3 hides the last 30 seconds from searches.")
        return [Stretch(self._search_for(f"span.{names.OUTCOME} != nil"), first_us, last_us)]

    def _listing_searches(self) -> list[Search]:
        return [self._search_for(f"span.{names.IN_FLIGHT_COUNT} != nil")]

    def _searches_by_attribute(self, name: str, value: str) -> list[Search]:
        return [self._search_for(f"span.{name} = {json.dumps(value, ensure_ascii=False)}")]

    def _search_for(self, condition: str) -> Search:
        if self.service is not None:
            condition += f" && resource.{names.SERVICE_NAME} = {json.dumps(self.service, ensure_ascii=False)}"
        # It stores a long trace in pieces, and of their sets of matching spans it keeps only the largest.
        # With a set for each span, all are kept, and no limit on a set's size applies.
        return partial(self._search, f"{{ {condition} }} | by(span:id) | select({_SELECTED})", set())

    def _search(self, query: str, fetched: set[str], start_us: int, end_us: int, limit: int) -> Found:
        window = {"start": start_us // MICROSECONDS, "end": end_us // MICROSECONDS}
        response = self._api.get("api/search", {"q": query, **window, "limit": limit, "spss": 1})
        if response.status_code == 400 and "range specified by start and end exceeds" in response.text:
            raise WindowTooLong(str(self._api.refusal(response)))
        reply = parsed(response, _SearchResult)
        if reply is None or reply == _SearchResult():
            raise self._api.refusal(response)
        traces = reply.traces or ()
        return Found({trace.trace_id for trace in traces}, self._records(traces, fetched))

    def _records(self, traces: Iterable[_Trace], fetched: set[str]) -> Iterator[Record]:
        lacks_calls = {}  # by id, for the traces to fetch
        for trace in traces:
            spans = [
                documents.fields_of(span.attributes)
                | documents.ids(trace.trace_id, span.span_id)
                | {
                    "start_us": span.start_time_unix_nano // 1000,
                    "duration": span.duration_nanos / 1e9 or None,
                }
                for span_set in trace.span_sets
                for span in span_set.spans
            ]
            calls = [fields for fields in spans if "outcome" in fields and is_timed(fields)]
            for fields in calls:
                yield from self._reading.call(fields)
            # A search has no events, which date the stalls and list the running calls.
            is_cut = len(calls) < max(sum(span_set.matched for span_set in trace.span_sets), len(spans), 1)
            trace_id = documents.ids(trace.trace_id, "")["trace_id"]
            if trace_id not in fetched and (is_cut or any("stall_count" in fields for fields in calls)):
                lacks_calls[trace_id] = is_cut
        fetched.update(lacks_calls)
        with ThreadPoolExecutor(_FETCHES_AT_ONCE) as pool:
            for trace_id, document in zip(lacks_calls, pool.map(self._trace, lacks_calls), strict=True):
                if lacks_calls[trace_id] and (document.is_partial or not document.trace_ids()):
                    self._reading.cut_off.append(f"{self} did not return all of trace {trace_id}.")
                yield from documents.records(document, self._reading)

    def _trace(self, trace_id: str) -> Document:
        path = f"traces/{quote(trace_id, safe='')}"
        response = self._api.get(f"api/v2/{path}")
        if response.status_code == 404:  # Only v2 says when a trace is partial, but older releases lack it.
            response = self._api.get(f"api/{path}")
        return Document() if response.status_code == 404 else self._api.document(response)
