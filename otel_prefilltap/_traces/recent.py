"""The last few minutes of a source that is growing, kept in memory."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from .. import _names as names
from .._text import moment
from .calls import MARGIN_SECONDS, MICROSECONDS, ReadSummary, TracedCall
from .documents import Record
from .source import Progress

_MAX_RECORDS = 50_000  # about 50 MB, and a few seconds to analyse; past it the window shrinks


class RecentCalls:
    def __init__(self, name: str, window_seconds: float) -> None:
        self._name = name
        self._window_us = round(window_seconds * MICROSECONDS)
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
