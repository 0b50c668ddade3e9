"""A private MeterProvider that exports over OTLP, for an app that has none."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import current_thread
from time import monotonic
from typing import Any
from uuid import uuid4

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExportResult, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, Resource

from ..._guard import warn_once
from ..._process.threads import THREAD_NAME, Background, without_blocking_greenlets
from .resource import process_resource
from .settings import OtlpSettings, read_settings


def plan_meters(service_name: str | None, endpoint: str | None) -> Callable[[], OwnMeters]:
    """Check the settings now, and return what starts the provider in whichever process needs one."""
    has_own_endpoint = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")
    settings = read_settings("metrics", None if has_own_endpoint else endpoint)
    make_exporter, resource = _import_exporter(settings), process_resource(service_name)
    return lambda: OwnMeters(settings, make_exporter(), resource.get())


class OwnMeters:
    def __init__(self, settings: OtlpSettings, exporter: Any, resource: dict[str, Any]) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._healthy = True
        self._deadline = float("inf")
        self._closing: Background | None = None
        self._send, exporter.export = exporter.export, self._export
        self.provider = MeterProvider(
            [PeriodicExportingMetricReader(exporter)],
            # Each process counts for itself, so each needs series of its own.
            Resource(resource | {SERVICE_INSTANCE_ID: str(uuid4())}),
            shutdown_on_exit=False,
        )

    def flush(self, deadline: float) -> bool:
        return (self._closing or Background(self.provider.force_flush)).wait(deadline) and self._healthy

    def retire(self) -> None:
        self._closing = self._closing or Background(self.provider.shutdown)

    def shut_down(self, deadline: float) -> None:
        deadline = self._deadline = min(deadline, self._deadline)  # a second wait must not add to the first
        if self._closing:
            self._closing.wait(deadline)
            return
        with suppress(Exception):  # it raises when the time is up; a failed export has been logged
            self.provider.shutdown(max(1.0, (deadline - monotonic()) * 1000))

    def _export(self, *args: Any, **kwargs: Any) -> MetricExportResult:
        # The SDK restarts this reader in a forked child, with the parent's counts.
        if os.getpid() != self._pid:
            return MetricExportResult.SUCCESS

        def send() -> MetricExportResult:
            current_thread().name = THREAD_NAME
            return MetricExportResult(self._send(*args, **kwargs))

        try:
            result = without_blocking_greenlets(send) if self._settings.is_grpc else send()
        except Exception:  # older exporters raise, and the SDK would log the URL each time
            result = MetricExportResult.FAILURE
        self._healthy = result is MetricExportResult.SUCCESS
        if not self._healthy:
            warn_once(
                f"could not export metrics to {self._settings}; see OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"
            )
        return result


def _import_exporter(settings: OtlpSettings) -> Callable[[], Any]:
    """The exporter reads the other variables itself: headers, certificates and timeout."""
    make: Callable[..., Any]
    if settings.is_grpc:
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as over_grpc

        from .senders.grpc import COMPRESSIONS

        # Left to itself, it would refuse the standard value `none`.
        make = partial(over_grpc.OTLPMetricExporter, compression=COMPRESSIONS[settings.compression])
    else:
        from opentelemetry.exporter.otlp.proto.http import metric_exporter as over_http

        make = over_http.OTLPMetricExporter
    for name in list(logging.Logger.manager.loggerDict):
        if name.startswith("opentelemetry.exporter."):
            logging.getLogger(name).addFilter(_is_from_the_app)
    return partial(make, endpoint=settings.url)


def _is_from_the_app(record: logging.LogRecord) -> bool:
    """Exporters log every retry. On our threads that is dropped, and we log the result once."""
    return current_thread().name != THREAD_NAME
