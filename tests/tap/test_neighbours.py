"""Beside other instrumentation there is one trace, with one tree of ours in it."""

import json
import sysconfig
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from opentelemetry import trace

from otel_prefilltap import flush, instrument
from tests.support.apps import run_app
from tests.support.clients import mock_call
from tests.support.receivers import http_receiver, read_file, values
from tests.support.server import CHAT, REPLY, Script, serve
from tests.support.spans import Spans

MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
ANTHROPIC_REPLY = [
    f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
    for event in (
        {"type": "message_start", "message": {**MESSAGE, "usage": {"input_tokens": 10, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    )
]


@pytest.fixture
def neighbour():
    def start(module, name, spans):
        started.append(getattr(pytest.importorskip(f"opentelemetry.instrumentation.{module}"), name)())
        started[-1].instrument(tracer_provider=spans.provider)

    started = []
    yield start
    for instrumentor in started:
        instrumentor.uninstrument()


def others(spans):
    """The other spans, having checked that all are in one trace with one root."""
    ids = {span.context.span_id for span in spans.all()}
    assert len({span.context.trace_id for span in spans.all()}) == 1
    assert sum(span.parent is None or span.parent.span_id not in ids for span in spans.all()) == 1
    return [span for span in spans.all() if span.instrumentation_scope.name != "otel_prefilltap"]


@pytest.mark.parametrize("we_are_first", [True, False])
def test_the_httpx_instrumentors_span_joins_our_trace(flavour, neighbour, we_are_first, told):
    spans = Spans()
    name = "HTTPXClientInstrumentor" if flavour.package is httpx else "HTTPX2ClientInstrumentor"
    steps = [lambda: instrument(tracer_provider=spans.provider), lambda: neighbour("httpx", name, spans)]
    for step in steps if we_are_first else steps[::-1]:
        step()
    with serve() as server:
        assert flavour.fetch(server.chat_url).content == b"".join(REPLY)

    assert [span.name for span in others(spans)] == ["POST"]
    assert spans.tree().phases == ["network", "queue", "prefill", "decode"]
    assert f"{spans.tree().parent.context.trace_id:032x}" in dict(server.requests[0].headers)["traceparent"]
    assert told() == []


def test_a_span_of_the_apps_is_never_hung_under_one_that_goes_elsewhere(neighbour, tmp_path):
    spans = Spans()
    instrument(file=tmp_path / "traces.jsonl")
    neighbour("httpx", "HTTPXClientInstrumentor", spans)
    with serve() as server:
        httpx.post(server.chat_url, json=CHAT)

    assert flush(30)
    assert [span.parent for span in spans.all()] == [None]
    assert len(read_file(tmp_path / "traces.jsonl").calls()) == 1


@pytest.mark.parametrize("switch", ["suppress_instrumentation", "suppress_http_instrumentation"])
def test_the_official_switches_suppress_us(spans, switch):
    with getattr(pytest.importorskip("opentelemetry.instrumentation.utils"), switch)():
        mock_call()
    assert spans.all() == ()

    mock_call()
    assert len(spans.trees()) == 1


def test_our_tree_is_under_the_openai_instrumentors_span(spans, neighbour):
    neighbour("genai.openai", "OpenAIInstrumentor", spans)
    with serve() as server:
        list(openai.OpenAI(base_url=server.url + "/v1", api_key="k").chat.completions.create(**CHAT))

    (theirs,), ours = others(spans), spans.tree()
    assert ours.parent.parent == theirs.context
    assert ours["gen_ai.usage.output_tokens"] == theirs.attributes["gen_ai.usage.output_tokens"] == 3
    assert "prefilltap.outcome" not in theirs.attributes


def test_our_tree_is_under_anthropics_own_span(monkeypatch):
    spans = Spans()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", spans.provider)
    instrument()
    with serve(Script(ANTHROPIC_REPLY)) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="k")
        list(client.messages.create(**CHAT, max_tokens=5))

    (theirs,), ours = others(spans), spans.tree()
    assert ours.parent.parent == theirs.context
    assert (ours["prefilltap.outcome"], ours["gen_ai.usage.output_tokens"]) == ("ok", 3)


@pytest.mark.parametrize(("disabled", "traced"), [("", ["acme"]), ("prefilltap", [])])
def test_opentelemetry_instrument_needs_no_code(tmp_path, disabled, traced):
    pytest.importorskip("opentelemetry.distro")
    with serve() as server, http_receiver() as receiver:
        result = run_app(
            tmp_path,
            f"import httpx; httpx.post('{server.chat_url}', json={CHAT}, headers={{'x-tenant-id': 'acme'}})",
            prelude="",
            launcher=[Path(sysconfig.get_path("scripts"), "opentelemetry-instrument")],
            OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url,
            OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
            OTEL_METRICS_EXPORTER="none",
            OTEL_LOGS_EXPORTER="none",
            OTEL_PYTHON_DISABLED_INSTRUMENTATIONS=f"{disabled},httpx,httpx2,openai",
        )

    assert [values(call)["prefilltap.tenant"] for call in receiver.calls()] == traced
    assert result.stderr == ""
