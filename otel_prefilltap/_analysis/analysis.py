"""The pipeline, which runs one way: calls, engines, lost time, troubles. All else only reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from .._traces.calls import ReadSummary, SourceError
from .._traces.database import temporary
from .._traces.source import Progress, Readable, unwatched
from .engines.fleet import Fleet, find_engines
from .engines.table import Route
from .findings.notes import list_warnings, why_empty
from .findings.troubles import MIN_SLOW_CALLS, Troubles
from .lost_time.table import LostTime
from .options import Options
from .statistics.describe import group_calls
from .store import Store


def _has_slow_calls(route: Route) -> float:
    """A healthy engine needs no model for its verdict."""
    return route["slow_calls"] if route["slow_on_server"] >= MIN_SLOW_CALLS else 0


@dataclass
class Analysis:
    """Each stage runs when it is first asked for. Usable only inside `analysed`."""

    source: str
    reading: ReadSummary
    store: Store
    interest: Callable[[Route], float] = _has_slow_calls  # routes are fitted in this order; at 0, never

    @cached_property
    def fleet(self) -> Fleet:
        fleet = find_engines(self.store, self.interest)
        group_calls(self.store)
        return fleet

    @cached_property
    def lost(self) -> LostTime:
        return LostTime(self.store, self.fleet, is_cut_off=bool(self.reading.cut_off))

    @cached_property
    def troubles(self) -> Troubles:
        return Troubles(self.lost)

    @property
    def warnings(self) -> list[str]:
        return list(list_warnings(self.store, self.reading, self.lost.withheld))


@contextmanager
def analysed(source: Readable, options: Options, progress: Progress = unwatched) -> Iterator[Analysis]:
    """Raises SourceError if the source cannot be read or holds no calls."""
    reading = ReadSummary()
    with temporary(Store) as store:
        store.fill(source.read(reading, progress), options)
        if not store.counted:
            raise SourceError(why_empty(source, store, reading))
        progress(1)
        yield Analysis(str(source), reading, store)
