"""However a call ends, it is exactly one tree that says how."""

import asyncio
import contextvars
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import httpx2
import openai
import pytest
from opentelemetry import trace
from opentelemetry.trace import StatusCode

from otel_prefilltap import flush
from otel_prefilltap._tap import lifetime
from tests.support.clients import MOCK_URL, Caller, Flavour, mock_call, mock_client
from tests.support.server import (
    CHAT,
    CUT,
    DONE,
    FINISH,
    REPLY,
    ROLE,
    Script,
    document,
    event,
    refusing_url,
    serve,
    token,
)

NEVER = 60.0
HANGING = Script([ROLE, token(), NEVER])
# Trio warns of httpx's own generators, which an app that stops reading leaves to it.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")


def ending(tree):
    failed = tree.parent.status.status_code is StatusCode.ERROR
    assert failed == (tree["prefilltap.outcome"] in ("error", "truncated")) == ("error.type" in tree)
    return tree["prefilltap.outcome"], tree.get("error.type")


def test_closing_halfway_is_cancelled_and_ended_when_close_returns(flavour, spans):
    async def scenario(caller):
        response = await caller.open(server.chat_url)
        reads = caller.reads(response)
        await reads.until(b"word")
        assert spans.all() == ()
        await caller.close(response)
        assert ending(spans.tree()) == ("cancelled", None)
        await caller.close(response)

    with serve(HANGING) as server:
        flavour.run(scenario)

    assert spans.tree().phases[-1] == "decode"


def test_closing_before_the_first_token_has_no_ttft(flavour, spans):
    async def scenario(caller):
        await caller.close(await caller.open(server.chat_url))

    with serve(Script([NEVER])) as server:
        flavour.run(scenario)

    tree = spans.tree()
    assert (ending(tree), tree.phases) == (("cancelled", None), ["network", "server"])
    assert "prefilltap.ttft" not in tree


@pytest.mark.parametrize("read_some", [False, True], ids=["unread", "half-read"])
def test_a_dropped_stream_is_dated_at_its_last_activity(flavour, spans, read_some):
    async def scenario(caller):
        response = await caller.open(MOCK_URL)
        reads = caller.reads(response)
        if read_some:
            await reads.until(b"word")
        last_active_ns = time.time_ns()
        time.sleep(0.03)
        return last_active_ns

    last_active_ns = flavour.run(scenario, transport=flavour.mock())
    gc.collect(1)
    if not (flush() and spans.all()):
        gc.collect()
        flush()

    assert ending(spans.tree()) == ("cancelled", None)
    assert spans.tree().parent.end_time < last_active_ns + 0.02e9


def test_breaking_out_of_an_openai_stream(spans):
    with serve(HANGING) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="k")
        for chunk in client.chat.completions.create(**CHAT):
            if chunk.choices[0].delta.content:
                break
        gc.collect()
        flush()

    assert ending(spans.tree()) == ("cancelled", None)


@pytest.mark.parametrize("package", [httpx, httpx2])
def test_nothing_is_exported_inside_garbage_collection_and_the_next_call_does_it(package, spans):
    class Holder:
        def __del__(self):
            self.response.close()

    client = package.Client(transport=Flavour(package, "sync").mock())
    holder = Holder()
    holder.cycle = holder
    holder.response = client.send(client.build_request("POST", MOCK_URL, json=CHAT), stream=True)
    del holder
    gc.collect()
    assert spans.all() == ()

    mock_call()
    assert [ending(tree)[0] for tree in spans.trees()] == ["cancelled", "ok"]


@pytest.mark.parametrize("package", [httpx, httpx2])
def test_a_task_cancelled_at_any_step_leaves_one_tree(package, spans):
    async def main():
        for steps in range(1, 100):
            async with Caller(Flavour(package, "asyncio").make(), True).opened() as caller:
                task = asyncio.create_task(caller.post(server.chat_url))
                for _ in range(steps):
                    await asyncio.sleep(0.0002)
                task.cancel()
                await asyncio.wait([task])
            (tree,) = spans.trees()
            spans.exporter.clear()
            outcomes.append(ending(tree))
            if not task.cancelled():
                assert task.result().content == b"".join(REPLY)
                break

    outcomes = []
    with serve(Script([step for piece in REPLY for step in (0.001, piece)])) as server:
        asyncio.run(main())

    assert outcomes[0] == ("cancelled", None)
    assert set(outcomes) <= {("cancelled", None), ("ok", None)}


