"""TLS, HTTP/2, proxies and pools, on real sockets. Only lower bounds of time are asserted."""

import asyncio
import select
import socket
import socketserver
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import anyio
import httpx
import hypercorn.asyncio
import pytest
import trustme

from otel_prefilltap._tap import kernel
from tests.support.clients import PLAIN
from tests.support.server import DONE, FINISH, REPLY, ROLE, Script, serve, token

PATH = "/v1/chat/completions"
DELAY = 0.06


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def trust(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


@pytest.fixture(scope="module")
def tls(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.fixture(scope="module")
def http2_url(authority, tmp_path_factory):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            while (await receive()).get("more_body"):
                pass
            await send({"type": "http.response.start", "status": 200})
            scripts = {b"pause": [0.01, b"".join(REPLY)], b"long": [0.03, *REPLY]}
            for step in scripts.get(scope["query_string"], REPLY):
                if isinstance(step, bytes):
                    await send({"type": "http.response.body", "body": step, "more_body": True})
                await asyncio.sleep(0.001 if isinstance(step, bytes) else step)
            await send({"type": "http.response.body"})

    config, listener, over = hypercorn.Config(), socket.create_server(("127.0.0.1", 0)), threading.Event()
    url = f"https://127.0.0.1:{listener.getsockname()[1]}{PATH}"
    config.certfile = config.keyfile = str(tmp_path_factory.mktemp("tls") / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(config.certfile)
    config.bind, config.errorlog, config.graceful_timeout = [f"fd://{listener.detach()}"], None, 0
    serving = hypercorn.asyncio.serve(app, config, shutdown_trigger=lambda: asyncio.to_thread(over.wait))
    thread = threading.Thread(target=asyncio.run, args=(serving,), daemon=True)
    thread.start()
    yield url
    over.set()
    thread.join(10)


@contextmanager
def slow_tunnel(port):
    """A proxy that takes a while to answer CONNECT, and always leads to `port`."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            time.sleep(DELAY)
            with socket.create_connection(("127.0.0.1", port)) as far, suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()


def test_tls_has_a_round_trip_on_new_and_reused_connections(flavour, spans, tls, trust):
    async def scenario(caller):
        return [(await caller.post(server.chat_url)).extensions["network_stream"] for _ in range(2)]

    with serve(tls=tls) as server:
        first, second = flavour.run(scenario, verify=trust)

    assert first is second
    assert [tree["prefilltap.network.rtt"] > 0 for tree in spans.trees()] == [True, True]


def test_where_the_kernel_does_not_tell_the_handshake_gives_the_round_trip(spans, monkeypatch):
    monkeypatch.setattr(kernel, "sys", SimpleNamespace(platform="darwin"))
    with serve() as server, PLAIN.make() as client:
        for _ in range(2):
            client.post(server.chat_url, json={})

    first, second = spans.trees()
    assert 0 < first["prefilltap.network.rtt"] == second["prefilltap.network.rtt"] < first.seconds()


def test_a_certificate_that_is_not_trusted_is_all_network(flavour, spans, tls):
    with serve(tls=tls) as server, pytest.raises(flavour.package.ConnectError):
        flavour.fetch(server.chat_url)

    assert (spans.tree().phases, spans.tree()["prefilltap.outcome"]) == (["network"], "error")


def test_http2_streams_on_one_connection_are_trees_of_their_own(flavour, spans, http2_url, trust):
    async def scenario(caller):
        responses = [await caller.open(http2_url, headers={"x-tenant-id": name}) for name in "abc"]
        assert {response.http_version for response in responses} == {"HTTP/2"}
        assert len({id(response.extensions["network_stream"]) for response in responses}) == 1
        for response in responses[:0:-1]:
            assert b"".join(await caller.reads(response).rest()) == b"".join(REPLY)
        await caller.close(responses[0])

    flavour.run(scenario, verify=trust, http2=True)

    facts = ("prefilltap.tenant", "prefilltap.outcome", "gen_ai.usage.output_tokens")
    expected = [("c", "ok", 3), ("b", "ok", 3), ("a", "cancelled", None)]
    assert [tuple(map(tree.get, facts)) for tree in spans.trees()] == expected
    assert all(tree.seconds("network") > 0 for tree in spans.trees())


def test_a_tunnels_set_up_is_network_time(flavour, spans, tls, trust):
    with serve(tls=tls) as server, slow_tunnel(server.server_port) as proxy:
        flavour.fetch(server.chat_url, verify=trust, proxy=proxy)

    assert spans.tree().seconds("network") >= DELAY
    assert spans.tree()["server.port"] == server.server_port


def test_a_forwarding_proxy_and_a_mount_of_none(flavour, spans):
    with serve() as proxy, serve() as server:
        flavour.fetch(server.chat_url, proxy=proxy.url)
        flavour.fetch(server.chat_url, proxy=proxy.url, mounts={"all://127.0.0.1": None})

    assert ([request.path for request in proxy.requests], len(server.requests)) == ([server.chat_url], 1)
    assert [tree["server.port"] for tree in spans.trees()] == [server.server_port] * 2


def test_a_slow_upload_is_network_time(spans):
    def upload():
        yield b"{"
        time.sleep(DELAY)
        yield b"}"

    with serve() as server, PLAIN.make() as client:
        client.post(server.chat_url, content=upload(), headers={"content-type": "application/json"})

    assert spans.tree().seconds("network") >= DELAY


def test_backoff_inside_a_transport_is_not_the_servers(spans):
    class Retrying(httpx.HTTPTransport):
        def handle_request(self, request):
            super().handle_request(request).close()
            time.sleep(DELAY)
            return super().handle_request(request)

    with serve(Script([], status=503), Script()) as server:
        PLAIN.fetch(server.chat_url, transport=Retrying())

    assert spans.tree()["prefilltap.outcome"] == "ok"
    assert spans.tree().seconds("network") >= DELAY


def test_waiting_for_a_connection_is_pool_wait(async_flavour, spans):
    async def scenario(caller):
        holder = await caller.open(server.chat_url)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(caller.post, server.chat_url)
            await anyio.wait_all_tasks_blocked()
            await anyio.sleep(DELAY)
            await caller.close(holder)

    with serve() as server:
        async_flavour.run(scenario, limits=async_flavour.package.Limits(max_connections=1))

    waiter = spans.trees()[1]
    assert list(waiter.children) == ["pool_wait", "network", "queue", "prefill", "decode"]
    assert waiter.seconds("pool_wait") >= DELAY * 0.9


def test_a_pool_timeout_never_reaches_the_server(flavour, spans):
    async def scenario(caller):
        holder = await caller.open(server.chat_url)
        with pytest.raises(flavour.package.PoolTimeout):
            await caller.post(server.chat_url, timeout=flavour.package.Timeout(30, pool=DELAY))
        await caller.close(holder)

    with serve(Script([ROLE, token(), 60.0, FINISH, DONE])) as server:
        flavour.run(scenario, limits=flavour.package.Limits(max_connections=1))

    refused = spans.trees()[0]
    assert refused["error.type"].endswith(".PoolTimeout")
    assert list(refused.children) == ["pool_wait", "network"]
    assert refused.seconds("pool_wait") >= DELAY * 0.9
