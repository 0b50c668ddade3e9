"""What a report needs of a fleet: the calls that are not sampled, and those that are still running."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from otel_prefilltap import flush, instrument, tenant
from tests.support.apps import run_app, wait_until
from tests.support.clients import MOCK_URL, mock_call, mock_client
from tests.support.receivers import http_receiver, read_file, values
from tests.support.server import CHAT
from tests.support.spans import Spans


def ids(received):
    return {(int(span.trace_id.hex(), 16), int(span.span_id.hex(), 16)) for span in received.spans()}


def make_calls(count):
    for _ in range(count):
        mock_call()
    assert flush(30)


def test_it_gets_all_that_the_apps_provider_samples_from_with_the_same_ids(tmp_path):
    app = Spans(sampler=TraceIdRatioBased(0.3), resource=Resource({"service.name": "shop"}))
    instrument(tracer_provider=app.provider, every_call=tmp_path / "calls.jsonl")
    make_calls(60)

    everything = read_file(tmp_path / "calls.jsonl")
    assert 0 < len(app.trees()) < len(everything.calls()) == 60
    assert {(span.context.trace_id, span.context.span_id) for span in app.all()} < ids(everything)
    assert everything.resources()[0]["service.name"] == "shop"


def test_a_url_gets_all_that_our_own_export_samples_from(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.3")
    with http_receiver() as receiver:
        instrument(file=tmp_path / "sample.jsonl", every_call=receiver.url)
        make_calls(60)

    assert len(receiver.calls()) == 60
    assert set() < ids(read_file(tmp_path / "sample.jsonl")) < ids(receiver)


def test_calls_have_ids_of_their_own_under_a_provider_that_does_nothing(tmp_path):
    instrument(tracer_provider=trace.NoOpTracerProvider(), every_call=tmp_path / "calls.jsonl")
    make_calls(1)
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, True))):
        make_calls(2)

    parents = [call.parent_span_id.hex().lstrip("0") for call in read_file(tmp_path / "calls.jsonl").calls()]
    assert parents == ["", "def", "def"]


def test_a_file_that_is_named_twice_gets_each_call_once(tmp_path):
    instrument(file=tmp_path / "calls.jsonl", every_call=tmp_path / "calls.jsonl")
    make_calls(2)

    assert len(read_file(tmp_path / "calls.jsonl").calls()) == 2


def test_the_usual_receivers_key_goes_to_no_other(monkeypatch):
    with http_receiver() as usual, http_receiver() as other:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", usual.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=usual")
        monkeypatch.setenv("OTEL_PYTHON_PREFILLTAP_EVERY_CALL_HEADERS", "x-other-key=other")
        instrument(every_call=other.url)
        make_calls(1)

    keys = [(it.get("x-key"), it.get("x-other-key")) for each in (usual, other) for *_, it in each.requests()]
    assert keys == [("usual", None), (None, "other")]


@pytest.mark.parametrize("option", ["endpoint", "every_call"])
def test_running_calls_are_listed_in_another_trace_and_still_end_as_one_tree(option):
    with http_receiver() as receiver, mock_client() as client, tenant("globex"):
        provider = Spans().provider if option == "every_call" else None
        instrument(tracer_provider=provider, **{option: receiver.url})
        streams = [client.send(client.build_request("POST", MOCK_URL, json=CHAT), stream=True) for _ in "ab"]
        reads = [stream.iter_bytes() for stream in streams]
        for _ in range(3):
            next(reads[0])
        listing = wait_until(lambda: [each for each in receiver.listings() if len(each.events) == 2])[0]
        for rest in reads:
            list(rest)
        assert flush(30)

    running = {values(event)["prefilltap.call.span_id"]: event for event in listing.events}
    assert values(listing) == {"prefilltap.in_flight.count": 2}
    for call, chunks in zip(receiver.calls(), (2, None), strict=True):
        event = running[call.span_id.hex()]
        seen = values(event)
        assert (event.name, event.time_unix_nano) == ("running", call.start_time_unix_nano)
        assert seen["prefilltap.call.trace_id"] == call.trace_id.hex() != listing.trace_id.hex()
        assert (seen["prefilltap.outcome"], seen["prefilltap.tenant"]) == ("running", "globex")
        assert (seen.get("prefilltap.chunks") or None, values(call)["prefilltap.outcome"]) == (chunks, "ok")
        assert "gen_ai.response.finish_reasons" not in seen


def test_it_names_the_service_as_a_provider_that_is_set_later_does(tmp_path):
    code = """
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        instrument(every_call="calls.jsonl")
        trace.set_tracer_provider(TracerProvider(resource=Resource({"service.name": "shop"})))
        call()
        """
    run_app(tmp_path, code)

    assert [each["service.name"] for each in read_file(tmp_path / "calls.jsonl").resources()] == ["shop"]
