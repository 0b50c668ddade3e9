"""Spans through the app's own TracerProvider, by the public API alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic

from opentelemetry import trace
from opentelemetry.context import Context

from .. import _names as names
from .._phases.breakdown import Breakdown
from .tree import Opening, build_span_tree

Finish = Callable[[Breakdown], object]


class AppProvider:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self.provider = provider
        self._tracer = provider.get_tracer(names.SCOPE, names.VERSION)
        self._unflushed = False
        everyones = trace.get_tracer_provider()
        self._is_everyones = everyones is provider or isinstance(everyones, trace.ProxyTracerProvider)

    def would_lead(self) -> bool:
        """Whether a call begun now starts a trace that other instrumentation could join."""
        return self._is_everyones and not trace.get_current_span().get_span_context().is_valid

    def begin(self, opening: Opening) -> tuple[trace.SpanContext, Finish | None]:
        """Return the parent span's context and, if it is sampled, what ends its tree."""
        # Not made current here: the context would be detached in another task.
        span = self._tracer.start_span(
            opening.name,
            kind=trace.SpanKind.CLIENT,
            attributes=opening.attributes,
            start_time=opening.started_ns,
        )
        return span.get_span_context(), partial(self._finish, span, opening) if span.is_recording() else None

    def flush(self, deadline: float) -> bool:
        force_flush = getattr(self.provider, "force_flush", None)
        unflushed, self._unflushed = self._unflushed, False
        if force_flush is None:
            return True
        flushed = force_flush(max(1, int((deadline - monotonic()) * 1000))) is not False
        return flushed or not unflushed  # one that was shut down long ago must not fail every flush

    def _finish(self, span: trace.Span, opening: Opening, call: Breakdown) -> None:
        tree = build_span_tree(opening, call)
        span.set_attributes(tree.attributes)
        if tree.failed:
            span.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(span, Context())
        for child in tree.children:
            phase = self._tracer.start_span(
                child.name, inside, attributes=child.attributes, start_time=child.started_ns
            )
            for name, at_ns, attributes in child.events:
                phase.add_event(name, attributes, at_ns)
            phase.end(child.ended_ns)
        span.end(tree.children[-1].ended_ns)
        self._unflushed = True
