"""What is particular to urllib3 and requests."""

import gc
import socket
import ssl
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme
import urllib3
from opentelemetry import context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from otel_prefilltap import flush, instrument
from tests.support.server import CHAT, CUT, DONE, FINISH, REPLY, Script, serve, token
from tests.support.spans import Spans
from tests.wire.harness import document

from .ways import session

BODY = document(CHAT)
PATH = "/v1/chat/completions"


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_stream_left_halfway_is_cancelled_and_freed_without_garbage_collection(spans, ending):
    resume = threading.Event()
    with serve(Script([token(), resume])) as server, session() as client:
        gc.disable()
        try:
            response = client.post(server.chat_url, json=CHAT, stream=True)
            response.raw.read(len(token()))  # on Python 3.10, an abandoned iterator is a cycle without us too
            if ending == "closed":
                response.close()
            raw = weakref.ref(response.raw)
            del response
            assert raw() is None
        finally:
            gc.enable()
            resume.set()

    flush()
    assert (spans.tree()["prefilltap.outcome"], spans.tree()["prefilltap.chunks"]) == ("cancelled", 1)


@pytest.mark.parametrize("preload", [True, False])
def test_each_of_urllib3s_own_retries_is_a_tree(spans, preload):
    retries = urllib3.Retry(3, allowed_methods=None, status_forcelist=[503])
    with serve(Script(before_headers=[CUT]), Script([b"busy"], status=503), Script()) as server:
        pool = urllib3.HTTPConnectionPool("127.0.0.1", server.server_port, retries=retries)
        assert pool.urlopen("POST", PATH, BODY, preload_content=preload).data == b"".join(REPLY)

    assert [tree.get("error.type") for tree in spans.trees()] == [
        "http.client.RemoteDisconnected",
        "503",
        None,
    ]


def test_waiting_for_a_connection_is_pool_wait(spans):
    with serve(Script([1.0, *REPLY]), Script()) as server, ThreadPoolExecutor(2) as threads:
        pool = urllib3.HTTPConnectionPool("127.0.0.1", server.server_port, maxsize=1, block=True)
        list(threads.map(lambda _: pool.urlopen("POST", PATH, BODY), range(2)))

    assert max(tree.get("prefilltap.pool_wait.duration") or 0 for tree in spans.trees()) > 0.1


def test_tls_has_a_round_trip_on_new_and_reused_connections(spans):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serve(tls=tls) as server, authority.cert_pem.tempfile() as trusted, session() as client:
        for _ in range(2):
            client.post(server.chat_url, json=CHAT, verify=trusted)

    assert [tree["prefilltap.network.rtt"] > 0 for tree in spans.trees()] == [True, True]


def test_through_a_proxy_the_server_is_the_urls(spans):
    with serve() as proxy, session() as client:
        client.post(f"http://127.0.0.1:9{PATH}", json=CHAT, proxies={"http": proxy.url})

    assert (spans.tree()["server.port"], spans.tree()["prefilltap.outcome"]) == (9, "ok")


def test_stream_that_is_not_chunked_has_its_first_token_dated_though_the_app_waits_for_more(spans):
    def answer(listener):
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            while request.readline().strip():
                pass
            request.read(len(BODY))
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + token())
            for _ in range(4):
                threading.Event().wait(0.1)
                connection.sendall(token())
            connection.sendall(FINISH + DONE)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as thread,
        session() as client,
    ):
        thread.submit(answer, listener)
        client.post(f"http://127.0.0.1:{listener.getsockname()[1]}{PATH}", data=BODY)

    assert spans.tree()["prefilltap.chunks"] == 5
    assert spans.tree().seconds("decode") > 0.05


def test_httpx_over_urllib3_is_one_tree_with_its_network_measured(spans):
    def send(request):
        reply = urllib3.PoolManager().request(
            "POST", str(request.url), body=request.content, preload_content=False
        )
        return httpx.Response(reply.status, content=reply.stream())

    with serve() as server, httpx.Client(transport=httpx.MockTransport(send)) as client:
        client.post(server.chat_url, json=CHAT)

    assert (spans.tree()["prefilltap.chunks"], spans.tree()["prefilltap.network.rtt"] > 0) == (3, True)


def test_an_exporter_that_sends_while_a_call_ends_is_not_disturbed():
    spans = Spans()
    with serve(Script([])) as collector, serve() as server, session() as client:
        spans.provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
        instrument(tracer_provider=spans.provider, propagate=True)
        assert client.post(server.chat_url, json=CHAT).content == b"".join(REPLY)

    assert spans.tree()["prefilltap.outcome"] == "ok"
    assert len(collector.requests) == len(spans.all())
    assert not any("traceparent" in dict(request.headers) for request in collector.requests)


def test_patched_in_twice_there_is_one_tree(spans, monkeypatch):
    ours = urllib3.HTTPConnectionPool.urlopen
    monkeypatch.setattr(urllib3.HTTPConnectionPool, "urlopen", lambda *args, **kwargs: ours(*args, **kwargs))
    instrument(tracer_provider=spans.provider)
    with serve() as server, session() as client:
        client.post(server.chat_url, json=CHAT)

    assert spans.tree()["prefilltap.chunks"] == 3


def test_under_the_switch_that_the_requests_and_botocore_instrumentors_set_we_still_trace(spans):
    attached = context.attach(context.set_value(context._SUPPRESS_HTTP_INSTRUMENTATION_KEY, True))
    try:
        with serve() as server, session() as client:
            client.post(server.chat_url, json=CHAT)
    finally:
        context.detach(attached)

    assert spans.tree()["prefilltap.outcome"] == "ok"
