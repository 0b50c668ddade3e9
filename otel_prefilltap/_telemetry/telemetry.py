"""Choose where a call's spans and metrics go."""

from __future__ import annotations

import os
from itertools import count
from time import time_ns
from typing import TYPE_CHECKING, Any

from opentelemetry import trace

from .. import _names as names
from .._process import PerProcess, clock, exits, shutdown
from .._types import HostAndPort
from .._wire.request import Request
from .app_provider import AppProvider, AppSpan
from .metrics import Metrics
from .retries import link_attempt
from .running import Trace
from .tree import Opening, opening_attributes

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from .export.destinations import FilePath
    from .export.ids import IdSource
    from .export.outbox import Outbox


class Telemetry:
    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        service_name: str | None = None,
        endpoint: str | None = None,
        file: FilePath | None = None,
        every_call: FilePath | None = None,
    ) -> None:
        self._follows_global = tracer_provider is None and endpoint is None and file is None
        self._app = None if tracer_provider is None else AppProvider(tracer_provider)
        self._ids: IdSource | None = None
        self.outboxes = PerProcess[list["Outbox"]](list)  # of our own export
        if self._app_provider() is None or every_call is not None:
            from .export import destinations, ids, outbox, resource  # the SDK takes a while to import

            usual = destinations.find_standard_destinations() if self._follows_global else []
            named = destinations.find_destinations(
                *((None, None) if self._app else (endpoint, file)), every_call
            )
            distinct = {each.name: each for each in usual + named}.values()
            describe_process = resource.plan_resource(service_name)

            def make_outboxes() -> list[Outbox]:
                """One each, so that a collector that is down does not hold up a file."""
                attributes = describe_process(self._app and self._app.provider)
                return [outbox.Outbox(each, attributes) for each in distinct]

            self._ids = ids.IdSource()
            self.outboxes = PerProcess(make_outboxes)
        self._metrics = Metrics(meter_provider, service_name, endpoint)
        self._sequence = PerProcess(lambda: (os.urandom(8).hex(), count(1)))
        exits.export_at_exit()

    def begin(
        self,
        request: Request,
        server: HostAndPort,
        tenant: str | None,
        resends: int = 0,
        *,
        late: float = 0.0,
    ) -> Trace:
        """Start the parent span, `late` seconds ago, as a child of the current one."""
        app = self._app or self._app_provider()
        operation = request.dialect.operation
        sequence_id, numbers = self._sequence.get()
        attributes = opening_attributes(request, server, tenant)
        parent = trace.get_current_span().get_span_context()
        instruments = self._metrics.instruments()
        outboxes = self.outboxes.get()  # before the clock starts, since the first call imports
        started_at = clock() - late
        started_ns = time_ns() - round(late * 1e9)
        name = f"{operation} {request.model}" if request.model else operation
        place = {names.SEQUENCE_ID: sequence_id, names.SEQUENCE_NUMBER: next(numbers)}
        opening = Opening(name, attributes, parent, started_ns, place)

        app_span = AppSpan(app, opening) if app else None
        span = app_span.context if app_span else parent
        if self._ids and span.span_id in (0, parent.span_id):  # a provider that does nothing gives no new id
            span = self._ids.new_span(opening)
        place |= link_attempt((name, server), resends, span.span_id, started_at)
        if outboxes and (app or not span.trace_flags.sampled):
            outboxes = [each for each in outboxes if each.destination.takes_unsampled]
        return Trace(started_at, opening, span, app_span, outboxes, instruments)

    def retire(self) -> list[shutdown.Exporter]:
        """No more calls will begin. Return our own exporters, which end once those under way are exported."""
        exporters: list[Any] = [*(self.outboxes.peek() or ()), *self._metrics.take_own()]
        for exporter in exporters:
            exporter.retire()
        return exporters

    def close(self) -> None:
        """Retire, and wait for our own export as an exit would."""
        shutdown.drain(self.retire(), clock() + shutdown.EXPORT_SECONDS)

    def _app_provider(self) -> AppProvider | None:
        if self._follows_global:
            provider = trace.get_tracer_provider()
            if not isinstance(provider, trace.ProxyTracerProvider):  # it can be set only once
                self._app = AppProvider(provider)
                self._follows_global = False
        return self._app
