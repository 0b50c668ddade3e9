import httpx
import openai
import pytest

from otel_prefilltap import AsyncTapTransport, TapTransport, flush, tenant
from tests.support.clients import MOCK_URL, PLAIN
from tests.support.receivers import read_file, values
from tests.support.server import CHAT, REPLY, serve
from tests.support.spans import Spans


def tapped(flavour, transport=None, **options):
    return (AsyncTapTransport if flavour.is_async else TapTransport)(transport, **options)


def test_one_client_is_traced_and_nothing_is_patched(flavour):
    spans = Spans()
    with serve() as server:
        transport = tapped(flavour, tracer_provider=spans.provider, tenant_from=lambda request: "acme")
        response = flavour.fetch(server.chat_url, transport=transport)
        flavour.fetch(server.chat_url)

    assert response.content == b"".join(REPLY)
    assert response.elapsed.total_seconds() > 0
    assert server.requests[0] == server.requests[1]
    tree = spans.tree()
    assert (tree.phases, tree["prefilltap.tenant"]) == (["network", "queue", "prefill", "decode"], "acme")
    assert tree.seconds("network") > 0


def test_the_openai_sdk_takes_it():
    spans = Spans()
    with serve() as server, httpx.Client(transport=TapTransport(tracer_provider=spans.provider)) as http:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="k", http_client=http)
        list(client.chat.completions.create(**CHAT))

    assert spans.tree()["prefilltap.outcome"] == "ok"


def test_beside_instrument_the_transports_own_options_win(flavour, spans):
    own = Spans()
    flavour.fetch(MOCK_URL, transport=tapped(flavour, flavour.mock(), tracer_provider=own.provider))

    assert (len(own.trees()), len(spans.trees())) == (1, 0)


def test_inside_another_transport_there_is_still_one_tree(spans):
    inner = TapTransport(PLAIN.mock(), tracer_provider=spans.provider)
    PLAIN.fetch(MOCK_URL, transport=httpx.MockTransport(inner.handle_request))

    assert len(spans.trees()) == 1


def test_the_wrapped_transport_is_closed(flavour):
    async def aclose():
        closed.append(True)

    inner, closed = flavour.mock(), []
    inner.close, inner.aclose = lambda: closed.append(True), aclose
    flavour.fetch(MOCK_URL, transport=tapped(flavour, inner, tracer_provider=Spans().provider))

    assert closed == [True]


def test_a_transport_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match="handle_async_request"):
        AsyncTapTransport(httpx.BaseTransport())


def test_a_transport_for_each_request_shares_one_export_and_loses_nothing(tmp_path):
    for number in range(40):
        transport = TapTransport(
            PLAIN.mock(), file=tmp_path / "traces.jsonl", tenant_from=lambda _, n=number: n
        )
        httpx.Client(transport=transport).post(MOCK_URL, json=CHAT)  # never closed

    assert flush(30)
    exported = read_file(tmp_path / "traces.jsonl")
    assert exported.tenants() == sorted(map(str, range(40)))
    assert len({values(call)["prefilltap.sequence.id"] for call in exported.calls()}) == 1


def test_many_destinations_all_get_their_spans(tmp_path):
    clients = [httpx.Client(transport=TapTransport(PLAIN.mock(), file=tmp_path / str(n))) for n in range(40)]
    for number, client in enumerate(clients):
        with tenant(number):
            client.post(MOCK_URL, json=CHAT)

    assert flush(30)
    assert [read_file(tmp_path / str(n)).tenants() for n in range(40)] == [[str(n)] for n in range(40)]
