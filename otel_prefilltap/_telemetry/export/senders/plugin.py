"""Any other exporter that OTEL_TRACES_EXPORTER names, such as `console`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from .... import _names as names
from ...tree import PlainSpan
from . import ExportError


class PluginSender:
    def __init__(self, make_exporter: Callable[[], SpanExporter], resource: Mapping[str, Any]) -> None:
        self._exporter = make_exporter()
        self._resource = Resource(resource)

    def encode(self, spans: Sequence[PlainSpan]) -> list[ReadableSpan]:
        return list(map(self._as_sdk_span, spans))

    def send(self, parts: list[list[ReadableSpan]]) -> int:
        if self._exporter.export([span for part in parts for span in part]) is SpanExportResult.FAILURE:
            raise ExportError("the exporter failed")
        return 0

    def _as_sdk_span(self, span: PlainSpan) -> ReadableSpan:
        flags = TraceFlags(TraceFlags.SAMPLED)
        state = TraceState.from_header([span.trace_state])
        return ReadableSpan(
            span.name,
            SpanContext(span.trace_id, span.span_id, False, flags, state),
            SpanContext(span.trace_id, span.parent_id, False) if span.parent_id else None,
            self._resource,
            span.attributes,
            [Event(name, attributes, at_ns) for name, at_ns, attributes in span.events],
            kind=SpanKind(span.kind - 1),  # OTLP's kinds begin with one for "unspecified"
            status=Status(StatusCode.ERROR if span.failed else StatusCode.UNSET),
            start_time=span.started_ns,
            end_time=span.ended_ns,
            instrumentation_scope=InstrumentationScope(names.SCOPE, names.VERSION),
        )
