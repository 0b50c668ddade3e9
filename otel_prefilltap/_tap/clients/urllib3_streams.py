"""Stand between a urllib3 response and the app. These classes only forward; `Call` does the rest.

A response is turned into a subclass of its own class. Methods set on the object would form a reference
cycle, and a stream that the app dropped would stay open, and generating, until the next garbage collection.
"""

from __future__ import annotations

import http.client
from collections.abc import Callable, Iterator
from functools import cache
from math import inf
from typing import Any

from ..._phases.timeline import Ending
from ..._process import clock
from ..call import Call

_MAX_PIECE_BYTES = 64 * 1024  # `read1` allocates as much as it is asked for


def watch_body(response: Any, source: Any, call: Call) -> None:
    """`source` is what the response reads from. `response` has not been initialised yet."""
    # A body whose length is known from the start is no stream, and has no first token to date.
    may_be_stream = type(source) is http.client.HTTPResponse and source.length is None
    response._prefilltap_source_feeds = may_be_stream and not call.compressed
    response._prefilltap_compressed, call.compressed = call.compressed, False  # we see it decoded
    response._prefilltap_call = call
    response.__class__ = _tapped_class(response.__class__)
    if response._prefilltap_source_feeds:
        source._prefilltap_call = call
        source.__class__ = _TappedSource


class _TappedSource(http.client.HTTPResponse):
    """`read(n)` returns only once it has `n` bytes, long after a first token. So we read piece by piece."""

    _prefilltap_call: Call

    def read(self, amt: int | None = None) -> bytes:
        call = self._prefilltap_call
        pieces: list[bytes] = []
        wanted = inf if amt is None or amt < 0 else amt
        while wanted:
            call.asked_at = clock()
            try:
                piece = self.read1(int(min(wanted, _MAX_PIECE_BYTES)))
            except http.client.IncompleteRead as error:
                raise http.client.IncompleteRead(b"".join(pieces)) from error
            if not piece:
                break
            call.feed(piece)
            pieces.append(piece)
            wanted -= len(piece)
        return b"".join(pieces)


@cache
def _tapped_class(base: Any) -> type:
    class HTTPResponse(base):  # type: ignore[misc]
        _prefilltap_is_parsing = False

        def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
            feed = not self._prefilltap_source_feeds
            data = _follow(self, super().read, feed, amt, *args, **kwargs)
            if amt is None or amt < 0:
                self._prefilltap_call.end(Ending.EOF)
            return data

        if hasattr(base, "read1"):  # since urllib3 2.2

            def read1(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
                return _follow(self, super().read1, True, amt, *args, **kwargs)

        def read_chunked(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
            call: Call = self._prefilltap_call
            return call.follow(super().read_chunked(*args, **kwargs), self)

        def drain_conn(self) -> None:
            super().drain_conn()
            self._prefilltap_call.end(Ending.STOPPED)

        def _update_chunk_length(self) -> None:
            """At a broken chunk urllib3 closes the response itself, and then raises. The app did not stop."""
            self._prefilltap_is_parsing = True
            try:
                super()._update_chunk_length()
            finally:
                self._prefilltap_is_parsing = False

        def close(self) -> None:
            if not self._prefilltap_is_parsing:
                self._prefilltap_call.end(Ending.STOPPED)
            super().close()

        def __del__(self) -> None:
            self._prefilltap_call.drop()
            super().__del__()

    return HTTPResponse


def _follow(
    response: Any, read: Callable[..., Any], feed: bool, amt: int | None, /, *args: Any, **kwargs: Any
) -> Any:
    call = response._prefilltap_call
    call.asked_at = clock()
    try:
        data = read(amt, *args, **kwargs)
    except BaseException as exception:
        call.interrupt(exception)
        raise
    if data and feed:
        call.feed(data)
    # A decoder may hold more than it has returned, so only an empty read ends a compressed body.
    if amt != 0 and (not data or (response.isclosed() and not response._prefilltap_compressed)):
        call.end(Ending.EOF)
    return data
