"""Choose where metrics go."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from opentelemetry import metrics

from .._process import PerProcess
from .instruments import Instruments

if TYPE_CHECKING:
    from .export.meters import OwnMeters

# A provider keeps only the first callback that is given for a gauge, and never forgets a label. So its
# instruments outlast a second `instrument()`.
_instruments: WeakKeyDictionary[metrics.MeterProvider, Instruments] = WeakKeyDictionary()


class Metrics:
    """Records to a given provider; else to the global one, even if set later; else over OTLP if asked."""

    def __init__(
        self, provider: metrics.MeterProvider | None, service_name: str | None, endpoint: str | None
    ) -> None:
        self._provider = provider
        self._own: PerProcess[OwnMeters] | None = None
        if provider is None and _global_provider() is None and _is_otlp_asked_for():
            from .export.meters import plan_meters

            self._own = plan_meters(service_name, endpoint)

    def instruments(self) -> Instruments | None:
        provider = self._provider = self._provider or _global_provider()
        if provider is None and self._own:
            provider = self._own.get().provider
        if provider is None:
            return None
        return _instruments.get(provider) or _instruments.setdefault(provider, Instruments(provider))

    def take_own(self) -> list[OwnMeters]:
        """Record no more to our own provider, and return it if this process has one."""
        own = self._own and self._own.peek()
        self._own = None
        return [own] if own else []


def _global_provider() -> metrics.MeterProvider | None:
    """Until one is set, the API gives a stand-in of its own, whose class has no public name."""
    provider = metrics.get_meter_provider()
    is_from_api = type(provider).__module__.startswith("opentelemetry.metrics")
    return None if is_from_api and not isinstance(provider, metrics.NoOpMeterProvider) else provider


def _is_otlp_asked_for() -> bool:
    """A general OTLP endpoint is not enough: Jaeger and Tempo take no metrics."""
    exporters = os.environ.get("OTEL_METRICS_EXPORTER", "").strip().lower()
    return "otlp" in exporters if exporters else bool(os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"))
