"""Histograms and a counter of every call, sampled or not."""

from __future__ import annotations

import inspect
import os
from typing import TYPE_CHECKING, Any

from opentelemetry import context, metrics, trace

from .. import _names as names
from .. import _process as process
from .._phases.breakdown import Breakdown
from .tree import Attributes, Opening

if TYPE_CHECKING:
    from .export.meters import OwnMeters

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 40, 80, 160)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5)
_LABELS = (names.TENANT, names.REQUEST_MODEL, names.SERVER_ADDRESS, names.SERVER_PORT)

# Times seven phases, these stay under the 2,000 series at which the SDK drops all labels.
MAX_SERIES = 250
MAX_OVERFLOW_SERIES = 30


class Metrics:
    """Records to a given provider; else to the global one, even if set later; else over OTLP if asked."""

    def __init__(
        self, provider: metrics.MeterProvider | None, service_name: str | None, endpoint: str | None
    ) -> None:
        self._instruments = None if provider is None else _Instruments(provider)
        self._own: process.PerProcess[tuple[OwnMeters, _Instruments]] | None = None
        if provider is None and _global_provider() is None and _asked_for():
            from .export.meters import plan_meters

            start_meters = plan_meters(service_name, endpoint)

            def start() -> tuple[OwnMeters, _Instruments]:
                meters = start_meters()
                return meters, _Instruments(meters.provider)

            self._own = process.PerProcess(start)
        self._retired = False

    def record(self, opening: Opening, span: trace.SpanContext, call: Breakdown) -> None:
        if self._instruments is None and (provider := _global_provider()):
            self._instruments = _Instruments(provider)
        if self._instruments:
            self._instruments.record(opening, span, call)
        elif self._own and not self._retired:
            self._own.get()[1].record(opening, span, call)

    def flush(self, deadline: float) -> bool:
        own = self._own and self._own.peek()
        return own[0].flush(deadline) if own else True

    def retire(self) -> None:
        self._retired = True
        if own := self._own and self._own.peek():
            own[0].retire()

    def shut_down(self, deadline: float) -> None:
        if own := self._own and self._own.peek():
            own[0].shut_down(deadline)


def _global_provider() -> metrics.MeterProvider | None:
    provider = metrics.get_meter_provider()
    return None if type(provider).__name__ == "_ProxyMeterProvider" else provider


def _asked_for() -> bool:
    """A general OTLP endpoint is not enough: Jaeger and Tempo take no metrics."""
    exporters = os.environ.get("OTEL_METRICS_EXPORTER", "").strip()
    return "otlp" in exporters if exporters else bool(os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"))


class _Instruments:
    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(names.SCOPE, names.VERSION)
        advice = "explicit_bucket_boundaries_advisory"
        takes_advice = advice in inspect.signature(meter.create_histogram).parameters  # since 1.30

        def histogram(name: str, description: str, bounds: tuple[float, ...]) -> metrics.Histogram:
            buckets: dict[str, Any] = {advice: bounds} if takes_advice else {}
            return meter.create_histogram(name, "s", description, **buckets)

        self._phases = histogram(names.PHASE_DURATION, "Time that LLM calls spent in each phase", _WAITS)
        self._ttft = histogram(names.TTFT, "Time to first token", _WAITS)
        self._tpot = histogram(names.TPOT, "Time per output token, by the server's count", _GAPS)
        self._interval = histogram(names.CHUNK_INTERVAL, "A call's mean gap between output chunks", _GAPS)
        self._requests = meter.create_counter(names.REQUESTS, "{request}", "LLM calls that ended")
        self._series: dict[tuple[Any, ...], Attributes] = {}

    def record(self, opening: Opening, span: trace.SpanContext, call: Breakdown) -> None:
        labels = self._labels(tuple(map(opening.attributes.get, _LABELS)))
        phases = call.measured
        if not call.timeline.network_seen:
            del phases[names.NETWORK]
        if call.slow_reader:
            phases.pop(names.DECODE, None)

        token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(span)))  # for exemplars
        try:
            self._requests.add(1, {**labels, names.OUTCOME: call.outcome})
            for phase, seconds in phases.items():
                self._phases.record(seconds, {**labels, names.PHASE: phase})
            for histogram, value in (
                (self._ttft, call.ttft),
                (self._tpot, call.tpot),
                (self._interval, call.chunk_interval),
            ):
                if value is not None:
                    histogram.record(value, labels)
        finally:
            context.detach(token)

    def _labels(self, values: tuple[Any, ...]) -> Attributes:
        """Past the cap the tenant gives way first, so that servers and models can still be compared."""
        series = self._series
        if values not in series and len(series) >= MAX_SERIES:
            values = (names.OVERFLOW, *values[1:])
            if values not in series and len(series) >= MAX_SERIES + MAX_OVERFLOW_SERIES:
                values = (names.OVERFLOW, names.OVERFLOW, names.OVERFLOW, None)
        if values not in series:
            series[values] = {
                key: value for key, value in zip(_LABELS, values, strict=True) if value is not None
            }
        return series[values]
