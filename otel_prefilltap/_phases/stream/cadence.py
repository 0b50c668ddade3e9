"""The rhythm of a stream after its first token, in constant memory.

It goes by how long each read *waited*, not by the gap between reads, which holds the app's own time too.
A read that really waited is *on time*: it returned when its bytes arrived. Any other took them from a
backlog, and says nothing of when they came.
"""

from bisect import bisect
from collections.abc import Iterable, Sequence
from heapq import heappush, heappushpop
from math import inf

from ..._types import Gap

MAX_STALLS = 16  # that become events; all are counted
REAL_WAIT = 0.0003  # a read of bytes that had already arrived takes less
_MIN_STALL_SECONDS = 0.1  # a reader hardly notices less
_MIN_STALL_PACES = 4  # so that a slow but even model has no stalls
_MIN_WAITS_FOR_PACE = 8  # fewer do not replace a pace that is known
_MIN_CHUNKS_FOR_INTERVAL = 3  # fewer are mostly jitter
_MIN_BURST_CHUNKS = 4  # speculative decoding gives smaller bursts
_MANY_BURSTS = 20  # over this many the rate is true unless bursts are twice as large
_MIN_AWAY_SECONDS, _PARSE_SECONDS = 0.02, 0.001  # an SDK takes this long to start, and to parse a chunk
_SMALL_SHARE = 0.1


def really_waited(waited: float, gap: float) -> bool:
    """After a long absence even an instant read is slow, so the wait must be a fair part of the gap."""
    return waited > REAL_WAIT and waited > _SMALL_SHARE * gap


class Cadence:
    def __init__(self, first_token_at: float, chunks: int) -> None:
        self.first_at = self.last_at = first_token_at
        self.chunks = chunks
        self.waited = 0.0  # by reads that lag did not make late
        self.waited_late = 0.0  # by those that it did
        self.ends_late = False
        self.longest_wait = 0.0
        self.bursts = 1  # runs of chunks with no wait among them
        self.pace = 0.0  # the usual wait for a chunk, lately
        self.stall_count = 0
        self.stall_seconds = 0.0
        self.stalls: list[Gap] = []  # the longest
        # The first and the last later read that was on time: when it returned, and the chunks before it.
        self._first_on_time: tuple[float, float] | None = None
        self._last_on_time = (first_token_at, 0.0)
        self._open_stall: Gap | None = None
        self._backlog_seconds = 0.0

    def add(self, waits: list[float], arrivals: list[float], chunks: Sequence[float]) -> None:
        """Take the next reads that held output: how long each waited, when it returned, and its chunks."""
        ranked = sorted(waits)
        instant = bisect(ranked, REAL_WAIT)
        real = len(ranked) - instant
        pace = self.pace
        if real:
            # A low quantile, as half the steps of a short stream can be stalled.
            lately = ranked[instant + real // 3]
            if real >= _MIN_WAITS_FOR_PACE or not pace:
                self.pace = lately
            pace = min(pace or lately, self.pace)
            indexes = range(len(waits))
            self._first_on_time = self._first_on_time or self._find_on_time(indexes, waits, arrivals, chunks)
            last = self._find_on_time(reversed(indexes), waits, arrivals, chunks)
            self._last_on_time = last or self._last_on_time
        if ranked[-1] > _MIN_STALL_SECONDS or self._open_stall:
            self._find_stalls(waits, arrivals, chunks, pace)

        self.bursts += real
        self.chunks += round(sum(chunks))
        self.waited += sum(ranked)
        self.longest_wait = max(self.longest_wait, ranked[-1])
        self.last_at = arrivals[-1]
        self.ends_late = waits[-1] < 0

    def end(self) -> None:
        """Sum up, once all the reads are in."""
        if self._open_stall:
            self._close_stall()
        span = self._span = self.last_at - self.first_at
        self._opening_chunks = self._first_on_time[1] if self._first_on_time else self.chunks
        self._parsing = max(_MIN_AWAY_SECONDS, _PARSE_SECONDS * self.chunks)  # any app is away for so long
        self.unread = max(0.0, span - self.waited - self.waited_late)  # the app's time outside its reads
        is_behind = self.last_at - self._last_on_time[0] > _SMALL_SHARE * span
        # The app, not the server, decided when the last token was seen.
        self.slow_reader = self.unread >= self._parsing and (
            is_behind or self.unread > (1 - _SMALL_SHARE) * span
        )

    @property
    def interval(self) -> float | None:
        """The mean time between chunks, from the first read that was on time to the last."""
        last_at, last = self._last_on_time
        first_at, first = self._first_on_time or self._last_on_time
        return (last_at - first_at) / (last - first) if last - first >= _MIN_CHUNKS_FOR_INTERVAL else None

    @property
    def first_by_pace(self) -> float | None:
        """When the first chunk arrived, if the backlog at the start came at the pace of the rest."""
        if self._first_on_time is None or (interval := self.interval) is None:
            return None
        return self._first_on_time[0] - self._first_on_time[1] * interval

    @property
    def last_by_pace(self) -> float | None:
        at, before = self._last_on_time
        return None if (interval := self.interval) is None else at + (self.chunks - 1 - before) * interval

    @property
    def held_back(self) -> float:
        """About how long the first token lay in a buffer, going by the pace of what came after its burst."""
        opening = self._opening_chunks
        return self._span * (opening - 1) / (self.chunks - opening) if self._first_on_time else inf

    def buffered(self, chunks_per_step: float, began_at: float) -> bool:
        """Output came in bursts, so its arrival does not show when it was made.

        What piled up since `began_at`, while this process was not reading, does not count.
        """
        chunks = float(self.chunks)
        opening = self._opening_chunks
        span = self.last_at - began_at
        if span - self.waited >= self._parsing:
            chunks *= self.waited / span
            first_at = self.first_by_pace
            interval = self.interval
            opening = (began_at - first_at) / interval if first_at and interval else 0.0
        min_burst = _MIN_BURST_CHUNKS * chunks_per_step
        comes_in_bursts = chunks / self.bursts >= min_burst * (1 if self.bursts < _MANY_BURSTS else 2)
        return comes_in_bursts or opening >= max(min_burst, self.chunks / _MIN_BURST_CHUNKS - 1)

    def _find_on_time(
        self, indexes: Iterable[int], waits: list[float], arrivals: list[float], chunks: Sequence[float]
    ) -> tuple[float, float] | None:
        for i in indexes:
            if really_waited(waits[i], arrivals[i] - (arrivals[i - 1] if i else self.last_at)):
                return arrivals[i], self.chunks + sum(chunks[:i])
        return None

    def _find_stalls(
        self, waits: list[float], arrivals: list[float], chunks: Sequence[float], pace: float
    ) -> None:
        threshold = max(_MIN_STALL_SECONDS, _MIN_STALL_PACES * pace)
        for wait, arrived_at, count in zip(waits, arrivals, chunks, strict=True):
            if wait <= REAL_WAIT:
                self._backlog_seconds += pace * count
                continue
            self._close_stall()
            if wait > threshold:
                self._open_stall = (wait, arrived_at - wait)
                self._backlog_seconds = pace * (count - 1)

    def _close_stall(self) -> None:
        """A backlog right after a gap shows that the engine ran on, and the network paused."""
        stall = self._open_stall
        self._open_stall = None
        if stall and self._backlog_seconds < stall[0] / 2:
            self.stall_count += 1
            self.stall_seconds += stall[0]
            (heappush if len(self.stalls) < MAX_STALLS else heappushpop)(self.stalls, stall)
