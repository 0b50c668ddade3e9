"""The shell for aiohttp.

Each attempt calls `connector.connect(request)`, `request.send(connection)` and `response.start(connection)`.
Only the first is patched on its class. An LLM call has the others replaced on its own objects, each until
it is called, so other requests pay for one check.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ..._guard import log_internal_error
from ..._phases.timeline import Ending
from ..._wire.dialects import dialects_for
from ..network import Network
from ..tap import Attempt, Tap
from .aiohttp_streams import TappedContent
from .outgoing import describe

if TYPE_CHECKING:
    from .hook import Patch

_find_parts = attrgetter("ClientRequest.send", "ClientRequest.write_bytes", "ClientResponse.start")


def patches(package: Any, current_tap: Callable[[], Tap | None]) -> list[Patch]:
    _find_parts(package)
    if not (package.ClientRequest.__dictoffset__ and package.ClientResponse.__dictoffset__):
        raise AttributeError("__dict__")  # with only slots, their methods cannot be replaced

    def wrap(connect: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(connect)
        async def traced(connector: Any, /, *args: Any, **kwargs: Any) -> Any:
            request = args[0] if args else None
            if "traces" in kwargs and (attempt := _begin(current_tap(), request)):
                return await AiohttpAttempt(attempt, request).connect(connect, connector, *args, **kwargs)
            return await connect(connector, *args, **kwargs)

        return traced

    return [(package.BaseConnector, "connect", wrap)]


def _begin(tap: Tap | None, request: Any) -> Attempt | None:
    try:
        if tap is None or getattr(request, "method", None) != "POST" or not dialects_for(request.url.path):
            return None
        url = request.url
        body = getattr(request.body, "_value", None)  # a payload's public readers would copy or consume it
        outgoing = describe(str(url), (url.host, url.port), url.path, request.headers, body, is_async=True)
        if attempt := tap.begin(outgoing):
            request.headers.update(attempt.headers_to_add)
            attempt.network.waiting()
        return attempt
    except Exception:
        log_internal_error("looking at a request")
        return None


class AiohttpAttempt:
    def __init__(self, attempt: Attempt, request: Any) -> None:
        self._attempt = attempt
        self._network = attempt.network
        self._request = request

    async def connect(self, connect: Callable[..., Any], /, *args: Any, traces: Any, **kwargs: Any) -> Any:
        listeners = [*(traces or ()), _ConnectionListener(self._network)]
        connection = await self._run(connect(*args, traces=listeners, **kwargs))
        self._network.stop_waiting()
        _replace_once(self._request, "send", self._send)
        return connection

    async def _send(self, send: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._network.sending()
        _replace_once(self._request, "write_bytes", self._write_body)
        response = await self._run(send(*args, **kwargs))
        _replace_once(response, "start", partial(self._start, response))
        return response

    async def _write_body(self, write_bytes: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        await write_bytes(*args, **kwargs)
        self._network.sent()

    async def _start(self, response: Any, start: Callable[..., Any], connection: Any) -> Any:
        attempt, transport = self._attempt, connection.transport  # a short reply releases the connection
        result = await self._run(start(connection))
        try:
            self._network.headers_received()
            self._network.use_socket(transport and transport.get_extra_info("socket"))
            if call := attempt.receive(response.status, response.raw_headers):
                call.compressed = False  # aiohttp decodes before the app reads
                if response.content.at_eof():
                    call.end(Ending.EOF)
                else:
                    response.content = TappedContent(response.content, call)
        except Exception:
            log_internal_error("looking at a response")
            attempt.call.end_unread()
        return result

    async def _run(self, step: Awaitable[Any]) -> Any:
        with self._attempt:
            try:
                return await step
            except CancelledError:
                # The `total` timeout cancels the task, and becomes a TimeoutError only further up.
                if getattr(getattr(self._request, "_timer", None), "_cancelled", False):
                    self._attempt.call.interrupt(TimeoutError())
                raise


def _replace_once(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Send the next call of a method to `replacement(method, ...)`. It leaves no reference cycle behind."""
    method = getattr(owner, name)

    def once(*args: Any, **kwargs: Any) -> Any:
        vars(owner).pop(name, None)
        return replacement(method, *args, **kwargs)

    setattr(owner, name, once)


class _ConnectionListener:
    """Stands among a session's `Trace` objects, to learn when the wait for a free connection ends."""

    def __init__(self, network: Network) -> None:
        self._network = network

    async def send_connection_create_start(self) -> None:
        self._network.connecting()

    def __getattr__(self, name: str) -> Callable[..., Awaitable[None]]:
        return _ignore


async def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
