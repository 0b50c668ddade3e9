import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from otel_prefilltap import flush, instrument, tenant, uninstrument
from otel_prefilltap._telemetry.labels import MAX_FREE_SETS, MAX_OVERFLOW_SETS
from tests.support.clients import MOCK_URL, PLAIN, mock_call, mock_client
from tests.support.receivers import Metrics, http_receiver
from tests.support.server import CHAT, Script, serve, token
from tests.support.spans import Spans


def measured(spans):
    """Instrument, and return what gives the data points of a metric."""

    def points(name):
        (resource,) = reader.get_metrics_data().resource_metrics
        found = [
            metric for scope in resource.scope_metrics for metric in scope.metrics if metric.name == name
        ]
        return [point for metric in found for point in metric.data.data_points]

    reader = InMemoryMetricReader()
    instrument(tracer_provider=spans.provider, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    return points


def test_unsampled_calls_are_counted_by_outcome():
    points = measured(Spans(sampler=ALWAYS_OFF))
    with tenant("acme"):
        mock_call(), mock_call(), mock_call([token()])

    labels = {"prefilltap.tenant": "acme", "gen_ai.request.model": "m"}
    labels |= {"server.address": "llm.invalid", "server.port": 80}
    assert [(point.attributes, point.value) for point in points("prefilltap.requests")] == [
        (labels | {"prefilltap.outcome": "ok"}, 2),
        (labels | {"prefilltap.outcome": "truncated"}, 1),
    ]


@pytest.mark.parametrize(
    ("headers", "waits"), [({}, {"unsplit"}), ({"server-timing": "prefill;dur=0.01"}, {"queue", "prefill"})]
)
def test_phases_add_up_to_the_span_and_an_unknown_split_is_never_prefill(headers, waits):
    spans = Spans()
    points = measured(spans)
    with serve(Script([0.01, token(), b"data: [DONE]\n\n"], headers=headers)) as server:
        PLAIN.fetch(server.chat_url)

    phases = {
        point.attributes["prefilltap.phase"]: point.sum for point in points("prefilltap.phase.duration")
    }
    assert phases.keys() - {"pool_wait", "decode"} == {"network", *waits}
    assert spans.tree().get("prefilltap.slow_reader") or sum(phases.values()) == pytest.approx(
        spans.tree().seconds(), abs=1e-6
    )


def test_labels_are_capped_and_spans_keep_the_true_tenant():
    spans, most = Spans(), MAX_FREE_SETS + MAX_OVERFLOW_SETS
    points = measured(spans)
    with mock_client() as client:
        for number in range(most + 20):
            with tenant(number):
                client.post(MOCK_URL, json={**CHAT, "model": f"m{number}"})

    series = points("prefilltap.requests")
    assert (len(series), sum(point.value for point in series)) == (most + 1, most + 20)
    assert [point.attributes["prefilltap.tenant"] for point in series].count(
        "__overflow__"
    ) == most + 1 - MAX_FREE_SETS
    assert spans.all()[-1].attributes["prefilltap.tenant"] == str(most + 19)


@pytest.mark.parametrize(
    ("variables", "paths"),
    [
        ({}, []),
        ({"OTEL_METRICS_EXPORTER": "otlp"}, ["/v1/metrics"]),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "{}/my/metrics"}, ["/my/metrics"]),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "{}/my/metrics", "OTEL_METRICS_EXPORTER": "none"}, []),
    ],
)
def test_metrics_go_over_otlp_only_when_asked_for(monkeypatch, variables, paths):
    with http_receiver() as receiver:
        for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": "{}", **variables}.items():
            monkeypatch.setenv(name, value.format(receiver.url))
        instrument()
        mock_call()
        assert flush(30)
        assert [path for message, path, _ in receiver.requests() if isinstance(message, Metrics)] == paths
        uninstrument()
