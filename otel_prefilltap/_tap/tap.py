"""Decide whether a request is traced, and trace the sending of it. Every HTTP library's shell calls this."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import msgspec

from .. import _process as process
from .._guard import log_internal_error
from .._telemetry.exclusions import excluded_urls, suppressed
from .._telemetry.running import Trace
from .._telemetry.telemetry import Telemetry
from .._telemetry.tenants import find_tenant
from .._types import Header, HostAndPort
from .._wire.dialects import dialects_for
from .._wire.request import read_request
from .call import Call
from .network import Network
from .servers import Servers

_find_aws_attempt = re.compile(rb"attempt=(\d{1,4})").search
_being_sent: ContextVar[Attempt | None] = ContextVar("prefilltap.attempt", default=None)


class Outgoing(msgspec.Struct, gc=False):
    """A POST request, in the same terms for every HTTP library."""

    url: object  # its `str` is matched against the excluded URLs
    server: HostAndPort
    path: str
    headers: dict[bytes, bytes]  # names in lower case
    body: bytes | None  # None if it is streamed
    for_tenant_from: Callable[[], object]  # makes the request that the app's `tenant_from` is given
    is_async: bool
    obeys_http_switch: bool = True  # OpenTelemetry's `suppress_http_instrumentation`


class Tap:
    def __init__(
        self,
        telemetry: Telemetry,
        servers: process.PerProcess[Servers],
        *,
        tenant_header: str,
        tenant_from: Callable[[Any], str | None] | None,
        propagate: bool,
        replica_header: str | None = None,
    ) -> None:
        self.telemetry = telemetry
        self._servers = servers
        self._tenant_header = tenant_header.lower().encode()
        self._tenant_from = tenant_from
        self._propagate = propagate
        self._replica_header = replica_header.lower().encode() if replica_header else None
        self._excluded = excluded_urls()

    def begin(self, outgoing: Outgoing) -> Attempt | None:
        """None for a request that is not ours to trace. The shell guards against exceptions."""
        outer = _being_sent.get()
        if outer is not None and outer.is_sending(outgoing):
            return Attempt(outer.call)
        if suppressed(obey_http_switch=outgoing.obeys_http_switch):
            return None
        if self._excluded and self._excluded.search(str(outgoing.url)):
            return None
        headers = outgoing.headers
        body = None if b"content-encoding" in headers else outgoing.body
        if body is None and b"json" not in headers.get(b"content-type", b""):
            return None
        recognised = read_request(dialects_for(outgoing.path), body)
        if recognised is None:
            return None

        request, prompt = recognised
        original = self._tenant_from and outgoing.for_tenant_from()
        tenant = find_tenant(original, self._tenant_from, headers.get(self._tenant_header))
        trace = self.telemetry.begin(request, outgoing.server, tenant, _count_resends(headers))
        call = Call(
            self._servers.get(),
            request,
            prompt,
            outgoing.server,
            trace.finish,
            trace.started_at,
            is_async=outgoing.is_async,
            replica_header=self._replica_header,
        )
        trace.call = call
        attempt = Attempt(call, trace, outgoing)
        # Replacing a header that AWS's signature covers would fail the call.
        if self._propagate and b"traceparent" not in headers.get(b"authorization", b""):
            attempt.headers_to_add = trace.headers()
        return attempt


def network_being_timed() -> Network | None:
    """That of the request which this thread or task is sending, if it is traced."""
    attempt = _being_sent.get()
    return attempt.network if attempt and attempt.outgoing else None


def _count_resends(headers: dict[bytes, bytes]) -> int:
    """The openai and anthropic SDKs number their attempts from 0, and botocore from 1."""
    if (count := headers.get(b"x-stainless-retry-count", b"")).isdigit():
        return int(count[:4])
    aws = _find_aws_attempt(headers.get(b"amz-sdk-request", b""))
    return max(0, int(aws[1]) - 1) if aws else 0


class Attempt:
    """The sending of one request, up to its response's headers.

        with attempt:  # an exception that passes through ends the call
            response = send(request)  # with `headers_to_add`, telling `network` of each step
        if call := attempt.receive(status, headers):
            ...  # show `call` the body

    A request can pass through two hooked libraries, as through httpx with an aiohttp transport. The outer
    one has the trace and the body. The inner one gets an attempt with neither, and measures the network.
    """

    def __init__(self, call: Call, trace: Trace | None = None, outgoing: Outgoing | None = None) -> None:
        self.call = call
        self.network = call.network
        self.headers_to_add: dict[str, str] = {}
        self._trace = trace
        self.outgoing = outgoing
        self._previous: Attempt | None = None

    def is_sending(self, other: Outgoing) -> bool:
        """Whether `other` is this request on its way down, and not a call that a transport makes itself."""
        own = self.outgoing
        if own is None:
            return False
        has_same_url = (own.server, own.path) == (other.server, other.path)
        return has_same_url or (own.body is not None and own.body == other.body)

    def __enter__(self) -> None:
        if self._trace:
            self._previous = _being_sent.get()
            _being_sent.set(self)
            self._trace.enter()

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if self._trace is None:
            return
        self.outgoing = None  # tasks that began meanwhile keep this attempt in their context
        try:
            if _being_sent.get() is self:  # an abandoned coroutine is closed in any context
                _being_sent.set(self._previous)
            self._trace.leave()
        except Exception:
            log_internal_error("leaving a call's context")
        if exception is not None:
            self.call.interrupt(exception)

    def receive(self, status: int, headers: Sequence[Header]) -> Call | None:
        """Return the call that is to be shown the body, or None if an outer library shows it."""
        if self._trace is None:
            return None
        self.call.note_headers(status, headers)
        return self.call
