"""A call that ended reaches its destination, through outages and refusals; a loss is reported truly."""

import gc
import logging
import time
from email.utils import formatdate

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_prefilltap import flush, instrument, tenant, uninstrument
from otel_prefilltap._tap.clients import hook
from otel_prefilltap._telemetry.export import losses, outbox
from otel_prefilltap._telemetry.export.destinations import find_destinations
from otel_prefilltap._telemetry.export.senders import ExportError
from otel_prefilltap._telemetry.export.senders.protobuf import OtlpSender
from otel_prefilltap._telemetry.tree import PlainSpan
from tests.support.apps import wait_until
from tests.support.clients import MOCK_URL, mock_call, mock_client
from tests.support.receivers import ACCEPT, Collector, Traces, grpc_receiver, http_receiver, values
from tests.support.server import CHAT, Script, refusing_url

pytestmark = pytest.mark.real_time

PATIENCE = 60


def make_calls(count):
    for _ in range(count):
        mock_call()


def test_an_outage_longer_than_the_export_timeout_loses_nothing(told, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    monkeypatch.setattr(losses, "_GRACE_SECONDS", 1.5)
    with Collector() as collector:
        instrument(endpoint=collector.url)
        make_calls(5)
        assert flush(PATIENCE)
    make_calls(150)
    (notice,) = wait_until(told)
    with collector:
        wait_until(lambda: len(collector.calls()) == 155)
        assert flush(PATIENCE)

    assert "(connection refused). Calls are kept" in notice
    assert told() == [notice]


@pytest.mark.parametrize(
    ("status", "retry_after"), [(429, lambda: "2"), (503, lambda: formatdate(time.time() + 3, usegmt=True))]
)
def test_retry_after_is_obeyed_even_by_a_flush(status, retry_after):
    def refuse(body):
        times.append(time.monotonic())
        return (status, {"retry-after": retry_after()}) if len(times) == 1 else None

    times = []
    with Collector(refuse=refuse) as collector:
        instrument(endpoint=collector.url)
        mock_call()
        assert flush(PATIENCE)

    assert len(collector.calls()) == 1
    assert times[1] - times[0] >= 2


def test_a_call_that_otlp_cannot_hold_is_counted_as_lost_and_holds_up_no_other(told):
    with Collector() as collector:
        instrument(endpoint=collector.url)
        mock_call(url=f"http://llm.invalid:{2**64}/v1/chat/completions")
        make_calls(3)
        assert not flush(PATIENCE)
        uninstrument()

    assert len(collector.calls()) == 3
    assert "not valid OTLP" in told()[0]


def test_a_grpc_receivers_retry_delay_is_obeyed():
    def refuse(request, context):
        times.append(time.monotonic())
        if len(times) == 1:
            status = status_pb2.Status(code=8)
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 1}))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "")

    times = []
    with grpc_receiver(refuse=refuse) as receiver, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        instrument(endpoint=receiver.url)
        mock_call()
        assert flush(PATIENCE)

    assert len(receiver.calls()) == 1
    assert times[1] - times[0] >= 1


def test_a_batch_that_is_too_large_is_split():
    with Collector(refuse=lambda body: (413, {}) if len(body) > 10_000 else None) as collector:
        instrument(endpoint=collector.url)
        make_calls(60)
        assert flush(PATIENCE)

    assert len(collector.calls()) == 60


def test_batches_grow_again_once_the_receiver_takes_large_ones():
    def refuse(body):
        return (413, {}) if is_short_of_memory and len(body) > 2500 else None

    with Collector(refuse=refuse) as collector, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
        instrument(endpoint=collector.url)
        for is_short_of_memory in (True, False):
            requests_before = len(collector.requests())
            make_calls(4 if is_short_of_memory else 60)
            assert flush(PATIENCE)

    assert len(collector.calls()) == 64
    assert len(collector.requests()) - requests_before < 15


def test_a_stream_that_an_idle_app_dropped_is_exported():
    with Collector() as collector, mock_client() as client:
        instrument(endpoint=collector.url)
        client.send(client.build_request("POST", MOCK_URL, json=CHAT), stream=True)
        gc.collect()
        (call,) = wait_until(collector.calls)

    assert values(call)["prefilltap.outcome"] == "cancelled"


