"""What fork and exit mean for our state and our exporters."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from threading import RLock
from time import monotonic
from typing import Generic, Protocol, TypeVar
from weakref import WeakSet

from ._guard import log_internal_error

T = TypeVar("T")

# The longest that a collector's trouble holds up an exit. The interpreter can need most of another second.
EXIT_SECONDS = 1.0
_SECOND_CHANCE_SECONDS = 0.3
_FOREVER = 1e6  # locks refuse to wait much longer

prepared = False
# This process can end with no further notice: it is past its exit handlers, or a pool may terminate it.
may_exit_without_atexit = False
_generation = 0
_exited = False
_gave_up_at = float("-inf")
_before_exit: Callable[[], object] = object
_lock = RLock()  # a signal handler may flush


class Exporting(Protocol):
    def wake(self) -> None: ...
    def flush(self, deadline: float, own_only: bool) -> bool: ...
    def shut_down(self, deadline: float) -> None: ...


_exporting: WeakSet[Exporting] = WeakSet()


class PerProcess(Generic[T]):
    """A value made on first use, and made anew in a forked child: locks and threads do not survive a fork."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._generation = -1

    def get(self) -> T:
        if self._generation != _generation:
            value = self._make()
            with _lock:
                if self._generation != _generation:
                    self._value, self._generation = value, _generation
        return self._value

    def peek(self) -> T | None:
        return self._value if self._generation == _generation else None


def after_fork(action: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def register(exporter: Exporting) -> None:
    with _lock:
        _exporting.add(exporter)


def exporting() -> list[Exporting]:
    with _lock:
        return list(_exporting)


def flush(exporters: Iterable[Exporting], timeout: float, *, own_only: bool = False) -> bool:
    deadline = monotonic() + min(timeout, _FOREVER)
    exporters = list(exporters)
    for exporter in exporters:
        exporter.wake()
    return all([exporter.flush(deadline, own_only) for exporter in exporters])  # noqa: C419  every one must run


def wind_down(exporters: Iterable[Exporting]) -> None:
    """Flush our own exporters where an exit may follow, so that the two waits do not add up."""
    global _gave_up_at
    deadline = monotonic() + EXIT_SECONDS
    try:
        flush(exporters, EXIT_SECONDS, own_only=True)
    except Exception:
        log_internal_error("flushing")
    if monotonic() >= deadline:
        _gave_up_at = monotonic()


def prepare(before_exit: Callable[[], None]) -> None:
    """Arrange for the exit. Done at the first call, so that we run before the app's provider shuts down."""
    global prepared, may_exit_without_atexit, _before_exit
    prepared, _before_exit = True, before_exit
    atexit.register(_exit)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _exit, exitpriority=0)  # its children leave by os._exit
        may_exit_without_atexit = (
            may_exit_without_atexit or "PoolWorker" in multiprocessing.current_process().name
        )


def _exit() -> None:
    global may_exit_without_atexit, _exited
    if _exited:
        return
    _exited = True
    try:
        has_just_waited = monotonic() - _gave_up_at < EXIT_SECONDS
        _before_exit()
        deadline = monotonic() + (_SECOND_CHANCE_SECONDS if has_just_waited else EXIT_SECONDS)
        exporters = exporting()
        for exporter in exporters:
            exporter.wake()
        for exporter in exporters:
            exporter.shut_down(deadline)
    except Exception:
        log_internal_error("exiting")
    may_exit_without_atexit = True


def _start_afresh() -> None:
    global _generation, _lock, prepared, may_exit_without_atexit, _exited
    _generation, _lock = _generation + 1, RLock()
    prepared = may_exit_without_atexit = _exited = False


after_fork(_start_afresh)
atexit.register(_exit)  # for a first call that is made by one of the app's own exit handlers
