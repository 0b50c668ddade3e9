"""Stand between an aiohttp response and its `content`. This only forwards; `Call` does the rest."""

from collections.abc import Awaitable
from typing import Any

import wrapt

from ..._phases.timeline import Ending
from ..._process import clock
from ..call import Call

_BLANK_LINES = (b"\n", b"\r\n")


class _Reads:
    """Tells a call of each read. Apart from the proxy, whose attributes are slow to reach."""

    def __init__(self, content: Any, call: Call) -> None:
        self.call = call
        self._content = content
        self._is_waiting = False
        self._blank_line = b""

    def __del__(self) -> None:
        self.call.drop()

    async def follow(self, read: Awaitable[Any]) -> Any:
        # A cancelled read ends nothing: after `wait_for` times out, the app may wait on for the same bytes.
        if not self._is_waiting:
            self.call.asked_at = clock()
            self._is_waiting = True
        try:
            result = await read
        except Exception as exception:
            self.call.interrupt(exception)
            raise
        self.feed(result[0] if type(result) is tuple else result)
        return result

    def feed(self, data: bytes) -> None:
        self._is_waiting = False
        # An app that reads lines gets each event's blank line apart. Alone it would stop us from skimming.
        if data in _BLANK_LINES and not self._blank_line:
            self._blank_line = data
        elif data:
            self.call.feed(self._blank_line + data)
            self._blank_line = b""
        if self._content.at_eof():
            self.call.end(Ending.EOF)


class TappedContent(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A `StreamReader`. The parser keeps the real one, so only the app and the response come through here."""

    def __init__(self, content: Any, call: Call) -> None:
        super().__init__(content)
        self._self_reads = _Reads(content, call)

    async def read(self, n: int = -1) -> Any:
        if n >= 0:
            return await self._self_reads.follow(self.__wrapped__.read(n))
        return b"".join([piece async for piece in self.iter_any()])  # as aiohttp does, so we see each arrive

    async def readany(self) -> Any:
        return await self._self_reads.follow(self.__wrapped__.readany())

    async def readchunk(self) -> Any:
        return await self._self_reads.follow(self.__wrapped__.readchunk())

    async def readline(self, **kwargs: Any) -> Any:
        return await self._self_reads.follow(self.__wrapped__.readline(**kwargs))

    async def readuntil(self, *args: Any, **kwargs: Any) -> Any:
        return await self._self_reads.follow(self.__wrapped__.readuntil(*args, **kwargs))

    def read_nowait(self, n: int = -1) -> Any:
        self._self_reads.call.asked_at = clock()
        self._self_reads.feed(data := self.__wrapped__.read_nowait(n))
        return data

    # `__class__` is aiohttp's own. Given the proxy, these of its methods call those above.
    async def readexactly(self, n: int) -> Any:
        return await self.__class__.readexactly(self, n)

    def __aiter__(self) -> Any:
        return self.__class__.__aiter__(self)

    def iter_any(self) -> Any:
        return self.__class__.iter_any(self)

    def iter_chunked(self, n: int) -> Any:
        return self.__class__.iter_chunked(self, n)

    def iter_chunks(self) -> Any:
        return self.__class__.iter_chunks(self)

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """The response calls this when it is closed or released."""
        self.__wrapped__.set_exception(*args, **kwargs)
        self._self_reads.call.end(Ending.STOPPED)
