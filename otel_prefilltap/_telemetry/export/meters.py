"""A private MeterProvider that exports over OTLP, for an app that has none.

It sends as our spans are sent. The SDK's exporter would bring a thread that takes signals, outlives a fork,
and logs every retry.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from math import inf
from uuid import uuid4

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, Resource

from ..._guard import warn_once
from ..._process import PerProcess, clock, shutdown
from ..._process.threads import start_thread
from ..._types import Attributes
from ..exclusions import suppress_instrumentation
from ..variables import read_count
from .bell import Bell
from .resource import plan_resource
from .settings import OtlpSettings, read_settings

_VARIABLES = "OTEL_EXPORTER_OTLP_METRICS_"
_DEFAULT_INTERVAL_MILLISECONDS = 60_000  # as the SDK's


def plan_meters(service_name: str | None, endpoint: str | None) -> PerProcess[OwnMeters] | None:
    """Check the settings now. The provider is started in whichever process needs one."""
    settings = read_settings("metrics", None if os.environ.get(_VARIABLES + "ENDPOINT") else endpoint)
    describe_process = plan_resource(service_name)
    return PerProcess(lambda: OwnMeters(settings, describe_process(None))) if settings else None


class OwnMeters:
    has_exit_handler = False

    def __init__(self, settings: OtlpSettings, resource: Attributes) -> None:
        self._settings = settings
        self._connect = cache(settings.load_client())
        wants_delta = os.environ.get(_VARIABLES + "TEMPORALITY_PREFERENCE", "").lower() in (
            "delta",
            "lowmemory",
        )
        is_exponential = "exponential" in os.environ.get(_VARIABLES + "DEFAULT_HISTOGRAM_AGGREGATION", "")
        self._reader = InMemoryMetricReader(
            dict.fromkeys((Counter, Histogram), AggregationTemporality.DELTA) if wants_delta else None,
            {Histogram: ExponentialBucketHistogramAggregation()} if is_exponential else None,
        )
        # Each process counts for itself, so each needs series of its own.
        own_resource = Resource(resource | {SERVICE_INSTANCE_ID: str(uuid4())})
        self.provider = MeterProvider([self._reader], own_resource, shutdown_on_exit=False)
        self._bell = Bell()
        self._is_retired = False
        self._asked_at = 0.0
        # When the last export that has ended began. Without a thread there is nothing to wait for.
        self._exported_at = 0.0 if start_thread(self._work) else inf
        shutdown.register(self)

    def start_flush(self, deadline: float) -> Callable[[], bool]:
        asked_at = self._asked_at = clock()
        self._bell.ring()
        return lambda: self._exported_at > asked_at

    def give_up(self) -> None:
        if self._exported_at < self._asked_at:
            self._fail()
            self._exported_at = inf  # an exit that follows must not wait again

    def retire(self) -> None:
        self._is_retired = True
        self._bell.ring()

    def _work(self) -> None:
        suppress_instrumentation()
        seconds = (read_count("OTEL_METRIC_EXPORT_INTERVAL", 0) or _DEFAULT_INTERVAL_MILLISECONDS) / 1000
        began_at = 0.0
        while began_at < inf:
            self._bell.wait(seconds)
            if self not in shutdown.all_exporters():  # in a forked child, since greenlets survive a fork
                return
            began_at = inf if self._is_retired else clock()
            try:
                if data := self._reader.get_metrics_data():
                    self._connect()(encode_metrics(data).SerializeToString())
            except Exception:  # the next export has these counts too
                self._fail()
            self._exported_at = began_at

    def _fail(self) -> None:
        shutdown.state.get().has_failed = True
        warn_once(f"could not export metrics to {self._settings}; see {_VARIABLES}ENDPOINT")
