"""aiohttp, requests and urllib3 give the same trees as httpx, and the app notices nothing."""

import gzip

import aiohttp
import pytest
import requests
import urllib3

from otel_prefilltap import instrument, tenant, uninstrument
from tests.support.server import (
    CUT,
    DONE,
    FINISH,
    REPLY,
    ROLE,
    Script,
    paced,
    refusing_url,
    serve,
    token,
    usage,
)
from tests.support.spans import Spans

from .ways import each_library, every_way

FAILURES = (aiohttp.ClientError, requests.RequestException, urllib3.exceptions.HTTPError, TimeoutError)
GZIPPED = Script([gzip.compress(b"".join(REPLY))], headers={"content-encoding": "gzip"})


def outcome_of(way, *args, **kwargs):
    try:
        return way(*args, **kwargs)
    except Exception as error:
        return type(error)


@every_way
def test_stream_is_one_tree_with_its_first_token_dated_as_it_came(way, spans):
    script = Script([ROLE, 0.05, token(), *paced(4, 0.1), FINISH, usage(10, 5), DONE])
    with serve(script) as server:
        body = way(server.chat_url, headers={"X-Tenant-Id": "acme"})

    tree = spans.tree()
    assert body == b"".join(step for step in script.body if isinstance(step, bytes))
    assert tree.phases == ["network", "queue", "prefill", "decode"]
    assert (tree["prefilltap.outcome"], tree["prefilltap.tenant"]) == ("ok", "acme")
    assert (tree["prefilltap.chunks"], tree["gen_ai.usage.output_tokens"]) == (5, 5)
    assert (tree["server.address"], tree["server.port"]) == ("127.0.0.1", server.server_port)
    assert tree["prefilltap.network.rtt"] > 0
    assert tree.seconds("decode") > 0.05  # it would be none if the token were dated when a long read ended


@every_way
def test_compressed_reply_is_read_once_decoded(way, spans):
    with serve(GZIPPED) as server:
        assert way(server.chat_url) == b"".join(REPLY)

    assert (spans.tree()["prefilltap.outcome"], spans.tree()["prefilltap.chunks"]) == ("ok", 3)


@every_way
@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (Script([ROLE, token(), 0.02, CUT]), "error"),
        (Script(before_headers=[CUT]), "error"),
        (Script([ROLE, token()]), "truncated"),
        (Script([b"busy"], status=429), "error"),
        (Script([], status=500), "error"),
        (Script([b"\x1f\x8b not gzip"], headers={"content-encoding": "gzip"}), "error"),
    ],
    ids=["cut", "cut before headers", "ends early", "429", "empty 500", "bad gzip"],
)
def test_failure_is_the_same_for_the_app_and_is_no_success(way, script, outcome, spans):
    with serve(script) as server:
        traced = outcome_of(way, server.chat_url)
        uninstrument()
        assert traced == outcome_of(way, server.chat_url)

    assert spans.tree()["prefilltap.outcome"] == outcome
    assert server.requests[0] == server.requests[1]


@each_library
def test_refused_connection_is_all_network(way, spans):
    with refusing_url() as url, pytest.raises(FAILURES):
        way(f"{url}/v1/chat/completions")

    assert (spans.tree().phases, spans.tree()["prefilltap.outcome"]) == (["network"], "error")


@each_library
@pytest.mark.parametrize("where", ["before_headers", "body"])
def test_timeout_is_an_error_not_a_cancellation(way, where, spans):
    with serve(Script(**{where: [2]})) as server:
        assert isinstance(outcome_of(way, server.chat_url, timeout=0.3), type)

    assert "Timeout" in spans.tree()["error.type"]


@each_library
def test_each_hop_of_a_redirect_is_a_tree(way, spans):
    with serve(Script([], status=307, headers={"location": "/2/chat/completions"}), Script()) as server:
        way(server.chat_url)

    statuses = [tree["http.response.status_code"] for tree in spans.trees()]
    assert statuses == [307, 200][: len(server.requests)]


@each_library
def test_tenant_parent_and_propagation(way):
    spans = Spans()
    seen = []
    instrument(
        tracer_provider=spans.provider,
        propagate=True,
        tenant_from=lambda request: seen.append(request) or request.headers["x-team"],
    )
    headers = {"X-Team": "globex", "Traceparent": "stale"}
    with serve() as server, spans.provider.get_tracer("app").start_as_current_span("handler") as handler:
        way(server.chat_url, headers=headers)
        with tenant("acme"):
            way(server.chat_url, headers=headers)

    trees = spans.trees()
    assert [tree["prefilltap.tenant"] for tree in trees] == ["globex", "acme"]
    assert (str(seen[0].url), seen[0].content) == (server.chat_url, server.requests[0].body)
    assert headers == {"X-Team": "globex", "Traceparent": "stale"}
    for tree, received in zip(trees, server.requests, strict=True):
        assert tree.parent.parent.span_id == handler.context.span_id
        [sent] = [value for name, value in received.headers if name == "traceparent"]
        assert f"{tree.parent.context.span_id:016x}" in sent


@each_library
def test_no_prompt_reply_or_key_reaches_a_span(way, spans):
    with serve(Script([token("hunter2"), FINISH, DONE])) as server:
        way(f"{server.chat_url}?key=hunter2", headers={"authorization": "Bearer hunter2"})

    exported = "".join(span.to_json() for span in spans.all())
    assert spans.tree() and "hunter2" not in exported and "Hello" not in exported


@each_library
def test_other_and_excluded_requests_are_not_traced(way, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_PREFILLTAP_EXCLUDED_URLS", r"127\.0\.0\.1:\d+/private")
    spans = Spans()
    instrument(tracer_provider=spans.provider)
    with serve() as server:
        way(f"{server.url}/v1/traces")
        way(f"{server.url}/private/chat/completions")

    assert not spans.all()
