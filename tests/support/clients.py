"""Write a scenario once, as a coroutine, and run it on httpx and httpx2, sync, asyncio and trio."""

import inspect
import ssl
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import ModuleType

import anyio
import httpx
import httpx2

from tests.support.server import CHAT, REPLY

MOCK_URL = "http://llm.invalid/v1/chat/completions"
_NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the usual certificates is slow


@dataclass(frozen=True)
class Flavour:
    package: ModuleType
    mode: str

    def __str__(self):
        return f"{self.package.__name__}-{self.mode}"

    @property
    def is_async(self):
        return self.mode != "sync"

    def make(self, **options):
        kind = self.package.AsyncClient if self.is_async else self.package.Client
        return kind(**{"verify": _NO_TRUST, "trust_env": False, "timeout": 30, **options})

    def run(self, scenario, client=None, **options):
        async def main():
            async with Caller(client or self.make(**options), self.is_async).opened() as caller:
                return await scenario(caller)

        return anyio.run(main, backend="trio" if self.mode == "trio" else "asyncio")

    def fetch(self, url, request=None, **options):
        """Make one call, and return its response, read."""
        return self.run(lambda caller: caller.post(url, **(request or {})), **options)

    def mock(self, reads=REPLY, status=200, headers=()):
        """A transport that answers with exactly these reads. An exception among them is raised."""

        def body():
            for read in reads:
                if isinstance(read, BaseException):
                    raise read
                yield read

        async def async_body():
            for read in body():
                yield read

        make_body = async_body if self.is_async else body
        return self.package.MockTransport(
            lambda request: self.package.Response(status, headers=headers, content=make_body())
        )


FLAVOURS = [Flavour(package, mode) for package in (httpx, httpx2) for mode in ("sync", "asyncio", "trio")]
PLAIN = FLAVOURS[0]


def mock_client(reads=REPLY, **options):
    return httpx.Client(transport=PLAIN.mock(reads, **options))


def mock_call(reads=REPLY, url=MOCK_URL, **request):
    with mock_client(reads) as client:
        return client.post(url, **{"json": CHAT, **request})


class Caller:
    def __init__(self, client, is_async):
        self.client = client
        self._prefix = "a" if is_async else ""

    @asynccontextmanager
    async def opened(self):
        try:
            yield self
        finally:
            await self.close(self.client)

    async def post(self, url, **request):
        return await _settled(self.client.post(url, **{"json": CHAT, **request}))

    async def open(self, url, **request):
        request = self.client.build_request("POST", url, **{"json": CHAT, **request})
        return await _settled(self.client.send(request, stream=True))

    def reads(self, response, kind="bytes"):
        return Reads(getattr(response, f"{self._prefix}iter_{kind}")())

    async def close(self, thing):
        await _settled(getattr(thing, f"{self._prefix}close")())


class Reads:
    def __init__(self, iterator):
        self._iterator = iterator

    def __aiter__(self):
        return self

    async def __anext__(self):
        if hasattr(self._iterator, "__anext__"):
            return await anext(self._iterator)
        for read in self._iterator:
            return read
        raise StopAsyncIteration

    async def until(self, text):
        while text not in await anext(self):
            pass

    async def rest(self):
        return [read async for read in self]


async def _settled(result):
    return await result if inspect.isawaitable(result) else result
