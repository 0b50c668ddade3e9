"""What one call becomes, through each client."""

import json

import anyio
import httpx
import httpx2
import openai
import pytest
from opentelemetry.trace import SpanKind, StatusCode

from otel_prefilltap import instrument, tenant, uninstrument
from tests.support.clients import MOCK_URL, PLAIN, mock_call, mock_client
from tests.support.server import CHAT, DONE, FINISH, REPLY, ROLE, Script, document, serve, token, usage
from tests.support.spans import Spans

FOUR_PHASES = ["network", "queue", "prefill", "decode"]
COMPLETION = {
    "id": "c-1",
    "model": "m-1",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 3},
}


def test_a_stream_is_a_client_span_with_four_children(flavour, spans):
    with serve() as server, tenant("acme"):
        response = flavour.fetch(server.chat_url)

    assert response.content == b"".join(REPLY)
    assert response.elapsed.total_seconds() > 0
    tree = spans.tree()
    assert (tree.parent.name, tree.parent.kind, tree.phases) == ("chat m", SpanKind.CLIENT, FOUR_PHASES)
    assert tree.parent.status.status_code is StatusCode.UNSET
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.request.stream": True,
        "gen_ai.response.id": "c-1",
        "gen_ai.response.model": "m-1",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 3,
        "server.address": "127.0.0.1",
        "server.port": server.server_port,
        "http.response.status_code": 200,
        "prefilltap.outcome": "ok",
        "prefilltap.tenant": "acme",
    }
    assert {name: tree.get(name) for name in expected} == expected
    assert tree.seconds("network") > 0
    for child in tree.children.values():
        assert child.attributes["prefilltap.tenant"] == "acme"
        assert child.attributes["gen_ai.request.model"] == "m"
        assert not any(name.startswith("gen_ai.usage") for name in child.attributes)


def test_a_reply_that_is_not_streamed_has_one_server_phase(flavour, spans):
    with serve(document(COMPLETION)) as server:
        flavour.fetch(server.chat_url, {"json": {**CHAT, "stream": False}})

    tree = spans.tree()
    assert tree.phases == ["network", "server"]
    assert (tree["prefilltap.outcome"], tree["gen_ai.usage.output_tokens"]) == ("ok", 3)
    assert "prefilltap.ttft" not in tree


@pytest.mark.parametrize("package", [httpx, httpx2])
def test_openai_closing_at_done_is_a_success_and_is_not_made_to_drain(package, spans):
    with serve(Script([*REPLY, 30.0])) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="k", http_client=package.Client())
        stream = client.chat.completions.create(**CHAT)
        chunks = list(stream)

    assert type(stream) is openai.Stream
    assert len(chunks) == len(REPLY) - 1
    assert spans.tree()["prefilltap.outcome"] == "ok"
    assert spans.tree().seconds() < 30


def test_async_openai_is_traced_though_it_drains_the_body_itself(spans):
    async def main(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="k") as client:
            for _ in range(2):
                assert len([chunk async for chunk in await client.chat.completions.create(**CHAT)]) == 6

    with serve() as server:
        anyio.run(main, server.url + "/v1")

    assert [(tree["prefilltap.outcome"], tree.phases) for tree in spans.trees()] == [("ok", FOUR_PHASES)] * 2


def test_retries_are_siblings_and_backoff_is_in_neither(spans):
    refusal = document({"error": {"message": "slow down"}}, status=429, headers={"retry-after-ms": "50"})
    with (
        serve(refusal, Script()) as server,
        spans.provider.get_tracer("app").start_as_current_span("job") as job,
    ):
        list(openai.OpenAI(base_url=server.url + "/v1", api_key="k").chat.completions.create(**CHAT))

    first, second = spans.trees()
    assert first.parent.parent == second.parent.parent == job.get_span_context()
    assert (first["error.type"], first.get("http.request.resend_count")) == ("429", None)
    assert (second["prefilltap.outcome"], second["http.request.resend_count"]) == ("ok", 1)
    assert second.parent.start_time - first.parent.end_time >= 0.045e9
    assert "prefilltap.retry.of" not in first
    assert second["prefilltap.retry.of"] == f"{first.parent.context.span_id:016x}"
    assert second["prefilltap.retry.elapsed"] >= first.seconds() + 0.045


def test_retries_in_concurrent_tasks_each_name_their_own_first_attempt(spans):
    async def main(url):
        async def ask(name):
            with tenant(name), pytest.raises(openai.RateLimitError):
                await client.chat.completions.create(**CHAT)

        async with (
            openai.AsyncOpenAI(base_url=url, api_key="k") as client,
            anyio.create_task_group() as group,
        ):
            for name in "abc":
                group.start_soon(ask, name)

    with serve(document({}, status=429, headers={"retry-after-ms": "10"})) as server:
        anyio.run(main, server.url + "/v1")

    for name in "abc":
        first, *retries = [tree for tree in spans.trees() if tree["prefilltap.tenant"] == name]
        assert [tree["prefilltap.retry.of"] for tree in retries] == [
            f"{first.parent.context.span_id:016x}"
        ] * 2


