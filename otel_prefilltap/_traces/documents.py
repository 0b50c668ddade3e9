"""Calls and stalls out of one JSON document: OTLP, as files and newer APIs hold it, or Jaeger's own."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from .. import _names as names
from .._types import Fields
from .._wire.values import NOT_JSON
from .calls import FIELD_OF_ATTRIBUTE, ReadSummary, Stall, TracedCall

Record = TracedCall | Stall


class _Camel(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Camel):
    string_value: Any = None
    double_value: Any = None
    int_value: Any = None
    bool_value: Any = None


class Attribute(_Camel):
    key: str
    value: _Value | None = None


class _Event(_Camel):
    name: str | None = None
    time_unix_nano: int = 0
    attributes: tuple[Attribute, ...] | None = None


class _Span(_Camel):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    # Parsed only for parent spans, which are one in five.
    attributes: msgspec.Raw = msgspec.Raw()
    events: tuple[_Event, ...] | None = None


class _ScopeSpans(_Camel):
    spans: tuple[_Span, ...] = ()


class _Resource(_Camel):
    attributes: tuple[Attribute, ...] | None = None


class _ResourceSpans(_Camel):
    resource: _Resource | None = None
    scope_spans: tuple[_ScopeSpans, ...] = ()


class _Tag(_Camel):
    key: str
    value: Any = None


class _Log(_Camel):
    timestamp: int
    fields: tuple[_Tag, ...] = ()


class _Reference(_Camel):
    span_id: str = msgspec.field(name="spanID")


class _JaegerSpan(_Camel):
    trace_id: str = msgspec.field(name="traceID")
    span_id: str = msgspec.field(name="spanID")
    start_time: int
    duration: int = 0
    process_id: str = msgspec.field(name="processID", default="")
    references: tuple[_Reference, ...] | None = None
    tags: tuple[_Tag, ...] | None = None
    logs: tuple[_Log, ...] | None = None


class _Process(_Camel):
    service_name: str | None = None
    tags: tuple[_Tag, ...] | None = None


class _Spans(_Camel):
    """Either shape that spans come in."""

    resource_spans: tuple[_ResourceSpans, ...] | None = None
    batches: tuple[_ResourceSpans, ...] | None = None  # Tempo's older name for the same
    spans: tuple[_JaegerSpan, ...] | None = None
    processes: dict[str, _Process] | None = None


class _Envelope(_Spans):
    """Spans, bare or as an API wraps them. It is not recursive, so deep nesting costs nothing."""

    result: _Spans | None = None  # Jaeger's v3 API
    trace: _Spans | None = None  # Tempo's v2 API
    data: tuple[_Spans, ...] | None = None  # Jaeger's UI: one for each trace
    status: str | int | None = None
    total: int | None = None  # the only key in some Jaeger releases' empty result
    errors: Any = None
    resource_metrics: msgspec.Raw = msgspec.Raw()
    resource_logs: msgspec.Raw = msgspec.Raw()


class Document:
    def __init__(self, envelopes: Sequence[_Envelope] = ()) -> None:
        self.parts = [
            part
            for it in envelopes
            for part in (it, it.result, it.trace, *(it.data or ()))
            if part is not None
        ]
        self.has_errors = any(envelope.errors for envelope in envelopes)
        self.is_partial = any(envelope.status == "PARTIAL" for envelope in envelopes)

    def trace_ids(self) -> set[str]:
        ids = set()
        for part in self.parts:
            ids |= {span.trace_id for span in part.spans or ()}
            for resource in part.resource_spans or part.batches or ():
                ids |= {span.trace_id for scope in resource.scope_spans for span in scope.spans}
        return ids


_decode = msgspec.json.Decoder(_Envelope | list[_Envelope], strict=False).decode
_decode_attributes = msgspec.json.Decoder(list[Attribute] | None).decode
_UNKNOWN_SHAPE = _Envelope()
_OUTCOME_KEY = f'"{names.OUTCOME}"'.encode()
# Traces take about 35 bytes for each JSON object. A large text of far smaller ones would fill the memory.
_MIN_BYTES_PER_OBJECT, _MAX_UNCHECKED_BYTES = 16, 2**22


def decode(text: bytes) -> Document | str:
    """The document, or why `text` is not one."""
    if len(text) > _MAX_UNCHECKED_BYTES and text.count(b"{") * _MIN_BYTES_PER_OBJECT > len(text):
        return "JSON objects too small to be spans"
    try:
        decoded: _Envelope | list[_Envelope] = _decode(text)
    except NOT_JSON as error:
        return str(error)
    if isinstance(decoded, list):
        return Document(decoded)
    return "JSON of another kind" if decoded == _UNKNOWN_SHAPE else Document([decoded])


def records(document: Document, reading: ReadSummary) -> Iterator[Record]:
    for part in document.parts:
        for resource in part.resource_spans or part.batches or ():
            shared = fields_of(resource.resource.attributes) if resource.resource else {}
            for scope in resource.scope_spans:
                for span in scope.spans:
                    if _OUTCOME_KEY in bytes(span.attributes) or span.events:
                        yield from _from_otlp(span, shared, reading)
                    else:
                        reading.other_spans += 1
        for jaeger_span in part.spans or ():
            process = (part.processes or {}).get(jaeger_span.process_id, _Process())
            yield from _from_jaeger(jaeger_span, process, reading)


def calls_among(records: Iterable[Record]) -> list[TracedCall]:
    """Each once, in order of start. A call's own span replaces the news that it is running."""
    calls = [record for record in records if isinstance(record, TracedCall)]
    calls.sort(key=lambda call: call.outcome != names.RUNNING)
    return sorted({(it.trace_id, it.span_id): it for it in calls}.values(), key=lambda it: it.start_us)


