"""What reading Jaeger and reading Tempo share: which stretches of time to search, and for what."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from typing import ClassVar, NamedTuple

import httpx

from ... import _names as names
from ..._text import moment
from ..._urls import without_secrets
from .. import documents
from ..calls import MARGIN_SECONDS, MICROSECONDS, ReadSummary, TracedCall, microseconds
from ..documents import Document, Record
from ..source import Progress, unwatched
from .connection import TIMEOUT, Connection
from .windows import Search, Walk

# Where `every_call` leads to a backend, running calls are listed there each time that their age doubles.
# This finds those that have run for twice the SDKs' usual timeout.
_LISTING_SECONDS = 600
_EXPORT_SECONDS = 15  # a batch can take this long to arrive, if it has to be sent again


class Stretch(NamedTuple):
    search: Search
    first_us: int
    last_us: int


@dataclass
class Backend(ABC):
    url: str
    since: datetime
    until: datetime
    service: str | None = None
    headers: Mapping[str, str] | None = None
    traces_per_query: int = 1000

    TENANT_HEADER: ClassVar[str]
    _TICK_US: ClassVar[int]  # the narrowest window
    _PORT: ClassVar[int]
    _HIDDEN_SECONDS: ClassVar[int] = 0  # a search must start at least this long ago

    def __str__(self) -> str:
        return f"{type(self).__name__} at {without_secrets(self.url)}"

    def between(self, since: datetime, until: datetime) -> "Backend":
        return replace(self, since=since, until=until)

    def read(self, reading: ReadSummary, progress: Progress = unwatched) -> Iterator[Record]:
        reading.notes.append(f"Searched from {self.since:%F %T} to {self.until:%F %T} UTC.")
        since_us = microseconds(self.since)
        until_us = microseconds(self.until)
        last_us = until_us + MARGIN_SECONDS * MICROSECONDS
        listed_us = min(last_us, _now_us()) - _LISTING_SECONDS * MICROSECONDS
        with self._connected(reading):
            stretches = self._call_stretches(since_us - MARGIN_SECONDS * MICROSECONDS, last_us)
            stretches += [Stretch(search, listed_us, last_us) for search in self._listing_searches()]
            yield from self._walk(stretches, progress)

    def find(self, *, trace_id: str | None = None, response_id: str | None = None) -> list[TracedCall]:
        """The calls of that trace, or with that response id."""
        reading = ReadSummary()
        with self._connected(reading):
            if trace_id is not None:
                records = documents.records(self._trace(documents.ids(trace_id, "")["trace_id"]), reading)
            else:
                searches = self._searches_by_attribute(names.RESPONSE_ID, response_id or "")
                window = microseconds(self.since), microseconds(self.until)
                records = self._walk([Stretch(search, *window) for search in searches], unwatched)
            return [it for it in documents.calls_among(records) if response_id in (None, it.response_id)]

    def watch(self) -> Callable[[ReadSummary], Iterator[Record]]:
        since = self.since

        def read_new(reading: ReadSummary) -> Iterator[Record]:
            nonlocal since
            now = datetime.now(timezone.utc)
            this_time = ReadSummary()
            yield from self.between(since, now).read(this_time)
            reading.cut_off += this_time.cut_off
            since = now - timedelta(seconds=_EXPORT_SECONDS + self._HIDDEN_SECONDS)

        return read_new

    @abstractmethod
    def _call_stretches(self, first_us: int, last_us: int) -> list[Stretch]:
        """Where to find the calls that were under way at any time from `first_us` to `last_us`."""

    @abstractmethod
    def _listing_searches(self) -> list[Search]: ...

    @abstractmethod
    def _searches_by_attribute(self, name: str, value: str) -> list[Search]: ...

    @abstractmethod
    def _trace(self, trace_id: str) -> Document:
        """Empty if the backend has no such trace."""

    @contextmanager
    def _connected(self, reading: ReadSummary) -> Iterator[None]:
        with httpx.Client(base_url=self.url, headers=self.headers, timeout=TIMEOUT) as client:
            self._api = Connection(client, str(self), self._PORT)
            self._reading = reading
            yield

    def _walk(self, stretches: list[Stretch], progress: Progress) -> Iterator[Record]:
        crowded_us = set()
        latest_start_us = _now_us() - self._HIDDEN_SECONDS * MICROSECONDS
        for done, (search, first_us, last_us) in enumerate(stretches):
            walk = Walk(search, self._TICK_US, self.traces_per_query, latest_start_us)
            for share, records in walk.through(max(first_us, self._TICK_US), last_us):
                yield from records
                progress(min((done + share) / len(stretches), 0.99))
            crowded_us |= walk.crowded_us
        if crowded_us:
            self._reading.cut_off.append(
                f"{self} has more traces than it will return in {len(crowded_us):,} of its narrowest time "
                f"windows, first at {rfc3339(min(crowded_us))}. Raise its limit on search results."
            )


def rfc3339(moment_us: int) -> str:
    return f"{moment(0) + timedelta(microseconds=moment_us):%Y-%m-%dT%H:%M:%S.%fZ}"


def _now_us() -> int:
    return time.time_ns() // 1000
