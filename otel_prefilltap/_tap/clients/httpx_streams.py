"""Stand between a response and its body. These shells only forward; `Call` does the rest."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import cache
from time import perf_counter as clock
from typing import Any

from ..._phases.timeline import Ending
from ..call import Call


def interrupt(call: Call, exception: BaseException) -> None:
    if isinstance(exception, Exception):
        call.end(Ending.FAILED, exception)
    else:  # a cancelled task, or Ctrl-C
        call.end(Ending.STOPPED)


def package_of(message: Any) -> Any:
    """httpx or httpx2, whichever a request or response belongs to."""
    return _package(message.__class__)


@cache
def _package(kind: type) -> Any:
    base = next(base for base in kind.__mro__ if base.__module__.partition(".")[0] in ("httpx", "httpx2"))
    return sys.modules[base.__module__.partition(".")[0]]


def watch_body(response: Any, call: Call, *, compressed: bool, is_async: bool) -> None:
    package = package_of(response)
    shell = (
        _shell(_AsyncShell, package.AsyncByteStream) if is_async else _shell(_Shell, package.SyncByteStream)
    )
    if compressed:
        response._decoder = _Decoder(response._get_content_decoder(), call)
    response.stream = shell(response.stream, call, compressed)


@cache
def _shell(ours: type, theirs: type) -> type:
    return type("TappedStream", (ours, theirs), {})  # a Response checks its stream with isinstance


class _Base:
    def __init__(self, stream: Any, call: Call, compressed: bool) -> None:
        self._stream = stream
        self._call = call
        self._compressed = compressed

    def __getattr__(self, name: str) -> Any:  # httpx2 looks here for `elapsed`
        return getattr(object.__getattribute__(self, "_stream"), name)

    def __del__(self) -> None:
        if call := self.__dict__.get("_call"):
            call.drop()

    def _note_compressed(self, data: bytes) -> None:
        self._call.active_at = clock()


class _Shell(_Base):
    def __iter__(self) -> Iterator[bytes]:
        call = self._call
        feed = self._note_compressed if self._compressed else call.feed
        call.asked_at = clock()
        try:
            for data in self._stream:
                feed(data)
                yield data
                call.asked_at = clock()
        except GeneratorExit:  # the app may go on with another iterator; `close` or `__del__` will tell
            raise
        except BaseException as exception:
            interrupt(call, exception)
            raise
        call.end(Ending.EOF)

    def close(self) -> None:
        self._call.end(Ending.STOPPED)
        self._stream.close()


class _AsyncShell(_Base):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        call = self._call
        feed = self._note_compressed if self._compressed else call.feed
        call.asked_at = clock()
        reads = aiter(self._stream)
        try:
            async for data in reads:
                feed(data)
                yield data
                call.asked_at = clock()
        except GeneratorExit:
            if hasattr(reads, "aclose"):  # whoever closed this iterator meant to close that one
                await reads.aclose()
            raise
        except BaseException as exception:
            interrupt(call, exception)
            raise
        call.end(Ending.EOF)

    async def aclose(self) -> None:
        self._call.end(Ending.STOPPED)
        await self._stream.aclose()


class _Decoder:
    """Shows `Call` what the response's own decoder gives, so that nothing is decompressed twice."""

    def __init__(self, decoder: Any, call: Call) -> None:
        self._decoder = decoder
        self._call = call
        # An app that reads raw bytes never comes here, and then we see nothing of the reply.
        self._followed, call.followed = call.followed, False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_decoder"), name)

    def decode(self, data: bytes) -> bytes | Iterator[bytes]:
        call = self._call
        if self._followed:
            self._followed, call.followed = False, True
        try:
            decoded = self._decoder.decode(data)
        except Exception as exception:
            interrupt(call, exception)
            raise
        if not isinstance(decoded, bytes):
            return self._pieces(decoded)  # httpx2
        call.feed(decoded)
        return decoded

    def _pieces(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        call, piece = self._call, None
        try:
            for piece in pieces:
                call.feed(piece)
                yield piece
                call.asked_at = clock()
        except Exception as exception:
            interrupt(call, exception)
            raise
        if piece is None:
            call.feed(b"")  # the wait for these bytes counts all the same
