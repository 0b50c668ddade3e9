"""The ways in which apps send a call and read its body. Each takes (url, **request) and returns the bytes."""

import asyncio

import aiohttp
import pytest
import requests
import urllib3

from tests.support.server import CHAT
from tests.wire.harness import document

TIMEOUT = 30


def with_aiohttp(scenario, **options):
    async def main():
        async with aiohttp.ClientSession(**options) as session:
            return await scenario(session)

    return asyncio.run(main())


def _aiohttp(read):
    def way(url, headers=None, timeout=TIMEOUT):
        async def scenario(session):
            async with session.post(url, json=CHAT, headers=headers) as response:
                return await read(response)

        return with_aiohttp(scenario, timeout=aiohttp.ClientTimeout(total=timeout))

    return way


async def _join(pieces):
    return b"".join([piece[0] if isinstance(piece, tuple) else piece async for piece in pieces])


def session():
    session = requests.Session()
    session.trust_env = False
    return session


def _requests(read, stream=True):
    def way(url, headers=None, timeout=TIMEOUT):
        with (
            session() as client,
            client.post(url, json=CHAT, headers=headers, stream=stream, timeout=timeout) as reply,
        ):
            return read(reply)

    return way


def _urllib3(read, **options):
    def way(url, headers=None, timeout=TIMEOUT):
        with urllib3.PoolManager(retries=False, timeout=timeout) as pools:
            return read(pools.request("POST", url, body=document(CHAT).decode(), headers=headers, **options))

    return way


def _until_empty(read):
    return b"".join(iter(read, b""))


WAYS = {
    "aiohttp read": _aiohttp(lambda response: response.read()),
    "aiohttp lines": _aiohttp(lambda response: _join(response.content)),
    "aiohttp iter_any": _aiohttp(lambda response: _join(response.content.iter_any())),
    "aiohttp iter_chunked": _aiohttp(lambda response: _join(response.content.iter_chunked(64))),
    "aiohttp iter_chunks": _aiohttp(lambda response: _join(response.content.iter_chunks())),
    "requests content": _requests(lambda response: response.content, stream=False),
    "requests iter_content": _requests(lambda response: b"".join(response.iter_content(512))),
    "urllib3 preloaded": _urllib3(lambda response: response.data),
    "urllib3 read": _urllib3(
        lambda response: _until_empty(lambda: response.read(4096)), preload_content=False
    ),
}
if hasattr(urllib3.HTTPResponse, "read1"):
    WAYS["urllib3 read1"] = _urllib3(lambda response: _until_empty(response.read1), preload_content=False)

every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
each_library = pytest.mark.parametrize(
    "way",
    [WAYS[name] for name in ("aiohttp lines", "requests iter_content", "urllib3 preloaded")],
    ids=["aiohttp", "requests", "urllib3"],
)
