"""The telemetry of the calls that are under way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol
from weakref import ref

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._phases.breakdown import Breakdown
from .._phases.timeline import Timeline
from .._process import PerProcess, shutdown
from .._process.threads import is_uwsgi_master
from .tree import CallRecord, Opening

if TYPE_CHECKING:
    from .app_provider import AppSpan
    from .export.outbox import Outbox
    from .instruments import Instruments

_running = PerProcess[set["ref[Trace]"]](set)  # unlike a WeakSet, it can be copied without a lock


def running_traces() -> list[Trace]:
    return [each for reference in _running.get().copy() if (each := reference())]


class Followed(Protocol):
    timeline: Timeline

    def snapshot(self) -> Breakdown | None: ...


class Trace:
    """One call's telemetry. Whoever follows the call sets `call`, and calls `finish` once."""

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
        self.call: Followed | None = None
        self.outboxes = outboxes
        self.instruments = instruments
        self.labels = instruments.labels.for_call(opening.attributes) if instruments else {}
        self._opening = opening
        self._span = span
        self._app_span = app_span
        self._attached: tuple[Context, Any] | None = None
        self._running = _running.get()
        self._reference = ref(self, self._running.discard)
        self._running.add(self._reference)
        for outbox in outboxes:
            outbox.start()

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

    def has_first_token(self) -> bool:
        call = self.call
        return bool(call and call.timeline.first_token_at)

    def record_so_far(self) -> CallRecord | None:
        """For another thread. None if the call has ended."""
        so_far = call.snapshot() if (call := self.call) else None
        return CallRecord(self._opening, self._span, so_far) if so_far else None

    def finish(self, call: Breakdown) -> None:
        self._running.discard(self._reference)
        self.call = None
        record = CallRecord(self._opening, self._span, call)
        try:
            if self._app_span:
                record.span_ids = self._app_span.finish(call)
        finally:  # a span processor of the app's may raise
            for outbox in self.outboxes:
                outbox.put(record)
        if self.instruments:
            self.instruments.record(self.labels, self._span, call)
        # Nothing would export it later, if an exit handler of the app's made it after ours had run.
        if shutdown.state.get().has_exited or is_uwsgi_master():
            shutdown.export_the_rest(end_open_calls=False)