def test_a_retry_whose_first_attempt_was_not_seen_names_none(spans):
    mock_call(json={**CHAT, "model": "another"})
    mock_call(headers={"x-stainless-retry-count": "1"})

    assert "prefilltap.retry.of" not in spans.trees()[1]


def test_an_unknown_wait_is_unsplit_and_no_child_is_empty(spans):
    mock_call()

    tree = spans.tree()
    assert (tree["prefilltap.source"], tree.phases) == ("unknown", FOUR_PHASES)
    assert tree["prefilltap.unsplit.duration"] > 0
    assert "prefilltap.queue.duration" not in tree
    assert "prefilltap.prefill.duration" not in tree
    assert tree.seconds("queue") == 1e-9


def test_each_hop_of_a_redirect_is_a_tree(flavour, spans):
    moved = Script([], status=307, headers={"location": "/v2/chat/completions"})
    with serve(moved, Script()) as server:
        flavour.fetch(server.chat_url, follow_redirects=True)

    first, second = spans.trees()
    assert (first["http.response.status_code"], second["http.response.status_code"]) == (307, 200)
    assert second.phases == FOUR_PHASES
    assert second.seconds("network") > 0


def test_a_client_made_before_is_traced_and_none_is_after_uninstrument(flavour):
    spans, before = Spans(), flavour.make(transport=flavour.mock())
    method = vars(type(before))["_send_single_request"]
    instrument(tracer_provider=spans.provider)
    flavour.fetch(MOCK_URL, client=before)
    uninstrument()
    flavour.fetch(MOCK_URL, transport=flavour.mock())

    assert len(spans.trees()) == 1
    assert vars(type(before))["_send_single_request"] is method


def test_instrumenting_again_replaces_the_options(spans):
    second = Spans()
    instrument(tracer_provider=second.provider)
    mock_call()

    assert (len(spans.trees()), len(second.trees())) == (0, 1)


def test_a_call_under_way_outlives_uninstrument(spans):
    with mock_client() as client, client.stream("POST", MOCK_URL, json=CHAT) as response:
        uninstrument()
        response.read()

    assert spans.tree()["prefilltap.outcome"] == "ok"


def test_the_parent_is_the_span_that_was_current_at_sending(spans):
    tracer = spans.provider.get_tracer("app")
    with mock_client() as client:
        with tracer.start_as_current_span("sender") as sender:
            response = client.send(client.build_request("POST", MOCK_URL, json=CHAT), stream=True)
        for _ in response.iter_bytes():
            with tracer.start_as_current_span("reader") as reader:
                assert reader.parent is None

    assert spans.tree().parent.parent == sender.get_span_context()


@pytest.mark.parametrize(
    ("method", "path", "content"),
    [
        ("GET", "/v1/chat/completions", None),
        ("POST", "/v1/moderations", json.dumps(CHAT)),
        ("POST", "/v1/chat/completions", "name=value"),
        ("POST", "/inbox/messages", '{"to": "someone"}'),
    ],
)
def test_other_traffic_is_left_alone(spans, method, path, content):
    with mock_client() as client:
        client.request(method, f"http://llm.invalid{path}", content=content)

    assert spans.all() == ()


def test_a_streamed_upload_is_traced_without_being_read(spans):
    body = json.dumps(CHAT).encode()
    with serve() as server, PLAIN.make() as client:
        headers = {"content-type": "application/json"}
        client.post(server.chat_url, content=iter([body[:9], body[9:]]), headers=headers)

    assert server.requests[0].body == body
    assert (spans.tree().phases, spans.tree()["gen_ai.response.model"]) == (FOUR_PHASES, "m-1")


def test_a_mocks_reply_that_arrives_read_is_traced(flavour, spans):
    transport = flavour.package.MockTransport(lambda request: flavour.package.Response(200, json=COMPLETION))
    flavour.fetch(MOCK_URL, {"json": {"model": "m"}}, transport=transport)

    assert spans.tree()["gen_ai.usage.input_tokens"] == 10
    assert [event.name for event in spans.tree().children["network"].events] == ["not measured"]


def test_usage_is_absent_when_the_server_sends_none_and_the_last_wins(spans):
    mock_call([ROLE, token(), token(), FINISH, DONE])
    mock_call([token(), usage(10, 1), token(), usage(10, 2), FINISH, DONE])

    without, repeated = spans.trees()
    assert not any(name.startswith(("gen_ai.usage", "prefilltap.tpot")) for name in without.parent.attributes)
    assert repeated["gen_ai.usage.output_tokens"] == 2