@pytest.mark.parametrize(
    ("script", "last_phase"),
    [(Script(before_headers=[NEVER]), "server"), (HANGING, "decode")],
    ids=["before headers", "in the body"],
)
def test_a_cancel_scope_passes_through(async_flavour, spans, script, last_phase):
    async def scenario(caller):
        async def step(name, info):
            if last_phase == "server" and name.endswith("receive_response_headers.started"):
                scope.cancel()

        with anyio.CancelScope() as scope:
            response = await caller.open(server.chat_url, extensions={"trace": step})
            reads = caller.reads(response)
            await reads.until(b"word")
            scope.cancel()
            await reads.rest()
        assert scope.cancelled_caught
        assert ending(spans.tree()) == ("cancelled", None)

    with serve(script) as server:
        async_flavour.run(scenario)

    assert spans.tree().phases[-1] == last_phase


def test_ctrl_c_passes_through(spans):
    with pytest.raises(KeyboardInterrupt):
        mock_call([token(), KeyboardInterrupt()])

    assert ending(spans.tree()) == ("cancelled", None)


@pytest.mark.parametrize(
    ("script", "exception"),
    [
        (Script(before_headers=[NEVER]), "ReadTimeout"),
        (HANGING, "ReadTimeout"),
        (Script(before_headers=[CUT]), "RemoteProtocolError"),
        (Script([ROLE, token(), CUT]), "RemoteProtocolError"),
    ],
    ids=["timeout before headers", "timeout in the body", "cut before headers", "cut in the body"],
)
def test_a_failure_is_raised_and_named(flavour, spans, script, exception):
    timeout = flavour.package.Timeout(30, read=0.03 if exception == "ReadTimeout" else 30)
    with serve(script) as server, pytest.raises(getattr(flavour.package, exception)):
        flavour.fetch(server.chat_url, timeout=timeout)

    assert ending(spans.tree()) == ("error", f"{flavour.package.__name__}.{exception}")


def test_a_refused_connection_is_all_network(flavour, spans):
    with refusing_url() as url, pytest.raises(flavour.package.ConnectError):
        flavour.fetch(url + "/v1/chat/completions")

    assert ending(spans.tree()) == ("error", f"{flavour.package.__name__}.ConnectError")
    assert spans.tree().phases == ["network"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (document({"error": {"message": "no"}}, status=503), ("error", "503")),
        (Script([ROLE, token(), event(error={"type": "overloaded"}), DONE]), ("error", "overloaded")),
        (document({"error": {"code": "busy"}}), ("error", "busy")),
        (Script([ROLE, token()]), ("truncated", "truncated")),
        (Script([]), ("truncated", "truncated")),
        (Script([b"<html>Sign in</html>"]), ("truncated", "truncated")),
        (Script([DONE]), ("error", "empty_reply")),
        (Script([b"\x1b\x03\xf8\n"], headers={"content-encoding": "compress"}), ("ok", None)),
        (Script([ROLE, token(), FINISH]), ("ok", None)),
        (Script([ROLE, FINISH, DONE]), ("ok", None)),
    ],
    ids=[
        "503",
        "error event",
        "error document",
        "no end",
        "empty",
        "web page",
        "only [DONE]",
        "unreadable",
        "no [DONE]",
        "no output",
    ],
)
def test_the_reply_decides_the_outcome(spans, script, expected):
    with serve(script) as server:
        Flavour(httpx, "sync").fetch(server.chat_url)

    tree = spans.tree()
    assert ending(tree) == expected
    assert token() in script.body or "prefilltap.ttft" not in tree


def test_a_cut_after_the_terminal_event_is_a_success_and_is_still_raised(spans):
    with pytest.raises(httpx.ReadError):
        mock_call([*REPLY, httpx.ReadError("reset")])

    assert ending(spans.tree()) == ("ok", None)


def test_a_stream_opened_in_one_task_and_finished_in_another(async_flavour, spans, told):
    async def scenario(caller):
        async def begin():
            with spans.provider.get_tracer("app").start_as_current_span("opener"):
                opened.append(caller.reads(await caller.open(server.chat_url)))
                await anext(opened[0])

        opened = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(begin)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(opened[0].rest)

    with serve() as server:
        async_flavour.run(scenario)

    assert ending(spans.tree()) == ("ok", None)
    assert spans.tree().parent.parent == spans.all()[0].context
    assert told() == []


def test_a_coroutine_abandoned_while_sending_is_one_tree_and_logs_nothing(spans, told):
    async def hang(request):
        await asyncio.sleep(0)

    sending = httpx.AsyncClient(transport=httpx.MockTransport(hang)).post(MOCK_URL, json=CHAT)
    contextvars.copy_context().run(sending.send, None)
    sending.close()

    assert (ending(spans.tree()), told()) == (("cancelled", None), [])
    assert not trace.get_current_span().get_span_context().is_valid


def test_threads_that_race_to_end_a_call_leave_one_tree(spans):
    def close(response):
        together.wait()
        response.stream.close()

    together = threading.Barrier(4)
    with mock_client() as client, ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            response = client.send(client.build_request("POST", MOCK_URL, json=CHAT), stream=True)
            list(pool.map(close, [response] * 4))

    assert len(spans.trees()) == 50
    assert not lifetime._calls.get().open