def test_a_backlog_of_large_calls_goes_in_batches_that_a_grpc_receiver_takes():
    def refuse(body):
        return (503, {}) if is_down else None

    is_down = True
    with Collector(refuse=refuse) as collector, mock_client() as client, tenant("t" * 256):
        instrument(endpoint=collector.url)
        for _ in range(4000):
            client.post(MOCK_URL, json={**CHAT, "model": "m" * 256})
        is_down = False
        assert flush(PATIENCE)

    assert len(collector.calls()) == 4000
    assert 2**20 < max(message.ByteSize() for message in collector.messages()) < 2.1 * 2**20


def test_workers_do_not_retry_at_the_same_moments(monkeypatch):
    """The clock stands still, so that only the pauses that were chosen tell the workers apart."""
    monkeypatch.setattr(outbox, "clock", lambda: 0.0)
    retries = set()
    with refusing_url() as url:
        for _ in range(5):
            worker = outbox.Outbox(find_destinations(url)[0], {})
            worker._back_off(ExportError("HTTP 503", retry=True, retry_after=2))
            retries.add(worker._send_at())

    assert len(retries) == 5
    assert 2 <= min(retries) < max(retries) <= 3


def test_a_refusal_before_uninstrument_fails_the_next_flush_alone():
    with http_receiver(Script([], status=401)) as receiver:
        instrument(endpoint=receiver.url)
        mock_call()
        wait_until(receiver.requests)
        uninstrument()

    assert [flush(), flush()] == [False, True]


PARTLY_REJECTED = ExportTraceServiceResponse(partial_success={"rejected_spans": 5}).SerializeToString()


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([Script([], status=400)], "HTTP 400"),
        ([Script([PARTLY_REJECTED], headers=ACCEPT.headers)], "rejected by the receiver"),
        ([Script([b"<html>"], headers={"content-type": "text/html"})], "a web page answered"),
        ([Script([], status=302, headers={"location": "/login"}), ACCEPT], "HTTP 302"),
    ],
)
def test_a_loss_is_charged_to_its_own_destination_with_its_cause(tmp_path, caplog, answers, cause):
    with http_receiver(*answers) as receiver:
        instrument(endpoint=receiver.url, file=tmp_path / "traces.jsonl")
        mock_call()
        assert not flush(PATIENCE)

    (loss,) = filter(None, (each.loss() for each in hook.tap.telemetry.outboxes.get()))
    assert loss.destination == receiver.url + "/v1/traces"
    assert (loss.calls, loss.cause) == (1, cause)
    line = f"otel-prefilltap: {loss.describe('1 call(s)')}"
    assert caplog.record_tuples == [("otel_prefilltap", logging.WARNING, line)]


def test_a_running_app_hears_of_a_loss_without_a_flush(told, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    with http_receiver(Script([], status=403)) as receiver:
        instrument(endpoint=receiver.url)
        mock_call()

        assert "1 call(s) did not reach" in wait_until(told)[0]


def test_a_dead_destination_that_was_replaced_is_given_up(told, tmp_path):
    with refusing_url() as url:
        instrument(endpoint=url)
        make_calls(3)
        instrument(file=tmp_path / "traces.jsonl")

        assert [flush(PATIENCE), flush(PATIENCE)] == [False, True]
    assert f"3 call(s) did not reach {url}" in wait_until(told)[0]


SCALARS = st.text() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False)
ATTRIBUTES = st.dictionaries(st.text(), SCALARS | st.lists(st.text()).map(tuple), max_size=4)


@given(st.text(), ATTRIBUTES, st.integers(0, 2**64 - 1))
def test_protobuf_reads_what_we_encode(name, attributes, number):
    events, ids = [(name, number, attributes)], dict.fromkeys(("trace_id", "span_id", "parent_id"), number)
    requests = []
    sender = OtlpSender(lambda: lambda request: requests.append(request) or b"", attributes)
    sender.send([sender.encode([PlainSpan(name, number, number, attributes, events, **ids)])])
    (part,) = Traces.FromString(*requests).resource_spans

    (span,) = part.scope_spans[0].spans
    (event,) = span.events
    assert repr(values(part.resource)) == repr(values(span)) == repr(values(event)) == repr(attributes)
    assert span.name == event.name == name
    assert span.start_time_unix_nano == span.end_time_unix_nano == event.time_unix_nano == number
    assert {int.from_bytes(it, "big") for it in (span.trace_id, span.span_id, span.parent_span_id)} == {
        number
    }
