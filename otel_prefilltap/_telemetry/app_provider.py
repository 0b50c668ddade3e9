"""Spans through the app's own TracerProvider, by the public API alone."""

from __future__ import annotations

from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context

from .. import _names as names
from .._guard import warn_once
from .._phases.breakdown import Breakdown
from .._process import clock, shutdown
from .._process.threads import in_background
from .tree import Opening, build_span_tree

_MAX_FLUSH_MILLISECONDS = 10**9  # locks refuse to wait much longer


class AppProvider:
    has_exit_handler = True

    def __init__(self, provider: trace.TracerProvider) -> None:
        self.provider = provider
        self.tracer = provider.get_tracer(names.SCOPE, names.VERSION)
        self.ended_calls = self._flushed_calls = 0
        global_provider = trace.get_tracer_provider()
        self.is_global = global_provider is provider or isinstance(global_provider, trace.ProxyTracerProvider)

    def start_flush(self, deadline: float) -> Callable[[], object]:
        """In the background, since the SDK ignores the timeout."""
        ended_calls = self.ended_calls

        def flush() -> None:
            try:
                milliseconds = int(min(max(1, (deadline - clock()) * 1000), _MAX_FLUSH_MILLISECONDS))
                if hasattr(self.provider, "force_flush") and self.provider.force_flush(milliseconds) is False:
                    shutdown.state.get().has_failed = True
            finally:  # only now, so that an exit meanwhile waits too
                self._flushed_calls = max(self._flushed_calls, ended_calls)

        if self._flushed_calls < ended_calls:
            in_background(flush)
        return lambda: self._flushed_calls >= ended_calls

    def give_up(self) -> None:
        if self._flushed_calls < self.ended_calls:
            warn_once("the process ended before the app's TracerProvider had exported its last spans")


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
        """Return the spans' ids, of which there are none if the call is not sampled."""
        span = self._span
        span_ids = [self.context.span_id]
        if not span.is_recording():
            return []
        parent, *children = build_span_tree(self._opening, call)
        span.set_attributes(parent.attributes)
        if parent.failed:
            span.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(span, Context())
        for child in children:
            phase = self._app.tracer.start_span(
                child.name, inside, attributes=child.attributes, start_time=child.started_ns
            )
            for name, at_ns, attributes in child.events:
                phase.add_event(name, attributes, at_ns)
            phase.end(child.ended_ns)
            span_ids.append(phase.get_span_context().span_id)
        span.end(parent.ended_ns)
        self._app.ended_calls += 1
        shutdown.register(self._app)  # each time, since this may be a forked child's first call
        return span_ids
