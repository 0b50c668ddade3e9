"""What the dashboard and the alerts in examples/stack need of our histograms."""

import re
from pathlib import Path

import httpx
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from otel_prefilltap import instrument
from otel_prefilltap._cli.options import TTFT_PRESETS
from tests.support.server import CHAT, DONE, FINISH, Script, paced, serve, usage
from tests.support.spans import Spans

ALERTS = Path(__file__).parents[2] / "examples/stack/alerts.yaml"


@pytest.fixture
def one_call():
    """Its span, and a data point of each histogram."""
    spans, reader = Spans(), InMemoryMetricReader()
    instrument(tracer_provider=spans.provider, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    with serve(Script([*paced(3, 0.02), FINISH, usage(), DONE])) as server:
        httpx.post(server.chat_url, json=CHAT, trust_env=False)
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    return spans.tree().parent, {it.name: it.data.data_points[0] for it in metrics if it.unit == "s"}


def test_an_exemplar_opens_the_calls_span(one_call):
    span, points = one_call
    exemplars = {(it.trace_id, it.span_id) for it in points["prefilltap.ttft"].exemplars}

    assert exemplars == {(span.context.trace_id, span.context.span_id)}


def test_the_slo_presets_and_the_alerts_thresholds_are_bucket_bounds(one_call):
    bounds = {name: point.explicit_bounds for name, point in one_call[1].items()}
    thresholds = dict(re.findall(r"prefilltap_(\w+)_seconds_bucket.*> ([\d.]+)", ALERTS.read_text()))

    assert set(TTFT_PRESETS.values()) <= set(bounds["prefilltap.ttft"])
    assert len(thresholds) == 3
    for name, seconds in thresholds.items():
        assert float(seconds) in bounds[f"prefilltap.{name}"]
