"""Spans through the app's own TracerProvider, by the public API alone."""

from __future__ import annotations

from time import monotonic

from opentelemetry import trace
from opentelemetry.context import Context

from .. import _names as names
from .._phases.breakdown import Breakdown
from .._process.threads import Background
from .tree import Opening, build_span_tree


class AppProvider:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self.provider = provider
        self.tracer = provider.get_tracer(names.SCOPE, names.VERSION)
        self.ended_calls = self._flushed_calls = 0
        global_provider = trace.get_tracer_provider()
        self.is_global = global_provider is provider or isinstance(global_provider, trace.ProxyTracerProvider)

    @property
    def has_unflushed_calls(self) -> bool:
        return self.ended_calls > self._flushed_calls

    def start_flush(self, deadline: float) -> Background:
        """In the background, since the SDK ignores the timeout."""
        had_calls, ended_calls = self.has_unflushed_calls, self.ended_calls

        def flush() -> bool:
            force_flush = getattr(self.provider, "force_flush", None)
            failed = force_flush and force_flush(max(1, int((deadline - monotonic()) * 1000))) is False
            self._flushed_calls = ended_calls  # only now, so that an exit meanwhile waits too
            return not (failed and had_calls)  # one that was shut down long ago must not fail every flush

        return Background(flush)


class AppSpan:
    """A call's parent span. It is never made current here: the context would be detached in another task."""

    def __init__(self, app: AppProvider, opening: Opening) -> None:
        self._app = app
        self._opening = opening
        self._span = app.tracer.start_span(
            opening.name, None, trace.SpanKind.CLIENT, opening.attributes, start_time=opening.started_ns
        )
        self.context = self._span.get_span_context()
        # It starts a trace, on the provider that other instrumentation uses too.
        self.can_be_joined = app.is_global and not opening.parent.is_valid

    def finish(self, call: Breakdown) -> list[int]:
        """Return the children's span ids, of which there are none if the call is not sampled."""
        span, child_ids = self._span, list[int]()
        if not span.is_recording():
            return child_ids
        tree = build_span_tree(self._opening, call)
        span.set_attributes(tree.attributes)
        if tree.failed:
            span.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(span, Context())
        for child in tree.children:
            phase = self._app.tracer.start_span(
                child.name, inside, attributes=child.attributes, start_time=child.started_ns
            )
            for name, at_ns, attributes in child.events:
                phase.add_event(name, attributes, at_ns)
            phase.end(child.ended_ns)
            child_ids.append(phase.get_span_context().span_id)
        span.end(tree.children[-1].ended_ns)
        self._app.ended_calls += 1
        return child_ids
