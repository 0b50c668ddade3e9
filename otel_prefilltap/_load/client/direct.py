"""A connection that hands bytes to the tap from the event loop's own callback.

No task wakes for a chunk, which is what lets one core follow hundreds of streams and still time them well.
"""

from __future__ import annotations

import asyncio
from typing import cast

import anyio
import httptools
import httpx

from ..._phases.stream.cadence import REAL_WAIT
from ..._process import clock
from ..._tap.call import Call
from ..._types import Header
from .address import CONNECT_SECONDS, Address
from .connection import CHAT_HEADERS, LAST_EVENT, LINGER_SECONDS, MAX_ERROR_BODY_BYTES

_SLICE_BYTES = 4096  # see `_feed_in_slices`
_HANG_UP_SECONDS = 0.5  # a close this soon after a reply is the server's habit, not its idle timeout
_MAX_QUICK_READS, _GATHER_SECONDS = 8, 0.002  # see `_let_bytes_gather`
_MAX_IDLE_SECONDS = 2.0  # servers hang up after about 5, and a call sent just then would fail


class DirectConnection:
    def __init__(self, address: Address) -> None:
        self._address = address
        url = address.chat_url
        headers = {"host": url.netloc.decode(), **address.headers, **CHAT_HEADERS}
        self._head = b"POST %b HTTP/1.1\r\n%b" % (url.raw_path, _lines(headers))
        self._socket: _Socket | None = None
        self._idle_since = 0.0

    async def open(self) -> None:
        socket = self._socket
        if socket and not socket.transport.is_closing():
            will_close = socket.replied_at is not None and self._address.hangs_up
            if clock() - self._idle_since < _MAX_IDLE_SECONDS and not will_close:
                return
            await self.close()
        address = self._address
        loop = asyncio.get_running_loop()
        context = address.ssl_context if address.tls else None
        with anyio.move_on_after(CONNECT_SECONDS) as connecting:
            _, self._socket = await loop.create_connection(
                lambda: _Socket(address), *address.server, ssl=context
            )
        if connecting.cancelled_caught:
            raise httpx.ConnectTimeout("no answer")
        self._idle_since = clock()

    async def post(self, body: bytes, headers: dict[str, str], call: Call) -> bytes:
        call.network.stop_waiting()
        await self.open()
        socket = self._socket
        assert socket is not None
        call.network.use_socket(socket.transport.get_extra_info("socket"))
        request = b"%b%bcontent-length: %d\r\n\r\n%b" % (self._head, _lines(headers), len(body), body)
        try:
            return await socket.exchange(request, call)
        except BaseException:
            socket.transport.abort()  # so that the server stops generating
            raise
        finally:
            self._idle_since = clock()

    async def close(self) -> None:
        if self._socket:
            self._socket.transport.abort()


def _feed_in_slices(call: Call, body: bytes) -> None:
    """The tap counts a run of plain events in bulk, but a read that holds any other event one by one."""
    for start in range(0, len(body), _SLICE_BYTES):
        call.feed(body[start : start + _SLICE_BYTES])
        call.asked_at = clock()


def _lines(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class _Socket(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, address: Address) -> None:
        self.replied_at: float | None = None  # when its last reply ended, until the next begins
        self._address = address
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._call: Call | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(1, 0)  # so that `resume_writing` marks the end of an upload

    def exchange(self, request: bytes, call: Call) -> asyncio.Future[bytes]:
        self._call, self._status, self._error_body, self._quick_reads = call, 0, b"", 0
        self._headers: list[Header] = []
        self._complete = self._uploading = self._ends_at_close = False
        self._done: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        call.network.sending()
        self.transport.write(request)
        if not self._uploading:
            self.resume_writing()
        return self._done

    def pause_writing(self) -> None:
        self._uploading = True

    def resume_writing(self) -> None:
        self._uploading = False
        if self._call:
            self._call.network.sent()

    def data_received(self, data: bytes) -> None:
        call = self._call
        pieces = self._pieces
        if call is None:  # such as a 408 on an idle connection
            self.transport.abort()
            return
        failure = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            failure = error
        if pieces:
            body = b"".join(pieces)
            pieces.clear()
            if len(body) <= _SLICE_BYTES:
                call.feed(body)
            else:
                _feed_in_slices(call, body)
            now = clock()
            self._quick_reads = self._quick_reads + 1 if now - call.asked_at < REAL_WAIT else 0
            call.asked_at = now
            if self._quick_reads >= _MAX_QUICK_READS and call.timeline.first_token_at:
                self._let_bytes_gather()
            if self._status >= 300:
                self._error_body += body
                if len(self._error_body) > MAX_ERROR_BODY_BYTES:
                    self.transport.abort()
            elif body.endswith(LAST_EVENT) and not self._complete:
                self._done.get_loop().call_later(LINGER_SECONDS, self._stop_lingering, call)
        if self._complete or failure:
            self._end(failure)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        call, status, headers = self._call, self._parser.get_status_code(), self._headers
        self._headers = []
        if call and status >= 200:
            self._status, call.asked_at, self.replied_at = status, clock(), None
            call.note_headers(status, headers)
            framing = (b"content-length", b"transfer-encoding")
            self._ends_at_close = not any(name.lower() in framing for name, _ in headers)

    def on_message_complete(self) -> None:
        self._complete = self._status >= 200
        if self._complete and (self._uploading or not self._parser.should_keep_alive()):
            self.transport.abort()
        elif self._complete:
            self.replied_at = clock()

    def eof_received(self) -> None:
        self._note_hang_up()

    def _note_hang_up(self) -> None:
        """llama.cpp promises to keep the connection, and closes it after each stream.

        A call sent just then fails. The warm-up calls find this out, so no measured one needs a retry.
        """
        if self.replied_at is not None and clock() - self.replied_at < _HANG_UP_SECONDS:
            self._address.hangs_up = True

    def connection_lost(self, exception: Exception | None) -> None:
        if exception:
            self._note_hang_up()
        if self._call:
            self._end(exception or (None if self._ends_at_close else ConnectionResetError()))

    def _let_bytes_gather(self) -> None:
        """Chunks this close together are too close to time, so a system call for each is wasted."""
        self._quick_reads = 0
        if not self._complete:
            self.transport.pause_reading()
            self._done.get_loop().call_later(_GATHER_SECONDS, self._read_again)

    def _read_again(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _stop_lingering(self, call: Call) -> None:
        if self._call is call:
            self.transport.abort()

    def _end(self, failure: Exception | None) -> None:
        self._call = None
        if self._done.done():
            return
        if failure and self._status < 300:
            self._done.set_exception(failure)
        else:
            self._done.set_result(self._error_body)
