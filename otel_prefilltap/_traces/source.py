"""What files and backends have in common, as places to read traces from."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from .calls import ReadSummary, TracedCall
from .documents import Record

Progress = Callable[[float], None]  # told the share of the source read so far


class Readable(Protocol):
    def read(self, reading: ReadSummary, progress: Progress) -> Iterator[Record]: ...


class Source(Readable, Protocol):
    def between(self, since: datetime, until: datetime) -> "Source":
        """A source that holds at least the calls of that time. A backend is asked for no more."""

    def find(self, *, trace_id: str | None = None, response_id: str | None = None) -> list[TracedCall]:
        """The calls of that trace, or with that response id."""

    def watch(self) -> Callable[[ReadSummary], Iterator[Record]]:
        """A function that gives what has been added since it was last called, and perhaps some repeats."""


class Selection(NamedTuple):
    """A source, and which of its calls are wanted."""

    source: Source
    service: str | None
    since: datetime | None
    until: datetime | None
    hosted: tuple[str, ...] = ()  # hosts that lead to a hosted API, such as a company's gateway

    @property
    def options(self) -> dict[str, Any]:
        """All but the source, as keywords of a report's `Options`."""
        return dict(zip(self._fields[1:], self[1:], strict=True))
