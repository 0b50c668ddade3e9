"""The rhythm of a stream after its first token, in constant memory.

It goes by how long each read *waited*, not by the gap between reads: that holds the app's own time too.
"""

from __future__ import annotations

from bisect import bisect
from heapq import heappush, heappushpop
from math import inf

MAX_STALLS = 16
REAL_WAIT = 0.0003  # a read of bytes that had already arrived takes less
_STALL_FLOOR = 0.1
_STALL_PACES = 4
_ENOUGH_FOR_PACE = 8
_MOST_OF = 0.8


def really_waited(waited: float, gap: float) -> bool:
    """Whether a read's time is its bytes' arrival time. After a long absence even an instant read is slow."""
    return waited > REAL_WAIT and waited > 0.1 * gap


class Cadence:
    def __init__(self, first_token_at: float, chunks: int) -> None:
        self.first_at = self.last_at = first_token_at
        self.chunks = chunks
        self.waited = 0.0
        self.longest_wait = 0.0
        self.bursts = 1  # runs of chunks with no wait among them
        self.pace = 0.0  # the usual wait for a chunk, lately
        self.stall_count = 0
        self.stall_seconds = 0.0
        self.stalls: list[tuple[float, float]] = []  # the longest: (seconds, started_at)
        self._opening_chunks = chunks
        self._opening_ended_at = self._last_waited_at = first_token_at
        self._suspect: tuple[float, float] | None = None
        self._caught_up = 0.0

    def add(self, waits: list[float], arrivals: list[float], chunks: int) -> None:
        """Take the next reads that held output: how long each waited, when it returned, their chunks."""
        ranked = sorted(waits)
        instant = bisect(ranked, REAL_WAIT)
        real = len(ranked) - instant
        per_read = chunks / len(waits)
        if self.bursts == 1:
            leading = next(i for i, wait in enumerate(waits) if wait > REAL_WAIT) if real else len(waits)
            self._opening_chunks += round(leading * per_read)
            self._opening_ended_at = arrivals[leading if real else -1]

        pace = self.pace
        if real:
            # A low quantile, as half the steps of a short stream can be stalled.
            lately = ranked[instant + real // 3]
            if real >= _ENOUGH_FOR_PACE or not pace:
                self.pace = lately
            pace = min(pace or lately, self.pace)
            self._find_last_wait(waits, arrivals)
        if ranked[-1] > _STALL_FLOOR or self._suspect:
            self._find_stalls(waits, arrivals, pace, per_read)

        self.bursts += real
        self.chunks += chunks
        self.waited += sum(ranked)
        self.longest_wait = max(self.longest_wait, ranked[-1])
        self.last_at = arrivals[-1]

    def end(self) -> None:
        self._settle()

    @property
    def span(self) -> float:
        return self.last_at - self.first_at

    @property
    def unread(self) -> float:
        """Time that the app spent outside its reads."""
        return max(0.0, self.span - self.waited)

    @property
    def slow_reader(self) -> bool:
        """The app, not the server, decided when the last token was seen."""
        if not self._is_notable(self.unread):
            return False
        return self.last_at - self._last_waited_at > 0.1 * self.span or self.unread > 0.9 * self.span

    @property
    def held_back(self) -> float:
        """About how long the first token lay in a buffer, going by the pace of what came after its lump."""
        later = self.chunks - self._opening_chunks
        if self.bursts == 1 or later <= 0:
            return inf
        return self.span * (self._opening_chunks - 1) / later

    def began_at(self, slack: float) -> float:
        """When output began, if its first may have lain unread for `slack`: as early as its backlog shows."""
        return self.first_at - min(slack, self._opening_chunks * self.pace)

    def buffered(self, per_step: float, slack: float) -> bool:
        """Output came in lumps, so its arrival does not show when it was made."""
        chunks = self.chunks / per_step
        per_burst = chunks / self.bursts
        # Speculative decoding gives small lumps too, and over many of them the rate is true.
        lumpy = per_burst >= (4 if self.bursts < 20 else 8)
        opens_with_lump = self._opening_chunks / per_step >= max(4, chunks / 4)
        return (lumpy or opens_with_lump) and not self._piled_up_unread(self.began_at(slack))

    def _piled_up_unread(self, began_at: float) -> bool:
        """The app made the lumps itself: it was away for about as long as their chunks took to make."""
        away = self.last_at - began_at - self.waited
        if self.bursts < 4 or not self._is_notable(away):
            return False
        per_chunk = _MOST_OF * (self.last_at - began_at) / (self.chunks - 1)
        return (
            away >= (self.chunks - self.bursts) * per_chunk
            and self._opening_ended_at - began_at >= (self._opening_chunks - 1) * per_chunk
        )

    def _is_notable(self, away: float) -> bool:
        """More than an SDK takes to parse the chunks."""
        return away >= max(0.02, 0.001 * self.chunks)

    def _find_last_wait(self, waits: list[float], arrivals: list[float]) -> None:
        for i in range(len(waits) - 1, -1, -1):
            if really_waited(waits[i], arrivals[i] - (arrivals[i - 1] if i else self.last_at)):
                self._last_waited_at = arrivals[i]
                return

    def _find_stalls(self, waits: list[float], arrivals: list[float], pace: float, per_read: float) -> None:
        threshold = max(_STALL_FLOOR, _STALL_PACES * pace)
        for wait, arrived_at in zip(waits, arrivals, strict=True):
            if wait <= REAL_WAIT:
                self._caught_up += pace * per_read
                continue
            self._settle()
            if wait > threshold:
                self._suspect, self._caught_up = (wait, arrived_at - wait), pace * (per_read - 1)

    def _settle(self) -> None:
        """A backlog right after a gap shows that the engine ran on: the network or our event loop paused."""
        stall, self._suspect = self._suspect, None
        if stall and self._caught_up < stall[0] / 2:
            self.stall_count += 1
            self.stall_seconds += stall[0]
            (heappush if len(self.stalls) < MAX_STALLS else heappushpop)(self.stalls, stall)
