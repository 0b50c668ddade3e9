"""Where spans go, and what happens when they cannot."""

import json
import random
import re
import ssl
import tempfile
import threading

import pytest
import trustme
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from otel_prefilltap import flush, instrument, tenant, uninstrument
from otel_prefilltap._tap.clients import hook
from tests.support.apps import run_app
from tests.support.clients import mock_call
from tests.support.receivers import ACCEPT, Metrics, grpc_receiver, http_receiver, read_file, values
from tests.support.server import DONE, Script, event, token
from tests.support.spans import Spans

PATIENCE = 30


@pytest.fixture
def otel(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", value)

    return set_variables


@pytest.fixture
def receiver():
    with http_receiver() as receiver:
        yield receiver


def destinations():
    return " ".join(outbox.destination.name for outbox in hook.tap.telemetry.outboxes.get())


def export_one(**options):
    instrument(**options)
    mock_call()
    assert flush(PATIENCE)


@pytest.mark.parametrize("ending", ["", "/", "/v1/traces", "/v1/traces/"])
def test_an_endpoint_works_with_or_without_its_path(receiver, ending):
    export_one(endpoint=receiver.url + "/otlp" + ending, service_name="shop")

    assert [path for _, path, _ in receiver.requests()] == ["/otlp/v1/traces"]
    assert len(receiver.calls()) == 1
    assert receiver.resources()[0]["service.name"] == "shop"


def test_otlp_a_file_and_an_apps_provider_get_the_same_tree(receiver, tmp_path):
    def calls():
        with tenant("é漢"), app.provider.get_tracer("app").start_as_current_span("job") as job:
            mock_call(json={"model": "m", "stream": True, "temperature": 0.5, "seed": -3})
            mock_call([token(), event(error={"code": "busy"}), DONE])
        assert flush(PATIENCE)
        return job.get_span_context()

    app = Spans()
    instrument(endpoint=receiver.url, file=tmp_path / "traces.jsonl")
    job = calls()
    assert len(app.all()) == 1
    instrument(tracer_provider=app.provider)
    calls()

    in_file = read_file(tmp_path / "traces.jsonl")
    for sent, written in zip(receiver.spans(), in_file.spans(), strict=True):
        if hasattr(sent, "flags"):  # since OTLP 1.1
            sent.flags = written.flags = 0
        sent.status.SetInParent(), written.status.SetInParent()
        assert sent == written
    for sent, tree in zip(receiver.calls(), app.trees(), strict=True):
        assert (sent.name, sent.status.code) == (tree.parent.name, tree.parent.status.status_code.value)
        assert (sent.trace_id, sent.parent_span_id) == (
            job.trace_id.to_bytes(16, "big"),
            job.span_id.to_bytes(8, "big"),
        )
        ours, theirs = values(sent), tree.parent.attributes
        for name in [name for name in theirs if re.match(r"gen_ai.(request|usage)|http|error|server", name)]:
            assert (ours[name], type(ours[name])) == (theirs[name], type(theirs[name]))
        assert ours["prefilltap.tenant"] == "é漢"


def test_a_given_provider_beats_an_endpoint_which_beats_the_global_provider(receiver, monkeypatch):
    given, everyones = Spans(), Spans()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", everyones.provider)
    counts = []
    for options in (
        {"tracer_provider": given.provider, "endpoint": receiver.url},
        {"endpoint": receiver.url},
        {},
    ):
        export_one(**options)
        counts.append((len(given.trees()), len(receiver.calls()), len(everyones.trees())))

    assert counts == [(1, 0, 0), (1, 1, 0), (1, 1, 1)]


def test_a_file_alone_sends_nothing_whatever_the_variables_say(receiver, otel, tmp_path):
    otel(EXPORTER_OTLP_ENDPOINT=receiver.url)
    export_one(file=tmp_path / "traces.jsonl")

    assert (len(read_file(tmp_path / "traces.jsonl").calls()), receiver.requests()) == (1, [])
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@pytest.mark.parametrize(
    ("variables", "options", "destination"),
    [
        ({}, {}, "http://localhost:4318/v1/traces"),
        ({"EXPORTER_OTLP_PROTOCOL": "grpc"}, {}, "http://localhost:4317"),
        ({}, {"endpoint": "http://otel.invalid:4317"}, "http://otel.invalid:4317"),
        ({"EXPORTER_OTLP_ENDPOINT": "otel.invalid:4317"}, {}, "otel.invalid:4317"),
        (
            {"EXPORTER_OTLP_PROTOCOL": "grpc", "EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            {"endpoint": "http://otel.invalid:4317"},
            "http://otel.invalid:4317/v1/traces",
        ),
        ({}, {"endpoint": "https://me:secret@otel.invalid?key=secret"}, "https://otel.invalid/v1/traces"),
        ({"EXPORTER_OTLP_ENDPOINT": "dns:///otel.invalid:4317"}, {}, "dns:///otel.invalid:4317"),
        ({"TRACES_EXPORTER": "none"}, {}, ""),
    ],
)
def test_defaults_and_port_4317_choose_the_protocol(otel, variables, options, destination):
    otel(**variables)
    instrument(**options)  # no call is made, so nothing is sent

    assert destinations() == destination


def test_the_standard_variables_configure_http(receiver, otel):
    otel(
        EXPORTER_OTLP_ENDPOINT=receiver.url + "/unused",
        EXPORTER_OTLP_TRACES_ENDPOINT=receiver.url + "/exact",
        EXPORTER_OTLP_HEADERS="authorization=Bearer%20abc",
        EXPORTER_OTLP_COMPRESSION="gzip",
        SERVICE_NAME="shop",
        RESOURCE_ATTRIBUTES="deployment.environment.name=test",
    )
    export_one()

    ((_, path, headers),) = receiver.requests()
    assert (path, headers["authorization"], headers["content-encoding"]) == ("/exact", "Bearer abc", "gzip")
    assert {"service.name": "shop", "deployment.environment.name": "test"}.items() <= receiver.resources()[
        0
    ].items()
    assert len(receiver.calls()) == 1


def test_the_standard_variables_configure_grpc(otel):
    with grpc_receiver() as receiver:
        otel(
            EXPORTER_OTLP_ENDPOINT=receiver.url,
            EXPORTER_OTLP_PROTOCOL="grpc",
            EXPORTER_OTLP_HEADERS="x-team=a",
            METRICS_EXPORTER="OTLP",
            EXPORTER_OTLP_COMPRESSION="none",
        )
        export_one()
        uninstrument()

    assert len(receiver.calls()) == 1
    assert receiver.messages(Metrics)
    assert {headers["x-team"] for _, _, headers in receiver.requests()} == {"a"}


@pytest.mark.parametrize("target", ["dns:///127.0.0.1:{port}", "grpc://127.0.0.1:{port}", "unix://{socket}"])
@pytest.mark.parametrize("protocol", ["grpc", ""])
def test_grpc_targets_are_taken_as_by_the_sdk(otel, target, protocol):
    with tempfile.TemporaryDirectory() as folder, grpc_receiver(socket=f"{folder}/otlp") as receiver:
        endpoint = target.format(port=receiver.url.rpartition(":")[2], socket=f"{folder}/otlp")
        otel(EXPORTER_OTLP_ENDPOINT=endpoint, EXPORTER_OTLP_PROTOCOL=protocol, EXPORTER_OTLP_INSECURE="true")
        export_one()

    assert len(receiver.calls()) == 1


def test_own_metrics_follow_the_preference_for_deltas(receiver, otel):
    otel(METRICS_EXPORTER="otlp", EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE="Delta")
    export_one(endpoint=receiver.url)
    mock_call()
    assert flush(PATIENCE)

    sent = [message.resource_metrics[0].scope_metrics[0].metrics for message in receiver.messages(Metrics)]
    counters = [each for metrics in sent for each in metrics if each.name == "prefilltap.requests"]
    assert [counter.sum.data_points[0].as_int for counter in counters] == [1, 1]


def test_a_collector_behind_tls_is_trusted_by_the_standard_variable(otel, tmp_path, monkeypatch):
    for overriding in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(overriding, raising=False)
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    otel(EXPORTER_OTLP_CERTIFICATE=str(tmp_path / "ca.pem"))
    with http_receiver(tls=tls) as receiver:
        export_one(endpoint=receiver.url)

    assert len(receiver.calls()) == 1


@pytest.mark.parametrize(("exporters", "sent"), [("none", 0), ("otlp", 1), (" console, OTLP", 1)])
def test_the_exporters_are_those_named(receiver, otel, exporters, sent):
    otel(EXPORTER_OTLP_ENDPOINT=receiver.url, TRACES_EXPORTER=exporters)
    export_one()

    assert len(receiver.calls()) == sent
    assert ("console" in destinations()) == ("console" in exporters)


def test_another_exporter_gets_the_same_spans(receiver, tmp_path):
    variables = {"OTEL_TRACES_EXPORTER": "console,otlp", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    printed = run_app(tmp_path, "instrument(); call()", **variables).stdout

    spans = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert [(it["name"], it["context"]["span_id"], it["parent_id"] or "0x") for it in spans] == [
        (it.name, f"0x{it.span_id.hex()}", f"0x{it.parent_span_id.hex()}") for it in receiver.spans()
    ]
    assert spans[0]["attributes"] == json.loads(json.dumps(values(receiver.spans()[0])))


def test_spans_leave_without_a_flush(otel):
    otel(BSP_SCHEDULE_DELAY="10")
    with http_receiver(ACCEPT) as receiver:
        instrument(endpoint=receiver.url)
        mock_call()
        for _ in range(PATIENCE * 100):
            if receiver.requests() or threading.Event().wait(0.01):
                break

    assert len(receiver.calls()) == 1


def test_uninstrument_exports_what_has_ended(tmp_path):
    instrument(file=tmp_path / "traces.jsonl")
    mock_call()
    uninstrument()

    assert len(read_file(tmp_path / "traces.jsonl").calls()) == 1


def test_a_refusal_fails_the_flush_and_is_logged_with_its_total_and_no_secret(told, otel):
    otel(BSP_SCHEDULE_DELAY="60000")
    refusal = Script([b"secret"], status=401)
    with http_receiver(refusal, refusal, ACCEPT) as receiver:
        instrument(endpoint=receiver.url.replace("//", "//me:secret@") + "?key=secret")
        results = []
        for _ in range(3):
            mock_call(), mock_call()
            results.append(flush(PATIENCE))

    assert results == [False, False, True]
    (line,) = told()
    assert f"{receiver.url}/v1/traces" in line
    assert "2 call(s)" in line
    assert "secret" not in line
    uninstrument()
    assert "4 call(s)" in told()[-1]
    assert "(HTTP 401). Check the credentials" in told()[-1]


def test_a_silent_collector_delays_no_call_and_a_full_queue_drops_whole_trees(otel, told, tmp_path):
    otel(BSP_MAX_QUEUE_SIZE="50", BSP_SCHEDULE_DELAY="60000", EXPORTER_OTLP_TIMEOUT="600")
    speak = threading.Event()
    with http_receiver(Script([], headers=ACCEPT.headers, before_headers=[speak])) as receiver:
        instrument(endpoint=receiver.url)
        mock_call()
        while not receiver.requests():
            assert not flush(0.01)
        for _ in range(40):
            mock_call()
        speak.set()
        assert not flush(PATIENCE)

    assert len(receiver.calls()) == 10
    (line,) = told()
    assert "the queue was full" in line
    assert "31 call(s)" in line


def test_a_silent_collector_does_not_hold_up_the_file(tmp_path):
    speak, path = threading.Event(), tmp_path / "traces.jsonl"
    with http_receiver(Script([], headers=ACCEPT.headers, before_headers=[speak])) as receiver:
        instrument(endpoint=receiver.url, file=path)
        mock_call()
        while not path.read_bytes().endswith(b"\n"):
            assert not flush(0.01)
        speak.set()
        assert flush(PATIENCE)

    assert len(read_file(path).calls()) == 1


def test_a_file_is_appended_to_after_an_incomplete_line_and_may_be_rotated(tmp_path):
    path = tmp_path / "traces.jsonl"
    path.write_text('{"resourceSpans": [{"res')
    export_one(file=path)
    incomplete, whole = path.read_text().splitlines()
    path.unlink()
    mock_call()
    assert flush(PATIENCE)

    assert (incomplete, whole[-2:]) == ('{"resourceSpans": [{"res', "]}")
    assert len(read_file(path).calls()) == 1


def test_a_relative_file_stays_put_when_the_app_changes_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    instrument(file="traces.jsonl")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    mock_call()

    assert flush(float("inf"))
    assert len(read_file(tmp_path / "traces.jsonl").calls()) == 1


def test_flush_reaches_the_apps_batch_processor():
    spans, provider = Spans(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(spans.exporter, schedule_delay_millis=600_000))
    export_one(tracer_provider=provider)
    assert len(spans.trees()) == 1

    provider.shutdown()
    assert flush(float("inf"))


def test_ids_do_not_come_from_the_generator_that_the_app_seeded(tmp_path):
    instrument(file=tmp_path / "traces.jsonl")
    for _ in range(2):
        random.seed(1)
        mock_call()
        assert random.random() == random.Random(1).random()

    assert flush(PATIENCE)
    assert len({call.trace_id for call in read_file(tmp_path / "traces.jsonl").calls()}) == 2
