"""When things happened to one call, in seconds on a monotonic clock."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import msgspec

from .lag import Pause, paused_seconds

_MIN_POOL_WAIT = 0.02  # less is the client's ordinary work on a request
_MAX_IMPORT_SECONDS = 0.5  # a client's first call spends CPU on imports, which is not waiting


class Ending(Enum):
    EOF = "the body ended"
    STOPPED = "the app closed, dropped or cancelled it"
    FAILED = "an exception"


class Timeline(msgspec.Struct, gc=False):
    """`*_at` is when we saw something. It arrived no earlier than `*_since`, and no later than `*_by`."""

    started_at: float
    ended_at: float = 0.0
    ending: Ending = Ending.STOPPED
    exception: str | None = None
    status: int | None = None

    network_seen: bool = False  # the transport reports its steps
    client_wait: float = 0.0  # before it had a connection, or a stream on one
    client_cpu: float = 0.0  # spent by this thread meanwhile
    sending_at: float | None = None
    sent_at: float | None = None
    rtt: float | None = None

    headers_at: float | None = None
    headers_by: float | None = None
    headers_lagged: bool = False
    headers_cpu: float = 0.0  # spent by this thread between the upload and the headers
    body_at: float | None = None

    first_token_at: float | None = None
    first_token_since: float = 0.0
    first_token_by: float | None = None
    first_token_lagged: bool = False
    first_answer_at: float | None = None
    first_answer_lagged: bool = False

    end_since: float | None = None  # only if lag made us see the end late
    end_by: float | None = None
    pauses: Sequence[Pause] = ()  # until the first token

    @property
    def lag_before_send(self) -> float:
        if not (self.pauses and self.network_seen):
            return 0.0
        return paused_seconds(self.pauses, self.started_at, self.sent_at or self.headers_at or self.ended_at)

    @property
    def pool_wait(self) -> float:
        waited = self.client_wait
        if self.pauses:
            waited -= paused_seconds(self.pauses, self.started_at, self.started_at + waited)
        is_wait = waited - self.client_cpu > _MIN_POOL_WAIT or waited > _MAX_IMPORT_SECONDS
        return waited if is_wait else 0.0

    @property
    def network_ended_at(self) -> float:
        """The request was up and a round trip had passed: the rest of the wait is the server's."""
        if not self.network_seen:
            return self.started_at
        latest = self.ended_at if self.headers_at is None else self.headers_at
        return latest if self.sent_at is None else min(self.sent_at + (self.rtt or 0.0), latest)

    @property
    def earliest_at_server(self) -> float:
        """The server can start before we get to note that the upload is done."""
        return self.sending_at or self.started_at
