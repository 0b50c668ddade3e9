"""A private MeterProvider that exports over OTLP, for an app that has none."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from threading import Thread, current_thread
from time import monotonic
from typing import Any
from uuid import uuid4

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExportResult, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, Resource

from ..._guard import warn_once
from .otlp import THREAD_NAME, Target, find_target, process_resource


def plan_meters(service_name: str | None, endpoint: str | None) -> Callable[[], OwnMeters]:
    """Check the settings now, and return what starts the provider in whichever process needs one."""
    has_own_endpoint = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")
    target = find_target("metrics", None if has_own_endpoint else endpoint)
    resource = process_resource(service_name)
    return lambda: OwnMeters(target, resource.get())


class OwnMeters:
    def __init__(self, target: Target, resource: Resource) -> None:
        self._target = target
        self._pid = os.getpid()
        self._healthy = True
        self._closing: Thread | None = None
        exporter = target.exporter()
        self._send, exporter.export = exporter.export, self._export
        # Each process counts for itself, so each needs series of its own.
        resource = resource.merge(Resource({SERVICE_INSTANCE_ID: str(uuid4())}))
        self.provider = MeterProvider(
            [PeriodicExportingMetricReader(exporter)], resource, shutdown_on_exit=False
        )

    def flush(self, deadline: float) -> bool:
        thread = self._closing or _in_background(self.provider.force_flush)
        thread.join(max(0.0, deadline - monotonic()))
        return self._healthy and not thread.is_alive()

    def retire(self) -> None:
        self._closing = self._closing or _in_background(self.provider.shutdown)

    def shut_down(self, deadline: float) -> None:
        if self._closing:
            self.flush(deadline)
            return
        with suppress(Exception):  # it raises when the time is up; a failed export has been told of
            self.provider.shutdown(max(1.0, (deadline - monotonic()) * 1000))

    def _export(self, *args: Any, **kwargs: Any) -> MetricExportResult:
        # The SDK restarts this reader in a forked child, with the parent's counts.
        if os.getpid() != self._pid:
            return MetricExportResult.SUCCESS
        current_thread().name = THREAD_NAME
        try:
            result: MetricExportResult = self._send(*args, **kwargs)
        except Exception:  # older exporters raise, and the SDK would log the URL each time
            result = MetricExportResult.FAILURE
        self._healthy = result is MetricExportResult.SUCCESS
        if not self._healthy:
            warn_once(f"could not export metrics to {self._target}; see OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")
        return result


def _in_background(work: Callable[[], object]) -> Thread:
    def run() -> None:
        with suppress(Exception):
            work()

    thread = Thread(target=run, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread
