"""What is particular to aiohttp, alone and under httpx."""

import asyncio
import gc
import threading

import aiohttp
import openai
import pytest
from google import genai

from otel_prefilltap import flush
from tests.support.server import CHAT, DONE, FINISH, REPLY, ROLE, Script, refusing_url, serve, token
from tests.wire.streams import APIS

from .ways import with_aiohttp


@pytest.fixture
def held():
    """A server that stops after the first token, until `held.resume` is set."""
    resume = threading.Event()
    with serve(Script([token(), resume, token(), FINISH, DONE])) as server:
        server.resume = resume
        yield server
        resume.set()


def test_leaving_the_block_halfway_is_cancelled(spans, held):
    async def scenario(session):
        async with session.post(held.chat_url, json=CHAT) as response:
            assert isinstance(response.content, aiohttp.StreamReader)
            await response.content.readline()
        return spans.tree()

    assert with_aiohttp(scenario)["prefilltap.outcome"] == "cancelled"


def test_read_that_wait_for_gave_up_on_ends_nothing(spans, held):
    async def scenario(session):
        async with session.post(held.chat_url, json=CHAT) as response:
            await response.content.readuntil(b"\n\n")
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(response.content.readany(), 0.05)
            held.resume.set()
            await response.read()

    with_aiohttp(scenario)
    assert (spans.tree()["prefilltap.outcome"], spans.tree()["prefilltap.chunks"]) == ("ok", 2)


def test_task_cancelled_at_any_step_leaves_one_tree(spans, held):
    async def scenario(session):
        async def call():
            async with session.post(held.chat_url, json=CHAT) as response:
                await response.read()

        for steps in range(1, 15):
            task = asyncio.create_task(call())
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

    with_aiohttp(scenario)
    assert [tree["prefilltap.outcome"] for tree in spans.trees()] == ["cancelled"] * 14


def test_reply_that_is_never_read_is_still_a_tree(spans):
    async def scenario(session):
        await session.post(server.chat_url, json=CHAT)

    with serve() as server:
        with_aiohttp(scenario)
    gc.collect()
    flush()
    assert spans.tree()["http.response.status_code"] == 200


def test_waiting_for_a_connection_is_pool_wait_and_the_apps_trace_config_still_hears(spans):
    queued, config = [], aiohttp.TraceConfig()

    async def note(*args):
        queued.append(args)

    async def scenario():
        connector = aiohttp.TCPConnector(limit=1)
        async with aiohttp.ClientSession(connector=connector, trace_configs=[config]) as session:

            async def call():
                async with session.post(server.chat_url, json=CHAT) as response:
                    await response.read()

            await asyncio.gather(call(), call())

    config.on_connection_queued_start.append(note)
    with serve(Script([0.6, *REPLY]), Script()) as server:
        asyncio.run(scenario())

    assert max(tree.get("prefilltap.pool_wait.duration") or 0 for tree in spans.trees()) > 0.3
    assert len(queued) == 1


def test_body_that_aiohttp_leaves_compressed_is_not_called_truncated(spans):
    async def scenario(session):
        async with session.post(server.chat_url, json=CHAT) as response:
            await response.read()

    with serve(Script([b"\x1f\x8b\x08\0" + ROLE], headers={"content-encoding": "gzip"})) as server:
        with_aiohttp(scenario, auto_decompress=False)
    assert spans.tree()["prefilltap.outcome"] == "ok"


async def chat_over_aiohttp(url):
    options = {
        "api_key": "key",
        "max_retries": 0,
        "http_client": openai.DefaultAioHttpClient(trust_env=False),
    }
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as client:
        return [chunk async for chunk in await client.chat.completions.create(**CHAT)]


def test_httpx_over_aiohttp_is_one_tree_with_its_network_measured(spans):
    with serve() as server:
        asyncio.run(chat_over_aiohttp(server.url))

    tree = spans.tree()
    assert (tree["prefilltap.outcome"], tree["prefilltap.chunks"]) == ("ok", 3)
    assert tree["prefilltap.network.rtt"] > 0 and tree.seconds("network") > 0
    assert not tree.children["network"].events


def test_httpx_over_aiohttp_that_cannot_connect_is_one_failed_tree(spans):
    with refusing_url() as url, pytest.raises(openai.APIConnectionError):
        asyncio.run(chat_over_aiohttp(url))

    assert (spans.tree().phases, spans.tree()["prefilltap.outcome"]) == (["network"], "error")


def test_google_genai_prefers_aiohttp(spans):
    async def scenario():
        client = genai.Client(vertexai=False, api_key="key", http_options={"base_url": server.url})
        async with client.aio:
            return [
                part
                async for part in await client.aio.models.generate_content_stream(model="m", contents="Hi")
            ]

    with serve(Script(APIS["gemini"].reads())) as server:
        assert len(asyncio.run(scenario())) == 4

    tree = spans.tree()
    assert (tree["prefilltap.outcome"], tree["prefilltap.chunks"]) == ("ok", 3)
    assert tree["prefilltap.network.rtt"] > 0
