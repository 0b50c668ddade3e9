"""Export what is left, on request and however the process ends."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Protocol
from weakref import ref

from .._guard import log_internal_error
from . import abrupt_exits
from .forks import PerProcess
from .threads import Background

# How long an exit waits for a destination that takes nothing. With the interpreter's own shutdown, under 2 s.
GIVE_UP_SECONDS = 1.25
MAX_WAIT_SECONDS = 1e6  # locks refuse to wait much longer


class Exporter(Protocol):
    def wake(self) -> None:
        """Begin to export what is waiting, and return."""

    def flush(self, deadline: float) -> bool:
        """Whether nothing is left waiting by the deadline."""

    def shut_down(self, deadline: float, *, abrupt: bool) -> None:
        """The process is ending. If it is `abrupt`, no exit handler of the app's will run."""


@dataclass
class _State:
    end_open_calls: Callable[[], object] | None = None  # set by the process's first call
    finish_dropped_calls: Callable[[], object] | None = None  # likewise
    lost_calls: bool = False  # since the last flush
    exited: bool = False


_state = PerProcess(_State)
_exporters: set[ref[Exporter]] = set()  # unlike a WeakSet, it can be copied without a lock


def register(exporter: Exporter) -> None:
    _exporters.add(ref(exporter, _exporters.discard))
    abrupt_exits.intercept(_exit_abruptly)


def all_exporters() -> list[Exporter]:
    return [exporter for reference in _exporters.copy() if (exporter := reference())]


def flush(exporters: Iterable[Exporter], timeout: float) -> bool:
    """Whether all was exported in time, and no call was lost since the last flush."""
    deadline = monotonic() + min(timeout, MAX_WAIT_SECONDS)
    flushed = [exporter.flush(deadline) for exporter in _wake(exporters)]
    return not take_loss() and all(flushed)


def note_loss() -> None:
    _state.get().lost_calls = True


def take_loss() -> bool:
    """Whether a call was lost since this was last asked."""
    state = _state.get()
    lost, state.lost_calls = state.lost_calls, False
    return lost


def has_exited() -> bool:
    """If so, nothing will export later what is queued now."""
    return _state.get().exited


def finish_dropped_calls() -> None:
    """Those that the garbage collector ended. Call where no lock is held."""
    if finish := _state.get().finish_dropped_calls:
        finish()


def before_call(end_open_calls: Callable[[], object], finish_dropped: Callable[[], object]) -> None:
    state = _state.get()
    abrupt_exits.before_call()
    if state.end_open_calls is None:
        state.end_open_calls, state.finish_dropped_calls = end_open_calls, finish_dropped
        atexit.register(_exit)  # this late, so that it runs before the app's provider shuts down


def _wake(exporters: Iterable[Exporter]) -> list[Exporter]:
    """Wake all before waiting for any, so that the waits overlap."""
    exporters = list(exporters)
    for exporter in exporters:
        exporter.wake()
    return exporters


def _exit() -> None:
    abrupt_exits.wait_if_dying()
    if not has_exited():
        _export_the_rest(abrupt=False)


def _exit_abruptly() -> None:
    if _state.get().end_open_calls:
        _export_the_rest(abrupt=True)


def _export_the_rest(*, abrupt: bool) -> None:
    state = _state.get()
    try:
        if state.end_open_calls and abrupt:
            # On another thread, since this one may be in a signal handler, with a lock of the SDK's held.
            Background(state.end_open_calls).wait(monotonic() + GIVE_UP_SECONDS)
        elif state.end_open_calls:
            state.end_open_calls()
        state.exited = True
        deadline = monotonic() + GIVE_UP_SECONDS
        for exporter in _wake(all_exporters()):
            exporter.shut_down(deadline, abrupt=abrupt)
    except Exception:
        log_internal_error("exiting")


atexit.register(_exit)  # for a first call that is made by one of the app's own exit handlers
