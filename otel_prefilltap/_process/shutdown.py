"""Export what is left: on request, and within one deadline when the process ends."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import inf
from typing import Protocol
from weakref import ref

from .forks import PerProcess
from .threads import in_background, wait_until
from .unpatched import clock

EXIT_SECONDS = 1.5  # the most by which we delay an exit; with the interpreter's own shutdown, under 2 s
EXPORT_SECONDS = 1.25  # of those; the rest is for saying what was lost


class Exporter(Protocol):
    has_exit_handler: bool  # of its own, which runs after ours in a normal exit

    def start_flush(self, deadline: float) -> Callable[[], object]:
        """Begin to export what is waiting. Return a function that tells whether that is over."""

    def give_up(self) -> None:
        """Wait no more for what is still not exported, and log all that was lost."""


class _State:
    # Set by the process's first call. It finishes the calls that the garbage collector ended and, if told
    # that the process is ending, those that are still open.
    finish_calls: Callable[[bool], object] | None = None
    has_failed = False  # to export something, since the last flush
    has_exited = False  # if so, nothing will export later what is queued now
    seconds_left = EXPORT_SECONDS  # the app's own exit handlers may make calls after ours has run
    deadline = inf  # for exporting, while an exit waits for us


state = PerProcess(_State)
_exporters = PerProcess[set["ref[Exporter]"]](set)  # unlike a WeakSet, it can be copied without a lock


def register(exporter: Exporter) -> None:
    exporters = _exporters.get()
    exporters.add(ref(exporter, exporters.discard))


def all_exporters() -> list[Exporter]:
    return [exporter for reference in _exporters.get().copy() if (exporter := reference())]


def flush(exporters: Iterable[Exporter], deadline: float) -> bool:
    """All begin before any is waited for, so that the waits overlap."""
    are_over = [exporter.start_flush(deadline) for exporter in exporters]
    return wait_until(lambda: all(is_over() for is_over in are_over), deadline)


def drain(exporters: list[Exporter], deadline: float) -> None:
    flush(exporters, deadline)
    for exporter in exporters:
        exporter.give_up()


def export_the_rest(*, abrupt: bool = False, end_open_calls: bool = True) -> None:
    """The work is done on another thread, which is left behind if a lock, a pipe or a socket holds it up."""
    now = state.get()
    began_at = clock()
    deadline = now.deadline = min(now.deadline, began_at + now.seconds_left)
    if finish_calls := now.finish_calls:

        def export() -> None:
            finish_calls(end_open_calls)
            drain([each for each in all_exporters() if abrupt or not each.has_exit_handler], deadline)

        wait_until(
            in_background(export, may_block=not abrupt).__len__, deadline + EXIT_SECONDS - EXPORT_SECONDS
        )
    now.seconds_left -= clock() - began_at
    now.has_exited = not abrupt
    now.deadline = inf
