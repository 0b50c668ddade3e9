"""All of a search's traces from an API that does not page: a full window is asked for again in halves."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..calls import SourceError
from ..documents import Record

MOST_TRACES_PER_QUERY = 100_000  # Jaeger's default ceiling; Tempo's is higher
_LONGEST_WINDOW_US = 24 * 3600 * 10**6  # Tempo refuses a search of over a week, or less if so set


class Refused(SourceError):
    """The backend answered, with an error."""


class Found(NamedTuple):
    trace_ids: set[str]
    records: Iterable[Record]  # read only if the reply is used


Search = Callable[[int, int, int], Found]  # of a window's start and end in microseconds, and a limit


class Walk:
    """One search from `first_us` to `last_us`, in windows no narrower than `tick_us`."""

    def __init__(self, search: Search, first_us: int, last_us: int, tick_us: int, limit: int) -> None:
        self._search, self._tick_us, self._limit = search, tick_us, limit
        self._first_us, self._last_us = first_us - first_us % tick_us, last_us + -last_us % tick_us
        self.crowded_us: set[int] = set()  # the starts of windows that held more than could be had
        self._is_heeded: bool | None = None

    def __iter__(self) -> Iterator[tuple[float, Iterable[Record]]]:
        """The share of the time that is done, and the records of the latest window."""
        starts = range(self._first_us, self._last_us, _LONGEST_WINDOW_US)
        windows = [(start, min(start + _LONGEST_WINDOW_US, self._last_us)) for start in reversed(starts)]
        largest, doubtful_counts = 0, {}
        some_trace_ids: set[str] = set()
        while windows:
            start_us, end_us = windows.pop()
            found = self._search(start_us, end_us, self._limit)
            count = len(found.trace_ids)
            largest = max(largest, count)
            # A backend, or a proxy before it, may apply a lower limit than ours without a word.
            is_doubtful = count == largest and _is_round(count)
            may_hold_more = count >= self._limit or is_doubtful
            if may_hold_more and end_us - start_us > self._tick_us and self._heeds_windows(found):
                middle_us = start_us + (end_us - start_us) // self._tick_us // 2 * self._tick_us
                windows += [(middle_us, end_us), (start_us, middle_us)]
                continue
            if count >= self._limit:
                found = self._search_deeper(start_us, end_us, found)
            elif is_doubtful:
                doubtful_counts[start_us] = count
            if len(some_trace_ids) <= self._limit:
                some_trace_ids |= found.trace_ids
            yield (end_us - self._first_us) / (self._last_us - self._first_us), found.records
        if len(some_trace_ids) > largest:  # so the largest reply was indeed cut
            self.crowded_us |= {start for start, count in doubtful_counts.items() if count == largest}

    def _heeds_windows(self, found: Found) -> bool:
        """Halving would take millions of searches of a backend that gives the same reply for any time."""
        if self._is_heeded is None:
            later_us = self._last_us + _LONGEST_WINDOW_US
            try:
                elsewhere = self._search(later_us, later_us + self._tick_us, self._limit)
                self._is_heeded = elsewhere.trace_ids != found.trace_ids
            except Refused:
                self._is_heeded = True
        return self._is_heeded

    def _search_deeper(self, start_us: int, end_us: int, found: Found) -> Found:
        """Raise the limit for a window that cannot be split."""
        limit = self._limit
        while limit < MOST_TRACES_PER_QUERY:
            previous, limit = limit, min(limit * 4, MOST_TRACES_PER_QUERY)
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
