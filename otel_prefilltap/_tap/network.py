"""Time the network, from the steps that an HTTP library reports and from what the kernel knows."""

from time import thread_time
from typing import Any

from .._phases.lag import MIN_PAUSE
from .._phases.timeline import Timeline
from .._process import clock
from .kernel import tcp_info
from .route import Route


class Network:
    """An HTTP library's shell calls these as one request goes out. Any may be skipped, or repeated."""

    def __init__(self, timeline: Timeline, route: Route) -> None:
        self._timeline = timeline
        self.route = route
        self.socket: Any = None
        self.is_shared = False  # as on HTTP/2, where what the socket last received may be another call's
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
        if self._waiting_since is not None:
            self.stop_waiting()
        self._timeline.sending_at = self._timeline.sending_at or clock()

    def sent(self) -> None:
        self._timeline.sent_at = clock()
        self._cpu_at_sent = thread_time()

    def headers_received(self) -> None:
        self._timeline.headers_at, self._timeline.headers_cpu = clock(), thread_time() - self._cpu_at_sent

    def use_socket(self, sock: Any) -> None:
        """Give the response's socket, or None, once its headers are in."""
        timeline, route, info = self._timeline, self.route, tcp_info(sock)
        self.socket = sock
        if info is None:  # the quickest TCP handshake stands in
            timeline.rtt = route.rtt = min(filter(None, (self._handshake_seconds, route.rtt)), default=None)
            return
        timeline.rtt = route.rtt = info.rtt
        timeline.headers_by = info.received_by
        if timeline.sent_at and timeline.sent_at - info.sent_by > MIN_PAUSE:  # we noted it after a pause
            timeline.sent_at = max(info.sent_by, timeline.earliest_at_server)

    def received_by(self) -> float | None:
        """A time by which all that has been read had arrived."""
        info = tcp_info(self.socket)
        return info and info.received_by

    def waiting_for(self) -> float:
        """For how long it has been waiting for a connection, if it still is."""
        since = self._waiting_since
        return clock() - since if since and self._timeline.network_seen else 0.0
