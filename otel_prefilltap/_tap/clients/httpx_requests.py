"""The shell for httpx and httpx2. The hook and `TapTransport` both send through here.

`Client._send_single_request` is private, but it is the one place that every attempt of every client passes,
whatever its transport or proxy. openai reads bodies differently if the public `send` is wrapped.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ..._guard import log_internal_error
from ..._phases.timeline import Ending
from ..._process import clock
from ..._wire.dialects import dialects_for
from ..tap import Attempt, Outgoing, Tap
from .httpcore_steps import StepListener
from .httpx_streams import package_of, watch_body

if TYPE_CHECKING:
    from .hook import Patch

_find_private_parts = attrgetter(
    "Client._transport_for_url", "AsyncClient._transport_for_url", "Response._get_content_decoder"
)


class HasOwnTap:
    """Marks a transport that traces its requests itself, with its own options."""


def patches(package: Any, current_tap: Callable[[], Tap | None]) -> list[Patch]:
    """The wrappers are plain functions: every request of the app pays for them, and wrapt's are slower."""
    _find_private_parts(package)

    def wrap(send: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(send)
        def traced(client: Any, /, *args: Any, **kwargs: Any) -> Any:
            request = args[0] if args else kwargs.get("request")
            if sending := begin(current_tap(), request, client._transport_for_url, is_async=False):
                return sending.send(send, client, *args, **kwargs)
            return send(client, *args, **kwargs)

        return traced

    def wrap_async(send: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(send)
        async def traced(client: Any, /, *args: Any, **kwargs: Any) -> Any:
            request = args[0] if args else kwargs.get("request")
            if sending := begin(current_tap(), request, client._transport_for_url, is_async=True):
                return await sending.asend(send, client, *args, **kwargs)
            return await send(client, *args, **kwargs)

        return traced

    method = "_send_single_request"
    return [(package.Client, method, wrap), (package.AsyncClient, method, wrap_async)]


def begin(
    tap: Tap | None, request: Any, transport_for: Callable[[Any], Any], *, is_async: bool
) -> HttpxAttempt | None:
    """None for a request that is not ours to trace. Never raises."""
    try:
        if tap is None or request.method != "POST" or not dialects_for(path := request.url.path):
            return None
        url = request.url
        package = package_of(request.__class__)
        transport = transport_for(url)
        if isinstance(transport, HasOwnTap):
            return None
        try:
            body = request.content
        except package.RequestNotRead:
            body = None
        server = (url.host, url.port or (443 if url.scheme == "https" else 80))
        headers = {name.lower(): value for name, value in request.headers.raw}
        attempt = tap.begin(Outgoing(url, server, path, headers, body, lambda: request, is_async))
        if attempt is None:
            return None
        if isinstance(transport, (package.HTTPTransport, package.AsyncHTTPTransport)):
            attempt.network.waiting()  # httpcore reports no step until it has a connection
        return HttpxAttempt(attempt, request, is_async)
    except Exception:
        log_internal_error("looking at a request")
        return None


class HttpxAttempt:
    """Lends a request our extension, and perhaps headers, for as long as it is being sent."""

    def __init__(self, attempt: Attempt, request: Any, is_async: bool) -> None:
        self._attempt = attempt
        self._request = request
        self._is_async = is_async
        self._own_extensions = request.extensions
        self._own_headers = request.headers
        request.extensions = self._listener = StepListener(request.extensions, attempt.network)
        if attempt.headers_to_add:
            request.headers = request.headers.copy()
            request.headers.update(attempt.headers_to_add)

    def send(self, send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._attempt:
                response = send(*args, **kwargs)
        finally:
            self._restore_request()
        return self._receive(response)

    async def asend(self, send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._attempt:
                response = await send(*args, **kwargs)
        finally:
            self._restore_request()
        return self._receive(response)

    def _restore_request(self) -> None:
        request = self._request
        self._listener.stop()
        try:
            self._own_extensions.update(request.extensions)  # what transports below us added
        except Exception:
            log_internal_error("restoring a request")
        request.extensions = self._own_extensions
        request.headers = self._own_headers

    def _receive(self, response: Any) -> Any:
        attempt = self._attempt
        try:
            if stream := response.extensions.get("network_stream"):
                attempt.network.use_socket(stream.get_extra_info("socket"))
            call = attempt.receive(response.status_code, response.headers.raw)
            if call and response.is_closed:  # a mock's or a cache's reply arrives read
                call.asked_at = clock()
                call.feed(response.content)
                call.end(Ending.EOF)
            elif call:
                watch_body(response, call, is_async=self._is_async)
        except Exception:
            log_internal_error("looking at a response")
            attempt.call.end_unread()
        return response
