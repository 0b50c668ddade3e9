"""A bad option raises at once, in clear words; and the standard switches are obeyed."""

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

import otel_prefilltap
from otel_prefilltap import AsyncTapTransport, TapTransport, TenantMiddleware, flush, instrument
from tests.support.apps import PATIENT_PRELUDE, run_app
from tests.support.clients import MOCK_URL, PLAIN, mock_call
from tests.support.receivers import http_receiver, read_file, values
from tests.support.server import CHAT, REPLY, Script, serve
from tests.support.spans import Spans


async def coroutine_function(request):
    return "acme"


@pytest.mark.parametrize("begin", [instrument, TapTransport, AsyncTapTransport])
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"endpoint": "otel.invalid:4318"}, ValueError, "endpoint must be an http or https URL"),
        ({"endpoint": ""}, ValueError, "endpoint must be"),
        ({"endpoint": "http://"}, ValueError, "endpoint must be"),
        ({"endpoint": "http://me:secret@otel.invalid:port"}, ValueError, "endpoint must be"),
        ({"endpoint": "http://[::1"}, ValueError, "endpoint must be"),
        ({"endpoint": "http://otel invalid"}, ValueError, "endpoint must be"),
        ({"endpoint": 4318}, TypeError, "endpoint must be a URL"),
        ({"file": "no/such/folder.jsonl"}, FileNotFoundError, "cannot append spans.*folder.jsonl"),
        ({"file": "."}, OSError, "cannot append spans"),
        ({"file": True}, TypeError, "file must be a path"),
        ({"tracer_provider": "global"}, TypeError, "tracer_provider must be"),
        ({"tracer_provider": TracerProvider}, TypeError, "tracer_provider must be"),
        ({"meter_provider": object()}, TypeError, "meter_provider must be"),
        ({"tenant_header": "x tenant"}, ValueError, "name of a header"),
        ({"tenant_header": "Authorization"}, ValueError, "credential"),
        ({"tenant_header": "x-goog-api-key"}, ValueError, "credential"),
        ({"tenant_header": "x-auth-token"}, ValueError, "credential"),
        ({"replica_header": "set-cookie"}, ValueError, "replica_header.*credential"),
        ({"every_call": "localhost:4318"}, ValueError, "every_call must be an http or https URL"),
        ({"every_call": "ftp://me:secret@otel.invalid"}, ValueError, "every_call must be an http"),
        ({"every_call": "no/such/folder.jsonl"}, FileNotFoundError, "cannot append spans"),
        ({"tenant_from": "acme"}, TypeError, "tenant_from must be"),
        ({"tenant_from": coroutine_function}, TypeError, "plain function"),
        ({"propagate": "no"}, TypeError, "True or False"),
        ({"end_point": "x"}, TypeError, "unknown option 'end_point'.*endpoint"),
    ],
)
def test_a_bad_option_raises_and_changes_nothing(spans, begin, options, error, words):
    with pytest.raises(error, match=words) as raised:
        begin(**options)
    mock_call()

    assert "secret" not in str(raised.value)
    assert len(spans.trees()) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "ftp://otel.invalid"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "/v1/traces"),
        ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "nonsense"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "thrift"),
        ("OTEL_TRACES_EXPORTER", "jeager"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "lots"),
        ("OTEL_PYTHON_EXCLUDED_URLS", "(unclosed"),
        ("OTEL_PYTHON_PREFILLTAP_FILE", "no/such/folder.jsonl"),
        ("OTEL_PYTHON_PREFILLTAP_TENANT_HEADER", "authorization"),
    ],
)
def test_a_bad_variable_is_named_in_a_warning_and_tracing_goes_on(monkeypatch, tmp_path, told, name, value):
    with http_receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        monkeypatch.setenv(name, value)
        instrument(every_call=tmp_path / "calls.jsonl")
        mock_call()
        assert flush(30)

    (warning,) = told()
    assert name in warning
    assert len(read_file(tmp_path / "calls.jsonl").calls()) == 1
    names_no_receiver = name.endswith(("OTLP_ENDPOINT", "TRACES_ENDPOINT", "TRACES_EXPORTER"))
    assert len(receiver.calls()) == (not names_no_receiver)


CREDENTIALS = """cookie ocp-apim-subscription-key x-amz-security-token X-Auth-Token x-access-token apikey
    x_api_key cf-access-client-secret cf-access-jwt-assertion x-session-id helicone-auth x-password
    private-token x-amzn-oidc-data x-hub-signature-256 x-tenant-token x-user-api-key"""


@pytest.mark.parametrize("header", CREDENTIALS.split())
def test_a_credential_is_not_taken_for_a_tenant(header):
    with pytest.raises(ValueError, match="credential"):
        TenantMiddleware(None, header=header)


@pytest.mark.parametrize(
    "header",
    ["x-org", "x-auth-request-user", "x-keycloak-realm", "x-author", "x-auth-tenant-id", "x-key-alias"],
)
def test_a_header_that_names_someone_is_taken(header):
    spans = Spans()
    instrument(tracer_provider=spans.provider, tenant_header=header)
    mock_call(headers={header: "acme"})

    assert spans.tree()["prefilltap.tenant"] == "acme"


