"""Trace one httpx or httpx2 request. The hook and the transports both come through here."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import perf_counter as clock
from typing import Any, TypeVar

from ... import _process as process
from ..._guard import contain
from ..._phases.timeline import Ending
from ..._telemetry import Telemetry, Trace
from ..._telemetry.exclusions import excluded_urls, suppressed
from ..._telemetry.tenants import find_tenant
from ..._wire import dialects_for, read_request
from ..call import Call
from ..network import Steps, kernel_rtt
from ..servers import Servers
from .httpx_streams import interrupt, package_of, watch_body

Response = TypeVar("Response")


class Tap:
    def __init__(
        self,
        telemetry: Telemetry,
        servers: process.PerProcess[Servers],
        *,
        tenant_header: str,
        tenant_from: Callable[[Any], str | None] | None,
        propagate: bool,
    ) -> None:
        self.telemetry = telemetry
        self._tenant_header = tenant_header.lower().encode()
        self._tenant_from = tenant_from
        self._propagate = propagate
        self._excluded = excluded_urls()
        self._servers = servers

    def begin(self, request: Any, transport_for: Callable[[Any], Any]) -> Attempt | None:
        """None for a request that is not ours to trace. Never raises."""
        try:
            candidates = request.method == "POST" and dialects_for(request.url.path)
            return self._begin(request, candidates, transport_for) if candidates else None
        except Exception:
            contain("looking at a request")
            return None

    def _begin(self, request: Any, candidates: Any, transport_for: Callable[[Any], Any]) -> Attempt | None:
        url = request.url
        transport = transport_for(url)
        is_traced = isinstance(getattr(request.extensions.get("trace"), "__self__", None), Steps)
        if is_traced or isinstance(transport, HasOwnTap) or suppressed():
            return None
        if self._excluded and self._excluded.search(str(url)):
            return None
        headers = {name.lower(): value for name, value in request.headers.raw}
        try:
            content = None if b"content-encoding" in headers else request.content
        except package_of(request).RequestNotRead:
            content = None
        if content is None and b"json" not in headers.get(b"content-type", b""):
            return None
        recognised = read_request(candidates, content)
        if recognised is None:
            return None

        facts, prompt = recognised
        server = (url.host, url.port or (443 if url.scheme == "https" else 80))
        tenant = find_tenant(request, self._tenant_from, headers.get(self._tenant_header))
        retries = headers.get(b"x-stainless-retry-count", b"")
        trace = self.telemetry.begin(facts, server, tenant, int(retries[:4]) if retries.isdigit() else 0)
        servers = self._servers.get()
        call = servers.start_call(facts, prompt, server, trace.finish, trace.started_at)
        # httpcore's transports report their steps, so a silent one is still waiting for a connection.
        call.timeline.network_seen = hasattr(transport, "_pool")
        return Attempt(request, call, servers, server, trace, self._propagate)


class HasOwnTap:
    """Marks a transport that traces its requests itself, with its own options."""


class Attempt:
    """Lends a request our extension, and perhaps headers and a context, for as long as it is being sent."""

    def __init__(
        self,
        request: Any,
        call: Call,
        servers: Servers,
        server: tuple[str, int],
        trace: Trace,
        propagate: bool,
    ) -> None:
        self._request = request
        self._call = call
        self._servers = servers
        self._server = server
        self._own_extensions, self._own_headers = request.extensions, request.headers
        self._steps = Steps(call.timeline, request.extensions.get("trace"))
        self._trace = trace
        if propagate:
            request.headers = request.headers.copy()
            request.headers.update(trace.headers())
        trace.enter()

    def send(self, send: Callable[..., Response], *args: Any, **kwargs: Any) -> Response:
        self._request.extensions = {**self._own_extensions, "trace": self._steps.note}
        try:
            response = send(*args, **kwargs)
        except BaseException as exception:
            self._fail(exception)
            raise
        self._receive(response, is_async=False)
        return response

    async def asend(self, send: Callable[..., Awaitable[Response]], *args: Any, **kwargs: Any) -> Response:
        self._request.extensions = {**self._own_extensions, "trace": self._steps.anote}
        try:
            response = await send(*args, **kwargs)
        except BaseException as exception:
            self._fail(exception)
            raise
        self._receive(response, is_async=True)
        return response

    def _give_back(self) -> None:
        self._trace.leave()
        request, own = self._request, self._own_extensions
        lent = request.extensions  # httpcore holds on to this one, and reports the body's steps through it
        if "trace" in own:
            lent["trace"] = own["trace"]
        else:
            lent.pop("trace", None)
        own.update(lent)  # what transports below us added
        request.extensions, request.headers = own, self._own_headers

    def _fail(self, exception: BaseException) -> None:
        try:
            self._give_back()
            if self._call.timeline.network_seen:
                self._steps.stop_waiting(clock())
        except Exception:
            contain("noting a failure")
        interrupt(self._call, exception)

    def _receive(self, response: Any, *, is_async: bool) -> None:
        call, steps = self._call, self._steps
        try:
            headers_at = steps.headers_at or clock()
            self._give_back()
            call.timeline.network_seen = call.timeline.sending_at is not None
            compressed = call.note_headers(response.status_code, response.headers.raw, headers_at)
            if stream := response.extensions.get("network_stream"):
                rtt = kernel_rtt(stream.get_extra_info("socket"))
                self._servers.note_rtt(self._server, call.timeline, rtt, steps.connect_seconds)
            if not response.is_closed:
                watch_body(response, call, compressed=compressed, is_async=is_async)
                return
            call.asked_at = clock()
            call.feed(response.content)  # a mock's or a cache's reply arrives read
        except Exception:
            call.followed = False
            contain("looking at a response")
        call.end(Ending.EOF)
