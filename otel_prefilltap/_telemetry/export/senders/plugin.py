"""Any other exporter that OTEL_TRACES_EXPORTER names, such as `console`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from .... import _names as names
from ..spans import CLIENT, PlainSpan
from . import ExportError


class PluginSender(IdGenerator):
    """An exporter takes the SDK's spans, and only a tracer may make those. So we replay ours through one."""

    def __init__(self, make_exporter: Callable[[], SpanExporter], resource: Mapping[str, Any]) -> None:
        self._exporter = make_exporter()
        provider = TracerProvider(ALWAYS_ON, Resource(resource), shutdown_on_exit=False, id_generator=self)
        self._tracer = provider.get_tracer(names.SCOPE, names.VERSION)

    def __call__(self, spans: Sequence[PlainSpan]) -> int:
        if self._exporter.export(list(map(self._replay, spans))) is SpanExportResult.FAILURE:
            raise ExportError("the exporter failed")
        return 0

    def generate_trace_id(self) -> int:
        return self._replayed.trace_id

    def generate_span_id(self) -> int:
        return self._replayed.span_id

    def _replay(self, plain: PlainSpan) -> ReadableSpan:
        self._replayed = plain
        state = trace.TraceState.from_header([plain.trace_state])
        parent = trace.SpanContext(plain.trace_id, plain.parent_id, False, trace_state=state)
        span = self._tracer.start_span(
            plain.name,
            trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()),
            trace.SpanKind.CLIENT if plain.kind == CLIENT else trace.SpanKind.INTERNAL,
            plain.attributes,
            start_time=plain.started_ns,
        )
        for name, at_ns, attributes in plain.events:
            span.add_event(name, attributes, at_ns)
        if plain.failed:
            span.set_status(trace.StatusCode.ERROR)
        span.end(plain.ended_ns)
        assert isinstance(span, ReadableSpan)
        return span
