"""Choose where a call's spans and metrics go."""

from __future__ import annotations

import os
from itertools import count
from time import monotonic, perf_counter, time_ns
from typing import TYPE_CHECKING

from opentelemetry import trace

from .._guard import warn_once
from .._process import PerProcess, shutdown
from .._wire import Request
from .app_provider import AppProvider, AppSpan
from .metrics import Metrics
from .retries import link_attempt
from .running import Trace, running_traces
from .tree import CallRecord, Opening, opening_attributes

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from .export.losses import Loss
    from .export.outbox import Outbox
    from .export.pipeline import Pipeline

# The app's provider shows no progress, so it also gets the time that the interpreter's shutdown would take.
_EXTRA_SECONDS_FOR_APP = 0.5


class Telemetry:
    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        service_name: str | None = None,
        endpoint: str | None = None,
        file: str | os.PathLike[str] | None = None,
        every_call: str | os.PathLike[str] | None = None,
    ) -> None:
        self._follows_global = tracer_provider is None and endpoint is None and file is None
        self._app = None if tracer_provider is None else AppProvider(tracer_provider)
        self._own: Pipeline | None = None
        app = self._app_provider()
        if app is None or every_call is not None:
            from .export import destinations, pipeline  # the SDK takes a while to import

            usual = [] if app else destinations.find_destinations(endpoint, file)
            extra = [] if every_call is None else [destinations.find_every_call_destination(every_call)]
            distinct = list({each.name: each for each in usual + extra}.values())
            self._own = pipeline.Pipeline(distinct, service_name, app and app.provider, self._running_calls)
        self._metrics = Metrics(meter_provider, service_name, endpoint)
        self._sequence = PerProcess(lambda: (os.urandom(8).hex(), count(1)))
        shutdown.register(self)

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
        app, own, operation = self._app_provider(), self._own, request.dialect.operation
        sequence_id, numbers = self._sequence.get()
        attributes = opening_attributes(request, server, tenant)
        parent = trace.get_current_span().get_span_context()
        instruments = self._metrics.instruments()
        started_at, started_ns = perf_counter() - late, time_ns() - round(late * 1e9)
        name = f"{operation} {request.model}" if request.model else operation
        opening = Opening(name, attributes, parent, started_ns, resends, sequence_id, next(numbers))

        app_span = AppSpan(app, opening) if app else None
        span = app_span.context if app_span else parent
        if own and span.span_id in (0, parent.span_id):  # a provider that does nothing gives no new id
            span = own.ids.new_span(opening)
        opening.retry = link_attempt(opening, server, span.span_id, started_at)
        outboxes = own.outboxes_for_call(sampled=app is None and span.trace_flags.sampled) if own else ()
        return Trace(started_at, opening, span, app_span, outboxes, instruments)

    def describe(self) -> str:
        """Where spans go, in words."""
        app, destinations = self._app_provider(), self._own.destinations if self._own else []
        places = [f"the app's {type(app.provider).__name__}"] if app else []
        places += [each.name for each in destinations if app is None or each.takes_unsampled]
        return " and ".join(places) or "nowhere (OTEL_TRACES_EXPORTER=none)"

    def losses(self) -> list[Loss]:
        """What each destination of our own export lacks: calls that were dropped, or are still unsent."""
        return [loss for outbox in self._outboxes() if (loss := outbox.loss())]

    def retire(self) -> None:
        """No more calls will begin: let the threads go once those under way are exported."""
        for outbox in self._outboxes():
            outbox.retire()
        self._metrics.retire()

    def close(self) -> None:
        """Retire, and wait for our own export as an exit would."""
        self.retire()
        self._drain(monotonic() + shutdown.GIVE_UP_SECONDS, last_chance=False)

    def wake(self) -> None:
        for outbox in self._outboxes():
            outbox.wake()

    def flush(self, deadline: float) -> bool:
        app_flush = self._app.start_flush(deadline) if self._app else None
        flushed = [outbox.flush(deadline) for outbox in self._outboxes()]
        return all([*flushed, self._metrics.flush(deadline), app_flush is None or app_flush.wait(deadline)])

    def shut_down(self, deadline: float, *, abrupt: bool) -> None:
        app, app_deadline = self._app, deadline + _EXTRA_SECONDS_FOR_APP
        # In an ordinary exit, the app's provider shuts itself down after us.
        app_flush = app.start_flush(app_deadline) if app and abrupt and app.has_unflushed_calls else None
        self._drain(deadline, last_chance=True)
        if app_flush and not app_flush.wait(app_deadline):
            warn_once("the process ended before the app's TracerProvider had exported its last spans")

    def _drain(self, deadline: float, *, last_chance: bool) -> None:
        self._metrics.shut_down(deadline)
        for outbox in self._outboxes():
            outbox.drain(deadline, last_chance=last_chance)

    def _outboxes(self) -> list[Outbox]:
        return (self._own and self._own.outboxes.peek()) or []

    def _running_calls(self, outbox: Outbox, min_age: float) -> list[CallRecord]:
        """Through this method an outbox keeps us alive, and so flushed, for as long as its thread runs."""
        before = perf_counter() - min_age
        traces = [each for each in running_traces() if each.started_at <= before and outbox in each.outboxes]
        return [record for each in traces if (record := each.record_so_far())]

    def _app_provider(self) -> AppProvider | None:
        if self._follows_global:
            provider = trace.get_tracer_provider()
            if not isinstance(provider, trace.ProxyTracerProvider):  # it can be set only once
                self._app, self._follows_global = AppProvider(provider), False
                if self._own and hasattr(provider, "resource"):
                    self._own.use_resource_of(provider)
        return self._app