def fields_of(attributes: Iterable[Attribute] | None) -> Fields:
    """The hottest loop of a large report: it runs for every attribute of every call."""
    fields = {}
    for attribute in attributes or ():
        if attribute.key not in FIELD_OF_ATTRIBUTE or (value := attribute.value) is None:
            continue
        if (
            (plain := value.double_value) is not None
            or (plain := value.string_value) is not None
            or (plain := value.int_value) is not None
            or (plain := value.bool_value) is not None
        ):
            fields[FIELD_OF_ATTRIBUTE[attribute.key]] = plain
    return fields


def ids(trace_id: str, span_id: str) -> dict[str, str]:
    """Lower-case hex of full length, from base64 or from hex that has lost its leading zeros."""
    if trace_id.endswith("=="):
        with suppress(ValueError):  # Ids of any spelling still tell calls apart.
            trace_id, span_id = (base64.b64decode(each).hex() for each in (trace_id, span_id))
    return {"trace_id": trace_id.lower().zfill(32), "span_id": span_id.lower().zfill(16)}


def _from_otlp(span: _Span, shared: Fields, reading: ReadSummary) -> Iterator[Record]:
    for event in span.events or ():
        parent = ids(span.trace_id, span.parent_span_id or "")
        fields = shared | fields_of(event.attributes)
        yield from _from_event(event.name, event.time_unix_nano // 1000, fields, parent, reading)
    try:
        own = fields_of(_decode_attributes(span.attributes)) if span.attributes else {}
    except NOT_JSON:
        reading.skipped_spans += 1
        return
    if "client_lag" in own:  # any other call is as long as its phases
        own["duration"] = max(span.end_time_unix_nano - span.start_time_unix_nano, 0) / 1e9
    fields = {**shared, **own, **ids(span.trace_id, span.span_id)}
    yield from _call(fields, span.start_time_unix_nano // 1000, reading)


def _from_jaeger(span: _JaegerSpan, process: _Process, reading: ReadSummary) -> Iterator[Record]:
    shared = {"service": process.service_name} | _tag_fields(process.tags)
    for log in span.logs or ():
        name = next((tag.value for tag in log.fields if tag.key == "event"), None)
        parent = ids(span.trace_id, span.references[0].span_id if span.references else "")
        yield from _from_event(name, log.timestamp, shared | _tag_fields(log.fields), parent, reading)
    fields = shared | _tag_fields(span.tags) | ids(span.trace_id, span.span_id)
    fields["duration"] = max(span.duration, 0) / 1e6
    yield from _call(fields, span.start_time, reading)


def _tag_fields(tags: tuple[_Tag, ...] | None) -> Fields:
    return {FIELD_OF_ATTRIBUTE[tag.key]: tag.value for tag in tags or () if tag.key in FIELD_OF_ATTRIBUTE}


def _call(fields: Fields, start_us: int, reading: ReadSummary) -> Iterator[TracedCall]:
    if "outcome" in fields:
        fields["start_us"] = start_us
        yield from reading.call(fields)
    else:
        reading.other_spans += 1


def _from_event(
    name: str | None, at_us: int, fields: Fields, parent: Fields, reading: ReadSummary
) -> Iterator[Record]:
    """`parent` has the ids of the call, if the event is on one of its phases.

    Another library's event may have the same name, but not our attributes.
    """
    if name == names.STALL_EVENT and "stall_seconds" in fields:
        yield from reading.checked({**parent, "start_us": at_us, "seconds": fields["stall_seconds"]}, Stall)
    elif name == names.RUNNING_EVENT and "span_id" in fields:
        yield from _call(fields | {"outcome": names.RUNNING}, at_us, reading)
