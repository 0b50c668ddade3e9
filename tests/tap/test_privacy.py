"""Nothing that is the user's reaches a span, a metric, a log or a file."""

import json
import logging
from contextlib import suppress

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_prefilltap import flush, instrument, tenant
from tests.support.clients import PLAIN, mock_call
from tests.support.receivers import http_receiver, read_file, values
from tests.support.server import CUT, DONE, ROLE, Script, delta, document, event, serve, token

SECRET = "s3cr3t"
SENTENCE = f"it was {SECRET}"
REPLIES = [
    Script(
        [ROLE, token(SECRET), delta(reasoning_content=SECRET), delta(refusal=SECRET), delta("stop"), DONE]
    ),
    Script([delta(tool_calls=[{"function": {"name": SECRET, "arguments": SECRET}}]), delta(SENTENCE), DONE]),
    Script([token(SECRET), event(error={"message": SECRET, "code": SENTENCE, "type": SENTENCE})]),
    Script([event(error=SECRET)]),
    Script([b"event: error\ndata: " + SECRET.encode() + b"\n\n"]),
    Script([token(SECRET)[:-9], CUT]),
    Script([SECRET.encode()], headers={"content-encoding": "gzip"}),
    Script([], status=302, headers={"location": f"/?key={SECRET}", "set-cookie": f"id={SECRET}"}),
    document({"error": {"message": SECRET, "param": SECRET}}, status=401),
    document({"choices": [{"message": {"content": SECRET}, "finish_reason": "stop", "stop_reason": SECRET}]}),
]


def test_no_prompt_reply_key_or_error_text_leaves(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "otel_prefilltap")
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
    request = {
        "json": {
            "model": "m",
            "stream": True,
            "messages": [{"content": SECRET}],
            "user": SECRET,
            "stop": SECRET,
        },
        "headers": dict.fromkeys(("authorization", "x-api-key", "cookie"), SECRET),
        "params": {"key": SECRET},
    }
    with serve(*REPLIES) as server, http_receiver() as receiver:
        instrument(endpoint=receiver.url, file=tmp_path / "traces.jsonl")
        url = server.chat_url.replace("//", f"//{SECRET}:{SECRET}@").replace("/v1/", f"/{SECRET}/v1/")
        for _ in REPLIES:
            with suppress(httpx.HTTPError):
                PLAIN.fetch(url, request)
        with pytest.raises(ValueError, match=SECRET):
            mock_call([token(), ValueError(SECRET)])
        assert flush(30)
        instrument(file=tmp_path / "traces.jsonl")
        assert flush(30)

    assert len(receiver.calls()) == len(REPLIES) + 1
    assert {path for _, path, _ in receiver.requests()} == {"/v1/traces", "/v1/metrics"}
    assert SECRET not in str(receiver.requests()) + (tmp_path / "traces.jsonl").read_text() + caplog.text


def test_any_value_from_a_request_or_reply_is_capped_and_exported(tmp_path):
    odd = st.sampled_from(
        ["\ud800", "\x00\n\x1b", "漢" * 5000, 10**30, -(2**63), float("nan"), float("inf"), [[]]]
    )
    calls = []

    @settings(max_examples=60)
    @given(odd | st.text(), odd | st.text(), st.binary(max_size=600))
    def send(sent, answered, header):
        body = dict.fromkeys(("model", "seed", "temperature", "top_p", "max_tokens", "n"), sent) | {
            "stream": True
        }
        counts = dict.fromkeys(("prompt_tokens", "completion_tokens"), answered)
        reads = [
            event(
                id=answered, model=answered, choices=[{"delta": {"content": "x"}, "finish_reason": answered}]
            ),
            event(usage=counts, timings={"prompt_ms": answered}, error={"code": answered}),
        ]
        headers = [(b"server-timing", header * 20), (b"x-queue-time", header)] * 30
        with tenant(sent), httpx.Client(transport=PLAIN.mock(reads, headers=headers)) as client:
            calls.append(client.post("http://llm.invalid/v1/chat/completions", content=json.dumps(body)))

    with http_receiver() as receiver:
        instrument(endpoint=receiver.url, file=tmp_path / "traces.jsonl")
        send()
        assert flush(30)

    exported = receiver.calls()
    assert list(map(values, exported)) == list(map(values, read_file(tmp_path / "traces.jsonl").calls()))
    assert len(exported) == len(calls)
    assert max(call.ByteSize() for call in exported) < 16 * 1024
