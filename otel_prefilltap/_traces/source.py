"""What files and backends have in common, as places to read traces from."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Protocol, runtime_checkable

from .calls import ReadSummary, TracedCall
from .documents import Record

Progress = Callable[[float], None]  # told the share of the source read so far


def unwatched(share: float) -> None:
    """The `Progress` of a reading that nobody watches."""


class Readable(Protocol):
    def read(self, reading: ReadSummary, progress: Progress) -> Iterator[Record]: ...


class Source(Readable, Protocol):
    def watch(self) -> Callable[[ReadSummary], Iterator[Record]]:
        """A function that gives what has been added since it was last called, and perhaps some repeats."""


@runtime_checkable
class Searchable(Protocol):
    """A backend, which need not be read whole."""

    def between(self, since: datetime, until: datetime) -> Source: ...

    def find(self, *, trace_id: str | None, response_id: str | None) -> list[TracedCall]: ...
