"""All of a search's traces from an API that does not page: a full window is asked for again in halves."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from ..calls import SourceError
from ..documents import Record

MAX_TRACES_PER_QUERY = 100_000  # Jaeger's default ceiling; Tempo's is higher
_LONGEST_WINDOW_US = 24 * 3600 * 10**6  # Tempo refuses a search of over a week, or less if so set


class Refused(SourceError):
    """The backend answered, with an error."""


class WindowTooLong(Refused):
    """Its operator allows only shorter searches."""


class Found(NamedTuple):
    trace_ids: set[str]
    records: Iterable[Record]  # read only if the reply is used


Search = Callable[[int, int, int], Found]  # of a window's start and end in microseconds, and a limit


class Walk:
    """One search through time, in windows no narrower than `tick_us` that start by `latest_start_us`."""

    def __init__(self, search: Search, tick_us: int, limit: int, latest_start_us: int) -> None:
        self._search, self._tick_us, self._limit = search, tick_us, limit
        self._latest_start_us = latest_start_us
        self.crowded_us: set[int] = set()  # the starts of windows that held more than could be had
        self._is_heeded: bool | None = None

    def through(self, first_us: int, last_us: int) -> Iterator[tuple[float, Iterable[Record]]]:
        """The share of the time that is done, and the records of the latest window."""
        first_us = self._start_by(first_us)
        last_us += -last_us % self._tick_us
        starts = sorted({self._start_by(start) for start in range(first_us, last_us, _LONGEST_WINDOW_US)})
        windows = list(pairwise([*starts, last_us]))[::-1]
        largest = 0
        doubtful_counts = {}
        some_trace_ids: set[str] = set()
        while windows:
            start_us, end_us = windows.pop()
            middle_us = self._start_by((start_us + end_us) // 2)
            halves = [(middle_us, end_us), (start_us, middle_us)] if middle_us > start_us else []
            try:
                found = self._search(start_us, end_us, self._limit)
            except WindowTooLong:
                if not halves:
                    raise
                windows += halves
                continue
            count = len(found.trace_ids)
            largest = max(largest, count)
            # A backend, or a proxy before it, may apply a lower limit than ours without a word.
            is_doubtful = count == largest and _is_round(count)
            may_hold_more = count >= self._limit or is_doubtful
            if may_hold_more and halves and self._heeds_windows(found, first_us):
                windows += halves
                continue
            if count >= self._limit:
                found = self._search_deeper(start_us, end_us, found)
            elif is_doubtful:
                doubtful_counts[start_us] = count
            if len(some_trace_ids) <= self._limit:
                some_trace_ids |= found.trace_ids
            yield (end_us - first_us) / (last_us - first_us), found.records
        if len(some_trace_ids) > largest:  # so the largest reply was indeed cut
            self.crowded_us |= {start for start, count in doubtful_counts.items() if count == largest}

    def _start_by(self, moment_us: int) -> int:
        return min(moment_us, self._latest_start_us) // self._tick_us * self._tick_us

    def _heeds_windows(self, found: Found, first_us: int) -> bool:
        """Halving would take millions of searches of a backend that gives the same reply for any time."""
        if self._is_heeded is None:
            earlier_us = max(first_us - _LONGEST_WINDOW_US, self._tick_us)
            try:
                elsewhere = self._search(earlier_us, earlier_us + self._tick_us, self._limit)
                self._is_heeded = elsewhere.trace_ids != found.trace_ids
            except Refused:
                self._is_heeded = True
        return self._is_heeded

    def _search_deeper(self, start_us: int, end_us: int, found: Found) -> Found:
        """Raise the limit for a window that cannot be split."""
        limit = self._limit
        while limit < MAX_TRACES_PER_QUERY:
            previous = limit
            limit = min(limit * 4, MAX_TRACES_PER_QUERY)
            try:
                found = self._search(start_us, end_us, limit)
            except Refused:
                break
            if len(found.trace_ids) == previous:  # again, which may be the backend's own ceiling
                break
            if len(found.trace_ids) < limit:
                return found
        self.crowded_us.add(start_us)
        return found


def _is_round(count: int) -> bool:
    """Whether somebody might have chosen it as a limit."""
    return count >= 10 and (count % 5 == 0 or count.bit_count() == 1)
