"""Trace without a TracerProvider.

A call only draws ids, asks the sampler and queues its breakdown. The export thread turns whole batches into
spans, on warm caches, and hands them to OpenTelemetry's exporters.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from random import Random

import msgspec
from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from ... import _names as names
from ... import _process as process
from ..._phases.breakdown import Breakdown
from ..app_provider import Finish
from ..tree import Opening, build_span_tree
from .file import FileExporter
from .otlp import find_target, process_resource
from .outbox import Limits, Outbox

_OTLP_REMEDY = (
    "Check that an OTLP receiver such as Jaeger listens there, or send them elsewhere: "
    "instrument(endpoint=...), instrument(file='traces.jsonl') or OTEL_EXPORTER_OTLP_ENDPOINT."
)
_SAMPLED, _UNSAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED), trace.TraceFlags(trace.TraceFlags.DEFAULT)
_FAILED, _UNSET = trace.Status(trace.StatusCode.ERROR), trace.Status()
_SCOPE = InstrumentationScope(names.SCOPE, names.VERSION)


class _Place(msgspec.Struct):
    name: str
    remedy: str
    make_exporter: Callable[[], SpanExporter]


class _Record(msgspec.Struct, gc=False):
    opening: Opening
    span: trace.SpanContext
    parent: trace.SpanContext | None
    call: Breakdown


class _Span(ReadableSpan):
    # The SDK works these out anew for every span that is encoded.
    dropped_attributes = dropped_events = dropped_links = 0
    links = ()


class Pipeline:
    def __init__(
        self, service_name: str | None, endpoint: str | None, file: str | os.PathLike[str] | None
    ) -> None:
        self._places = _places(endpoint, file)
        self._limits = Limits()
        self._resource = process_resource(service_name)
        # The SDK knows how to read OTEL_TRACES_SAMPLER.
        self._sampler = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
        # Not the global generator: the app may have seeded it, and may count on its sequence.
        self._random = process.PerProcess(Random)
        # One each, so that a collector that is down does not hold up a file.
        self._outboxes = process.PerProcess(lambda: [self._outbox(place) for place in self._places])

    def describe(self) -> str:
        return " and ".join(place.name for place in self._places) or "nowhere (OTEL_TRACES_EXPORTER=none)"

    def begin(self, opening: Opening) -> tuple[trace.SpanContext, Finish | None]:
        bits = self._random.get().getrandbits
        current = trace.get_current_span().get_span_context()
        parent = current if current.is_valid else None
        trace_id = parent.trace_id if parent else bits(128) or 1
        verdict = self._sampler.should_sample(
            None, trace_id, opening.name, trace.SpanKind.CLIENT, opening.attributes
        )
        sampled = verdict.decision is Decision.RECORD_AND_SAMPLE
        flags = _SAMPLED if sampled else _UNSAMPLED
        span = trace.SpanContext(
            trace_id, bits(64) or 1, False, flags, verdict.trace_state or current.trace_state
        )
        if not sampled:
            return span, None
        for outbox in self._outboxes.get():
            outbox.start()
        return span, partial(self._finish, opening, span, parent)

    def wake(self) -> None:
        for outbox in self._outboxes.peek() or ():
            outbox.wake()

    def flush(self, deadline: float) -> bool:
        results = [outbox.flush(deadline) for outbox in self._outboxes.peek() or ()]
        return all(results)

    def retire(self, owner: object) -> None:
        for outbox in self._outboxes.peek() or ():
            outbox.retire(owner)

    def shut_down(self, deadline: float) -> None:
        for outbox in self._outboxes.peek() or ():
            outbox.shut_down(deadline)

    def _finish(
        self, opening: Opening, span: trace.SpanContext, parent: trace.SpanContext | None, call: Breakdown
    ) -> None:
        record = _Record(opening, span, parent, call)
        for outbox in self._outboxes.get():
            outbox.put(record)

    def _outbox(self, place: _Place) -> Outbox:
        # Made on the export thread, in the process that uses them: connections must not cross a fork.
        exporter = process.PerProcess(place.make_exporter)
        resource = self._resource.get()

        def export(records: Sequence[_Record]) -> bool:
            spans = [span for record in records for span in _spans(record, resource)]
            return exporter.get().export(spans) is SpanExportResult.SUCCESS

        return Outbox(export, place.name, place.remedy, self._limits)


def _places(endpoint: str | None, file: str | os.PathLike[str] | None) -> list[_Place]:
    if endpoint is None and file is None:
        wanted = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").replace(" ", "").lower().split(",")
    else:
        wanted = [] if endpoint is None else ["otlp"]
    places = []
    for name in dict.fromkeys(wanted):
        if name == "otlp":
            target = find_target("traces", endpoint)
            places.append(_Place(str(target), _OTLP_REMEDY, target.exporter))
        elif found := entry_points(group="opentelemetry_traces_exporter", name=name):
            places.append(_Place(f"the {name} exporter", "See OTEL_TRACES_EXPORTER.", found[name].load()))
        elif name not in ("none", ""):
            raise ValueError(f"OTEL_TRACES_EXPORTER names {name!r}, and no such exporter is installed")
    if file is not None:
        exporter = FileExporter(file)
        places.append(_Place(exporter.path, "Check its folder and the free space.", lambda: exporter))
    return places


def _spans(record: _Record, resource: Resource) -> list[ReadableSpan]:
    opening, context = record.opening, record.span
    tree = build_span_tree(opening, record.call)
    spans: list[ReadableSpan] = [
        _Span(
            opening.name,
            context,
            record.parent,
            resource,
            opening.attributes | tree.attributes,
            kind=trace.SpanKind.CLIENT,
            status=_FAILED if tree.failed else _UNSET,
            start_time=opening.started_ns,
            end_time=tree.children[-1].ended_ns,
            instrumentation_scope=_SCOPE,
        )
    ]
    for number, child in enumerate(tree.children, 1):
        # Derived from the parent's, so that every place gets the same tree.
        span_id = (context.span_id + number * 0x9E3779B97F4A7C15) % 2**64 or 1
        spans.append(
            _Span(
                child.name,
                trace.SpanContext(context.trace_id, span_id, False, _SAMPLED, context.trace_state),
                context,
                resource,
                child.attributes,
                [Event(name, BoundedAttributes(attributes=own), at_ns) for name, at_ns, own in child.events],
                start_time=child.started_ns,
                end_time=child.ended_ns,
                instrumentation_scope=_SCOPE,
            )
        )
    return spans
