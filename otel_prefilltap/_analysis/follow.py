"""Report again and again on the last few minutes of a source that is growing."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timezone

from .. import _names as names
from .._text import moment
from .._traces.calls import MARGIN_SECONDS, MICROSECONDS, ReadSummary, SourceError, TracedCall
from .._traces.documents import Record
from .._traces.source import Progress, Selection
from .options import Options
from .report import analyse
from .result import Report

WINDOW_SECONDS = 300  # long enough for a verdict, and short enough to show that an incident is over
_PAUSE_SECONDS = 2.0  # between reports; calls are exported every second
_MAX_RECORDS = 50_000  # about 50 MB, and a few seconds to analyse; past it the window shrinks


def follow(selection: Selection, options: Options) -> Iterator[Report | SourceError]:
    """Never ends. An error, such as a backend that is down or a file that is still empty, may pass.

    The window is as long as `selection.since` is old, and ends with the latest call.
    """
    since = selection.since
    seconds = (datetime.now(timezone.utc) - since).total_seconds() if since else WINDOW_SECONDS
    recent, read_new = _RecentCalls(str(selection.source), seconds), selection.source.watch()
    while True:
        try:
            recent.add(read_new)
            yield analyse(recent, replace(options, since=recent.since, until=None))
        except SourceError as error:
            yield error
        time.sleep(_PAUSE_SECONDS)


class _RecentCalls:
    def __init__(self, name: str, window_seconds: float) -> None:
        self._name, self._window_us = name, round(window_seconds * MICROSECONDS)
        self._records: dict[tuple[type, str, int], Record] = {}
        self._since_us = 0
        self._reading = ReadSummary()
        self._cut_off: dict[str, int] = {}  # why the source was not whole, and the latest call by then

    def __str__(self) -> str:
        return self._name

    @property
    def since(self) -> datetime:
        return moment(self._since_us / MICROSECONDS)

    def read(self, reading: ReadSummary, progress: Progress) -> Iterator[Record]:
        reading.add(self._reading)
        # The calls that are missing stay missing until the window has passed them.
        reading.cut_off = [why for why, at_us in self._cut_off.items() if at_us >= self._since_us]
        return iter(self._records.values())

    def add(self, read_new: Callable[[ReadSummary], Iterable[Record]]) -> None:
        self._reading = ReadSummary()
        for record in read_new(self._reading):
            key = type(record), record.span_id, record.start_us
            if key not in self._records or _is_running(self._records[key]):
                self._records[key] = record
            if len(self._records) > 2 * _MAX_RECORDS:
                self._forget_old()
        self._forget_old()
        self._cut_off |= dict.fromkeys(
            self._reading.cut_off, max(map(_end_us, self._records.values()), default=0)
        )

    def _forget_old(self) -> None:
        if not self._records:
            return
        starts = sorted(record.start_us for record in self._records.values())
        overflow_us = starts[-_MAX_RECORDS] if len(starts) > _MAX_RECORDS else 0
        self._since_us = max(self._since_us, starts[-1] - self._window_us, overflow_us)
        kept_from_us = self._since_us - MARGIN_SECONDS * MICROSECONDS
        kept = [item for item in self._records.items() if _end_us(item[1]) >= kept_from_us]
        kept.sort(key=lambda item: _end_us(item[1]))
        self._records = dict(kept[-_MAX_RECORDS - _MAX_RECORDS // 2 :])  # the extra half is for the margin


def _is_running(record: Record) -> bool:
    return isinstance(record, TracedCall) and record.outcome == names.RUNNING


def _end_us(record: Record) -> int:
    return record.start_us + round(record.seconds * MICROSECONDS)
