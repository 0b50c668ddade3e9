"""Choose where a call's spans and metrics go."""

from __future__ import annotations

import os
from itertools import count
from time import perf_counter, time_ns
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .. import _process as process
from .._phases.breakdown import Breakdown
from .._wire import Request
from .app_provider import AppProvider, Finish
from .metrics import Metrics
from .tree import Opening, opening_attributes

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from .export.pipeline import Pipeline


class Trace:
    """The telemetry of one call under way."""

    def __init__(
        self,
        started_at: float,
        opening: Opening,
        span: trace.SpanContext,
        finish: Finish | None,
        metrics: Metrics,
        leads: bool,
    ) -> None:
        self.started_at = started_at
        self._opening = opening
        self._span = span
        self._finish = finish
        self._metrics = metrics
        self._leads = leads
        self._attached: tuple[Context, Any] | None = None

    def enter(self) -> None:
        """While the request is sent, let an HTTP instrumentor join our trace and not start another."""
        if self._leads:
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

    def finish(self, call: Breakdown) -> None:
        if self._finish is not None:
            self._finish(call)
        self._metrics.record(self._opening, self._span, call)


class Telemetry:
    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        service_name: str | None = None,
        endpoint: str | None = None,
        file: str | os.PathLike[str] | None = None,
    ) -> None:
        is_directed = endpoint is not None or file is not None
        self._follows_global = tracer_provider is None and not is_directed
        self._app = None if tracer_provider is None else AppProvider(tracer_provider)
        self._own: Pipeline | None = None
        if self._app_provider() is None:
            from .export.pipeline import Pipeline  # the SDK and exporters take a while to import

            self._own = Pipeline(service_name, endpoint, file)
        self._metrics = Metrics(meter_provider, service_name, endpoint)
        self._sequence = process.PerProcess(lambda: (os.urandom(8).hex(), count(1)))
        process.register(self)

    def begin(
        self,
        request: Request,
        server: tuple[str, int],
        tenant: str | None,
        resends: int = 0,
        *,
        late: float = 0.0,
    ) -> Trace:
        """Start the parent span, `late` seconds ago, as a child of the current one."""
        sink = self._app_provider() or self._own
        assert sink is not None
        operation = request.dialect.operation
        sequence_id, numbers = self._sequence.get()
        attributes = opening_attributes(request, server, tenant)
        started_at, started_ns = perf_counter() - late, time_ns() - round(late * 1e9)
        name = f"{operation} {request.model}" if request.model else operation
        opening = Opening(name, attributes, started_ns, resends, sequence_id, next(numbers))
        leads = self._app is not None and self._app.would_lead()
        return Trace(started_at, opening, *sink.begin(opening), self._metrics, leads)

    def describe(self) -> str:
        """Where spans go, in words."""
        if app := self._app_provider():
            return f"the app's {type(app.provider).__name__}"
        return self._own.describe() if self._own else "nowhere"

    def retire(self) -> None:
        """No more calls will begin: let the threads go once those under way are exported."""
        if self._own:
            self._own.retire(self)
        self._metrics.retire()

    def wake(self) -> None:
        if self._own:
            self._own.wake()

    def flush(self, deadline: float, own_only: bool) -> bool:
        results = [self._own is None or self._own.flush(deadline), self._metrics.flush(deadline)]
        if self._app and not own_only:
            results.append(self._app.flush(deadline))
        return all(results)

    def shut_down(self, deadline: float) -> None:
        self._metrics.shut_down(deadline)
        if self._own:
            self._own.shut_down(deadline)

    def _app_provider(self) -> AppProvider | None:
        if self._follows_global:
            provider = trace.get_tracer_provider()
            if not isinstance(provider, trace.ProxyTracerProvider):  # it can be set only once
                self._app, self._follows_global = AppProvider(provider), False
        return self._app
