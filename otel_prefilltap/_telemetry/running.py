"""The telemetry of the calls that are under way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import ref

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._phases.breakdown import Breakdown
from .._process import after_fork
from .tree import CallRecord, Opening

if TYPE_CHECKING:
    from .app_provider import AppSpan
    from .export.outbox import Outbox
    from .instruments import Instruments

_running: set[ref[Trace]] = set()  # unlike a WeakSet, it can be copied without a lock
after_fork(_running.clear)


def running_traces() -> list[Trace]:
    return [each for reference in _running.copy() if (each := reference())]


class Trace:
    """One call's telemetry. Whoever follows the call sets `snapshot`, and calls `finish` once."""

    def __init__(
        self,
        started_at: float,
        opening: Opening,
        span: trace.SpanContext,
        app_span: AppSpan | None,
        outboxes: Sequence[Outbox],
        instruments: Instruments | None,
    ) -> None:
        self.started_at = started_at
        self.snapshot: Callable[[], Breakdown | None] | None = None
        self.outboxes = outboxes
        self.instruments = instruments
        self.labels = instruments.labels.for_call(opening.attributes) if instruments else {}
        self._opening = opening
        self._span = span
        self._app_span = app_span
        self._attached: tuple[Context, Any] | None = None
        self._reference = ref(self, _running.discard)
        _running.add(self._reference)

    def enter(self) -> None:
        """While the request is sent, let an HTTP instrumentor join our trace and not start another."""
        if self._app_span and self._app_span.can_be_joined:
            inside = trace.set_span_in_context(trace.NonRecordingSpan(self._span))
            self._attached = inside, context.attach(inside)

    def leave(self) -> None:
        # A coroutine that was abandoned is closed in whichever context collects it.
        if self._attached and context.get_current() is self._attached[0]:
            context.detach(self._attached[1])

    def headers(self) -> dict[str, str]:
        """Trace context alone: baggage may name a tenant, which is not the server's business."""
        carrier: dict[str, str] = {}
        inside = trace.set_span_in_context(trace.NonRecordingSpan(self._span), Context())
        TraceContextTextMapPropagator().inject(carrier, inside)
        return carrier

    def record_so_far(self) -> CallRecord | None:
        """For another thread. None if the call has ended, or changed while we looked."""
        with suppress(Exception):
            if call := self.snapshot and self.snapshot():
                return CallRecord(self._opening, self._span, call)
        return None

    def finish(self, call: Breakdown) -> None:
        _running.discard(self._reference)
        self.snapshot = None
        record = CallRecord(self._opening, self._span, call)
        try:
            if self._app_span:
                record.child_ids = self._app_span.finish(call)
        finally:  # a span processor of the app's may raise
            for outbox in self.outboxes:
                outbox.put(record)
        if self.instruments:
            self.instruments.record(self.labels, self._span, call)
