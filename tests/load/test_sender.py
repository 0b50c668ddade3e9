"""Both kinds of connection, on the habits of real servers."""

import asyncio
import socket
import ssl
import threading
import time
from contextlib import contextmanager

import pytest
import trustme

from otel_prefilltap._load.client.address import Address
from otel_prefilltap._load.client.connection import HttpxConnection
from otel_prefilltap._load.client.direct import DirectConnection
from otel_prefilltap._load.client.sender import ChatSender
from otel_prefilltap._load.session import run_loop
from otel_prefilltap._telemetry.telemetry import Telemetry
from tests.load.servers import chat_server, prefilltap
from tests.support.server import DONE, FINISH, REPLY, ROLE, Script, serve, token
from tests.support.spans import Spans

BODY = b"".join(REPLY)
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"


@pytest.fixture(params=[DirectConnection, HttpxConnection])
def run(request):
    """Call `use` with a sender."""

    def run(url, use=lambda sender: sender.send("m", "Hi", 3), **options):
        async def main():
            sender = ChatSender(Address(url), request.param, **{"timeout": 20, **options})
            try:
                return await use(sender)
            finally:
                await sender.close()

        return run_loop(main())

    return run


async def twice(sender):
    return [await sender.send("m", "Hi", 3) for _ in range(2)]


@contextmanager
def raw_server(response):
    """Answers each of two connections with these bytes, and hangs up."""

    def answer(listener):
        for _ in range(2):
            with listener.accept()[0] as connection:
                while not connection.recv(65536).endswith(b"}"):
                    pass
                connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    "response",
    [
        HEAD.replace(b"1.1", b"1.0") + b"\r\n" + BODY,
        HEAD + b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(BODY), BODY),
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + HEAD + b"connection: close\r\n\r\n" + BODY,
    ],
    ids=["until it closes", "with a length", "after an interim reply"],
)
def test_every_framing_of_a_body_is_read(run, response):
    with raw_server(response) as url:
        assert [(error, call.chunks) for call, error in run(url, twice)] == [(None, 3)] * 2


def test_what_is_not_http_is_a_failure(run):
    with raw_server(b"-ERR unknown command\r\n\r\n") as url:
        assert [call.outcome for call, _ in run(url, twice)] == ["error"] * 2


def test_a_body_left_open_after_the_last_event_is_not_waited_for(run):
    never = threading.Event()
    with serve(Script([*REPLY, never])) as server:
        began_at = time.monotonic()
        sent = run(server.url, twice)
        never.set()

    assert [error for _, error in sent] == [None, None]
    assert time.monotonic() - began_at < 20  # the timeout


def test_a_flood_of_chunks_is_counted_in_full(run):
    with serve(Script([ROLE, *[token()] * 5000, FINISH, DONE])) as server:
        assert [(error, call.chunks) for call, error in run(server.url, twice)] == [(None, 5000)] * 2


def test_a_large_prompt_arrives_whole(run):
    with chat_server() as server:
        call, error = run(server.url, lambda sender: sender.send("m", "word " * 2_000_000, 2))

    assert (error, call.reply.input_tokens) == (None, 2_000_000)


def test_tls_is_verified(run, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serve(tls=context) as server:
        assert "certificate is not trusted" in str(run(server.url).error)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert run(server.url).error is None


def test_a_late_call_counts_from_when_it_was_due(run):
    spans = Spans()
    with serve() as server:
        run(
            server.url,
            lambda sender: sender.send("m", "Hi", 3, due_at=time.perf_counter() - 100),
            telemetry=Telemetry(tracer_provider=spans.provider),
        )

    assert spans.tree()["prefilltap.ttft"] > spans.tree().seconds("pool_wait") >= 100
    assert spans.tree().parent.end_time < time.time_ns() + 1e9


def test_a_cancelled_call_is_exported_as_such(run):
    spans, never = Spans(), threading.Event()

    async def cancel(sender):
        task = asyncio.create_task(sender.send("m", "Hi", 3))
        while not server.requests:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    with serve(Script([ROLE, never])) as server:
        run(server.url, cancel, telemetry=Telemetry(tracer_provider=spans.provider))
        never.set()

    assert spans.tree()["prefilltap.outcome"] == "cancelled"


def test_a_tenant_stays_inside_its_header(run):
    with serve() as server:
        run(
            server.url, lambda sender: sender.send("m", "Hi", 3, tenant="a@é\r\nx: y"), tenant_header="x-team"
        )

    assert ("x-team", "a@%C3%A9%0D%0Ax:%20y") in server.requests[0].headers


def test_the_proxy_of_the_environment_is_used():
    with chat_server() as proxy, chat_server() as server:
        env = {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
        assert prefilltap("probe", "--base-url", server.url, env=env).exit_code == 0

    assert proxy.requests[-1].path == server.chat_url
    assert not server.requests
