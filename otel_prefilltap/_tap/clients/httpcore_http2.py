"""Time how long a stream's frames wait behind other streams on one HTTP/2 connection.

In httpcore one stream at a time reads the socket, and queues the others' frames for them. They cannot take
those until it lets go of a lock, which can be seconds later, and would look like a slow server. Nothing
public shows this, so the stream's private queue is replaced by a list that notes times.
"""

from __future__ import annotations

from collections import deque
from time import perf_counter as clock
from types import FrameType
from typing import Any, SupportsIndex

from ..._guard import warn_once
from ..network import Network

_MAX_CALLERS = 4  # between the `trace` callback and the connection's `handle_request`


def time_frames(caller: FrameType | None, stream_id: int | None, network: Network) -> None:
    """Call it from the `trace` callback as the request's headers are about to be sent."""
    for _ in range(_MAX_CALLERS):
        queues = getattr(caller and caller.f_locals.get("self"), "_events", None)
        if type(queues) is dict and queues.get(stream_id) == []:
            queues[stream_id] = _TimedQueue(network)
            return
        caller = caller and caller.f_back
    warn_once(
        "this httpcore lacks a part that we use, so an HTTP/2 call's wait for another counts as the server's"
    )


class _TimedQueue(list[Any]):
    def __init__(self, network: Network) -> None:
        self._network = network
        self._queued_at: deque[float] = deque()

    def append(self, frame: Any) -> None:
        self._queued_at.append(clock())
        super().append(frame)

    def pop(self, index: SupportsIndex = -1) -> Any:
        if self._queued_at:
            self._network.took_frame(self._queued_at.popleft())
        return super().pop(index)
