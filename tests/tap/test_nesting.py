"""Transports inside transports, and mocks that look at the request."""

import asyncio
import copy

import anyio
import httpx
import pytest
import respx

from tests.support.clients import MOCK_URL, PLAIN
from tests.support.server import CHAT, REPLY, serve


def test_a_sync_transport_in_a_thread_under_an_async_client(spans):
    class InThread(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            response = await anyio.to_thread.run_sync(inner.handle_request, request)
            return httpx.Response(200, content=response.read())

    async def main():
        return await httpx.AsyncClient(transport=InThread()).post(server.chat_url, json=CHAT)

    with serve() as server, httpx.HTTPTransport() as inner:
        assert asyncio.run(main()).content == b"".join(REPLY)

    assert spans.tree().seconds("network") > 0


def test_an_async_transport_under_a_sync_client(spans):
    async def send(request):
        async with httpx.AsyncHTTPTransport() as inner:
            return httpx.Response(200, content=await (await inner.handle_async_request(request)).aread())

    with serve() as server:
        transport = httpx.MockTransport(lambda request: asyncio.run(send(request)))
        assert httpx.Client(transport=transport).post(server.chat_url, json=CHAT).content == b"".join(REPLY)

    assert spans.tree().seconds("network") > 0


def test_a_transport_finds_the_extensions_as_without_us(flavour, spans):
    def answer(request):
        extensions = request.extensions
        seen.extend(
            [list(extensions), list(copy.deepcopy(extensions)), [key for key, _ in extensions.items()]]
        )
        assert extensions.get("trace") is None
        extensions["mine"] = 1
        return flavour.package.Response(200, content=b"".join(REPLY))

    seen = []
    response = flavour.fetch(MOCK_URL, transport=flavour.package.MockTransport(answer))

    assert seen == [["timeout"]] * 3
    assert (type(response.request.extensions), response.request.extensions["mine"]) == (dict, 1)
    assert len(spans.trees()) == 1


def test_so_does_respx(spans):
    with respx.mock:
        route = respx.post(MOCK_URL).respond(content=b"".join(REPLY))
        PLAIN.fetch(MOCK_URL)
        assert list(route.calls.last.request.extensions) == ["timeout"]

    assert spans.tree()["prefilltap.outcome"] == "ok"


@pytest.mark.parametrize(("body", "trees"), [(CHAT, 1), ({**CHAT, "model": "guard"}, 2)])
def test_a_client_inside_a_transport_is_another_call_only_if_it_sends_another_request(spans, body, trees):
    def answer(request):
        with PLAIN.make() as inner:
            return httpx.Response(200, content=inner.post(server.chat_url, json=body).content)

    with serve() as server, spans.provider.get_tracer("app").start_as_current_span("request"):
        PLAIN.fetch(MOCK_URL, transport=httpx.MockTransport(answer))

    assert len(spans.trees()) == trees
    assert spans.trees()[0]["prefilltap.network.rtt"] > 0


def test_a_transport_that_builds_a_new_request_still_has_its_network_measured(flavour, spans):
    def rerouted(request):
        return flavour.package.Request("POST", server.chat_url, content=request.content)

    class Rerouting(flavour.package.BaseTransport, flavour.package.AsyncBaseTransport):
        def handle_request(self, request):
            return inner.handle_request(rerouted(request))

        async def handle_async_request(self, request):
            return await inner.handle_async_request(rerouted(request))

    async def scenario(caller):
        await caller.post(MOCK_URL)
        await caller.close(inner)

    inner = (flavour.package.AsyncHTTPTransport if flavour.is_async else flavour.package.HTTPTransport)()
    with serve() as server:
        flavour.run(scenario, transport=Rerouting())

    assert spans.tree()["prefilltap.network.rtt"] > 0
    assert not spans.tree().children["network"].events
