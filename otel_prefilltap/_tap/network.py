"""Time the network: the steps that an HTTP library reports, and the round trip as the kernel measured it."""

from __future__ import annotations

import socket
import struct
import sys
from collections.abc import Callable
from time import perf_counter as clock
from time import thread_time
from typing import Any

from .._phases.timeline import Timeline

_MIN_RTT = struct.Struct("=148xI")  # tcpi_min_rtt of Linux's tcp_info, in microseconds


def kernel_rtt(sock: Any) -> float | None:
    """The lowest recent round trip to the nearest TCP peer. The smoothed one includes delayed ACKs."""
    if sys.platform != "linux" or sock is None:
        return None
    try:
        (microseconds,) = _MIN_RTT.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size))
    except (OSError, struct.error):  # a Unix socket, or one that is closed already
        return None
    return microseconds / 1e6 if 0 < microseconds < 0xFFFFFFFF else None


class Route:
    """What earlier calls have shown of the way to one server."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port
        self.rtt: float | None = None


class Network:
    """An HTTP library's shell calls these as one request goes out. Any may be skipped, or repeated."""

    def __init__(self, timeline: Timeline, route: Route) -> None:
        self._timeline = timeline
        self._route = route
        self._cpu_at_start = self._cpu_at_sent = thread_time()
        self._waiting_since: float | None = timeline.started_at
        self._connecting_at = 0.0
        self._handshake_seconds: float | None = None

    def waiting(self) -> None:
        """It waits for a connection, or for a stream on one, until the next step."""
        self._timeline.network_seen = True
        if self._waiting_since is None and self._timeline.sending_at is None:
            self._waiting_since = clock()

    def stop_waiting(self) -> None:
        timeline = self._timeline
        timeline.network_seen = True
        if self._waiting_since is not None:
            if not timeline.client_wait:
                timeline.client_cpu = thread_time() - self._cpu_at_start
            timeline.client_wait += clock() - self._waiting_since
            self._waiting_since = None

    def connecting(self) -> None:
        self.stop_waiting()
        self._connecting_at = clock()

    def connected(self) -> None:
        """The TCP handshake is done."""
        self._handshake_seconds = clock() - self._connecting_at

    def sending(self) -> None:
        self.stop_waiting()
        self._timeline.sending_at = self._timeline.sending_at or clock()

    def sent(self) -> None:
        self._timeline.sent_at, self._cpu_at_sent = clock(), thread_time()

    def headers_received(self) -> None:
        self._timeline.headers_at, self._timeline.headers_cpu = clock(), thread_time() - self._cpu_at_sent

    def use_socket(self, sock: Any, *, http2: bool = False) -> None:
        """Give the response's socket, or None, once its headers are in."""
        route = self._route
        # Where the kernel does not tell, the quickest TCP handshake stands in.
        rtt = kernel_rtt(sock) or min(filter(None, (self._handshake_seconds, route.rtt)), default=None)
        self._timeline.rtt = route.rtt = rtt


class Steps:
    """The `trace` extension of one request. It passes each step on to the app's own, if there is one."""

    def __init__(self, timeline: Timeline, theirs: Callable[[str, Any], Any] | None) -> None:
        self.headers_at: float | None = None
        self.connect_seconds: float | None = None
        self._timeline = timeline
        self._theirs = theirs
        self._cpu_at_start = self._cpu_at_sent = thread_time()
        self._idle_since: float | None = timeline.started_at
        self._connecting_at = 0.0

    def note(self, step: str, info: Any) -> Any:
        timeline = self._timeline
        if timeline.sending_at is None:
            self._note_setup(step, info)
        elif step.endswith("send_request_body.complete"):
            timeline.sent_at, self._cpu_at_sent = clock(), thread_time()
        elif step.endswith("receive_response_headers.complete"):
            self.headers_at, timeline.headers_cpu = clock(), thread_time() - self._cpu_at_sent
        return self._theirs and self._theirs(step, info)

    async def anote(self, step: str, info: Any) -> None:
        if (theirs := self.note(step, info)) is not None:
            await theirs

    def stop_waiting(self, now: float) -> None:
        """No step marks the wait for a connection or an HTTP/2 stream: it is the time between steps."""
        timeline = self._timeline
        if self._idle_since is not None:
            if not timeline.client_wait:
                timeline.client_cpu = thread_time() - self._cpu_at_start
            timeline.client_wait += now - self._idle_since
            self._idle_since = None

    def _note_setup(self, step: str, info: Any) -> None:
        now = clock()
        self._timeline.network_seen = True
        self.stop_waiting(now)
        if step.endswith("send_request_headers.started"):
            if getattr(info.get("request"), "method", None) != b"CONNECT":
                self._timeline.sending_at = now
        elif step.endswith("connect_tcp.started"):
            self._connecting_at = now
        elif step.endswith("connect_tcp.complete"):
            self.connect_seconds = now - self._connecting_at
        elif step == "http2.send_connection_init.complete":
            self._idle_since = now
