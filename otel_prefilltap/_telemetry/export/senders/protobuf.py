"""Spans as an OTLP `ExportTraceServiceRequest`.

Messages are filled in place, since building each apart copies it into its parent. Text goes in as bytes, so
that a lone surrogate, which protobuf refuses, loses no call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Status

from .... import _names as names
from ...tree import PlainSpan
from ..settings import Post


class OtlpSender:
    def __init__(self, connect: Callable[[], Post], resource: Mapping[str, Any]) -> None:
        self._post = connect()
        self._resource = resource

    def encode(self, spans: Sequence[PlainSpan]) -> bytes:
        scope_spans = ScopeSpans()
        add_span: Any = scope_spans.spans.add
        for span in spans:
            message = add_span(
                trace_id=span.trace_id.to_bytes(16, "big"),
                span_id=span.span_id.to_bytes(8, "big"),
                parent_span_id=span.parent_id.to_bytes(8, "big") if span.parent_id else None,
                trace_state=span.trace_state,
                name=span.name.encode(errors="replace"),
                kind=span.kind,
                start_time_unix_nano=span.started_ns,
                end_time_unix_nano=span.ended_ns,
            )
            _add_pairs(message.attributes, span.attributes)
            for name, at_ns, attributes in span.events:
                _add_pairs(message.events.add(name=name, time_unix_nano=at_ns).attributes, attributes)
            if span.failed:
                message.status.code = Status.STATUS_CODE_ERROR
        return bytes(scope_spans.SerializeToString())

    def send(self, parts: list[bytes]) -> int:
        request = ExportTraceServiceRequest()
        resource_spans = request.resource_spans.add()
        _add_pairs(resource_spans.resource.attributes, self._resource)
        scope_spans = resource_spans.scope_spans.add()
        scope_spans.scope.name = names.SCOPE
        scope_spans.scope.version = names.VERSION
        scope_spans.MergeFromString(b"".join(parts))  # messages in a row are one, with their lists joined
        answer = self._post(request.SerializeToString())
        try:
            return int(ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans)
        except DecodeError:
            return 0


def _add_pairs(pairs: Any, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        _set_value(pairs.add(key=key.encode(errors="replace")).value, value)


def _set_value(message: Any, value: Any) -> None:
    if isinstance(value, str):
        message.string_value = value.encode(errors="replace")
    elif isinstance(value, float):
        message.double_value = value
    elif isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int):
        message.int_value = value
    elif isinstance(value, dict):
        message.kvlist_value.SetInParent()  # even if it is empty
        _add_pairs(message.kvlist_value.values, value)
    else:
        message.array_value.SetInParent()
        for each in value:
            _set_value(message.array_value.values.add(), each)