def test_each_text_option_has_a_variable_and_the_option_wins(monkeypatch, tmp_path):
    with http_receiver() as receiver, serve(Script(headers={"x-pod": "b"})) as server:
        variables = {"ENDPOINT": receiver.url, "FILE": "a.jsonl", "EVERY_CALL": "b.jsonl"}
        variables |= {"SERVICE_NAME": "shop", "TENANT_HEADER": "x-org", "REPLICA_HEADER": "x-pod"}
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_PYTHON_PREFILLTAP_{name}", value)
        monkeypatch.chdir(tmp_path)
        instrument(file="given.jsonl")
        PLAIN.fetch(server.chat_url, {"json": CHAT, "headers": {"x-org": "acme"}})
        assert flush(30)

    assert (
        receiver.tenants() == read_file("b.jsonl").tenants() == read_file("given.jsonl").tenants() == ["acme"]
    )
    assert receiver.resources()[0]["service.name"] == "shop"
    assert values(receiver.calls()[0])["prefilltap.replica"] == "b"
    assert not (tmp_path / "a.jsonl").exists()


@pytest.mark.parametrize("flags", [0, 1, 2, 3])
def test_propagate_keeps_the_callers_flags(tmp_path, flags):
    instrument(file=tmp_path / "traces.jsonl", propagate=True)
    caller = trace.SpanContext(0xABC, 0xDEF, True, trace.TraceFlags(flags))
    with serve() as server, trace.use_span(trace.NonRecordingSpan(caller)):
        PLAIN.fetch(server.chat_url)

    assert dict(server.requests[0].headers)["traceparent"].endswith(f"-{flags:02x}")


RENAMING = """
from opentelemetry import context, metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import export
del context._SUPPRESS_INSTRUMENTATION_KEY
type(metrics.get_meter_provider()).__name__ = "_Renamed"
"""


def test_a_release_that_renames_private_names_still_exports(tmp_path):
    code = """
        instrument(file="traces.jsonl")
        call()
        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        call()
        assert "prefilltap.requests" in reader.get_metrics_data().to_json()
        """
    result = run_app(tmp_path, code, prelude=RENAMING + PATIENT_PRELUDE)

    assert read_file(tmp_path / "traces.jsonl").tenants() == ["acme"] * 2
    assert result.stderr == ""


def test_every_public_name_exists():
    assert all(callable(getattr(otel_prefilltap, name)) for name in otel_prefilltap.__all__)
    assert not hasattr(otel_prefilltap, "instrumnet")


def test_a_disabled_sdk_patches_nothing_and_makes_no_file(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "True")
    method = vars(PLAIN.package.Client)["_send_single_request"]
    instrument(file=tmp_path / "traces.jsonl")
    response = PLAIN.fetch(MOCK_URL, transport=TapTransport(PLAIN.mock(), file=tmp_path / "traces.jsonl"))

    assert response.content == b"".join(REPLY)
    assert vars(PLAIN.package.Client)["_send_single_request"] is method
    assert flush()
    assert not list(tmp_path.iterdir())


def test_unsampled_calls_and_a_provider_that_does_nothing_are_harmless():
    spans = Spans(sampler=ALWAYS_OFF)
    for provider in (spans.provider, trace.NoOpTracerProvider()):
        instrument(tracer_provider=provider, propagate=True)
        assert mock_call().content == b"".join(REPLY)
        assert flush()

    assert spans.all() == ()


def test_a_ratio_keeps_whole_trees_and_numbers_every_call(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    instrument(file=tmp_path / "traces.jsonl")
    for _ in range(200):
        mock_call()
    assert flush(30)

    numbers = [
        values(call)["prefilltap.sequence.number"] for call in read_file(tmp_path / "traces.jsonl").calls()
    ]
    assert 15 < len(numbers) < 90
    assert max(numbers) > 120


@pytest.mark.parametrize("sampled", [True, False])
def test_the_callers_sampling_decision_is_followed(tmp_path, sampled):
    state = trace.TraceState([("vendor", "1")])
    caller = trace.SpanContext(0xABC, 0xDEF, True, trace.TraceFlags(sampled), state)
    instrument(file=tmp_path / "traces.jsonl")
    with trace.use_span(trace.NonRecordingSpan(caller)):
        mock_call()
    assert flush(30)

    calls = read_file(tmp_path / "traces.jsonl").calls()
    assert [(int(call.trace_id.hex(), 16), call.trace_state) for call in calls] == [
        (0xABC, "vendor=1")
    ] * sampled


def test_suppressed_instrumentation_is_obeyed(spans):
    token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
    mock_call()
    context.detach(token)
    assert spans.all() == ()

    mock_call()
    assert len(spans.trees()) == 1


@pytest.mark.parametrize(
    ("variables", "traced"),
    [
        ({"OTEL_PYTHON_EXCLUDED_URLS": r"a\.invalid, /private/"}, ["b.invalid"]),
        (
            {"OTEL_PYTHON_EXCLUDED_URLS": "invalid", "OTEL_PYTHON_PREFILLTAP_EXCLUDED_URLS": "//[bc]"},
            ["a.invalid"],
        ),
        ({"OTEL_PYTHON_EXCLUDED_URLS": " , "}, ["a.invalid", "b.invalid", "c.invalid"]),
    ],
)
def test_excluded_urls_are_not_traced(monkeypatch, variables, traced):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    spans = Spans()
    instrument(tracer_provider=spans.provider)
    for base in ("a.invalid", "b.invalid", "c.invalid/private"):
        mock_call(url=f"http://{base}/v1/chat/completions")

    assert [tree["server.address"] for tree in spans.trees()] == traced


def test_propagate_sends_our_span_and_no_baggage(flavour):
    spans = Spans()
    instrument(tracer_provider=spans.provider, propagate=True)
    token = context.attach(baggage.set_baggage("tenant.id", "acme"))
    with serve() as server:
        response = flavour.fetch(server.chat_url)
    context.detach(token)

    ours, headers = spans.tree().parent.context, dict(server.requests[0].headers)
    assert headers["traceparent"].startswith(f"00-{ours.trace_id:032x}-{ours.span_id:016x}-")
    assert "acme" not in str(headers)
    assert "traceparent" not in response.request.headers
