"""Stand between a response and its body. These shells only forward; `Call` does the rest."""

import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import cache
from typing import Any

import msgspec

from ..._phases.timeline import Ending
from ..._process import clock
from ..call import Call


@cache
def package_of(kind: type) -> Any:
    """httpx or httpx2, whichever a class of request or response belongs to."""
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next(sys.modules[name] for name in packages if name in ("httpx", "httpx2"))


def watch_body(response: Any, call: Call, *, is_async: bool) -> None:
    package = package_of(response.__class__)
    bases = (_AsyncStream, package.AsyncByteStream) if is_async else (_SyncStream, package.SyncByteStream)
    if call.compressed:
        response._decoder = _Decoder(response._get_content_decoder(), call)
    response.stream = _stream_class(bases)(response.stream, call, _Finalizer(call))


@cache
def _stream_class(bases: tuple[type, type]) -> type:
    return type("TappedStream", bases, {})  # a Response checks its stream with isinstance


class _Finalizer(msgspec.Struct):
    """Drops the call once nobody can read its body.

    It is apart from the stream, which in httpx is in a reference cycle with the response. A finalizer that
    touched that cycle could make it, and the request's body, outlive a garbage collection.
    """

    call: Call

    def __del__(self) -> None:
        if not self.call.timeline.ended_at:
            self.call.drop()


class _Wrapper:
    def __init__(self, wrapped: Any, call: Call, finalizer: _Finalizer | None = None) -> None:
        self._wrapped = wrapped
        self._call = call
        self._finalizer = finalizer

    def __getattr__(self, name: str) -> Any:  # httpx2 looks here for `elapsed`
        return getattr(object.__getattribute__(self, "_wrapped"), name)


class _SyncStream(_Wrapper):
    def __iter__(self) -> Iterator[bytes]:
        return self._call.follow(self._wrapped, self._finalizer)

    def close(self) -> None:
        self._call.end(Ending.STOPPED)
        self._wrapped.close()


class _AsyncStream(_Wrapper):
    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._call.afollow(self._wrapped, self._finalizer)

    async def aclose(self) -> None:
        self._call.end(Ending.STOPPED)
        await self._wrapped.aclose()


class _Decoder(_Wrapper):
    """Shows `Call` what the response's own decoder gives, so that nothing is decompressed twice.

    An app that reads raw bytes never comes here, and then we see nothing of the reply.
    """

    def decode(self, data: bytes) -> bytes | Iterator[bytes]:
        try:
            decoded = self._wrapped.decode(data)
        except Exception as exception:
            self._call.interrupt(exception)
            raise
        if not isinstance(decoded, bytes):
            return self._pieces(decoded)  # httpx2
        self._call.feed(decoded)
        return decoded

    def _pieces(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        call = self._call
        piece = None
        try:
            for piece in pieces:
                call.feed(piece)
                yield piece
                call.asked_at = clock()
        except Exception as exception:
            call.interrupt(exception)
            raise
        if piece is None:
            call.feed(b"")  # the wait for these bytes counts all the same
