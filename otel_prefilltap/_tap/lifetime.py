"""See that every call ends exactly once, and at a moment when it is safe to export it.

OpenTelemetry's locks are not re-entrant, and garbage collection can begin while one is held. httpx2 and
openai close streams from finalizers, so a call that ends during collection waits in a queue.
"""

from __future__ import annotations

import gc
from collections import deque
from contextlib import suppress
from threading import get_ident
from typing import TYPE_CHECKING

from .._phases.timeline import Ending
from .._process import PerProcess, clock, exits
from .._process.threads import wait_until

if TYPE_CHECKING:
    from .call import Call

_FINISHING_SECONDS = 0.1  # finishing a call takes under a millisecond, once its thread gets to run


class _Calls:
    """Those of one process. A forked child leaves its parent's alone."""

    def __init__(self) -> None:
        self.open: dict[Call, bool] = {}
        self.closing: set[Call] = set()  # ended, and not yet handed to the exporters
        self.waiting: deque[Call] = deque()  # for a moment at which that is safe


_calls = PerProcess(_Calls)
_collecting_thread: int | None = None


def opened(call: Call) -> None:
    exits.before_call(finish_calls)
    calls = _calls.get()
    calls.open[call] = True
    _watch_collections(calls)
    if calls.waiting:
        finish_calls()


def closing(call: Call) -> bool:
    """True for the first of all who try to end a call, on whichever thread."""
    calls = _calls.get()
    if is_first := calls.open.pop(call, False):
        calls.closing.add(call)
    return is_first


def finish_when_safe(call: Call, *, in_finalizer: bool = False) -> None:
    calls = _calls.get()
    if in_finalizer or _collecting_thread == get_ident():
        calls.waiting.append(call)
        return
    try:
        call.finish()
    finally:
        calls.closing.discard(call)
        _watch_collections(calls)


def finish_calls(is_exiting: bool = False) -> None:
    """Finish those that wait. If the process is ending, also end those that are open."""
    calls = _calls.get()
    for call in calls.open.copy() if is_exiting else ():
        call.end(Ending.STOPPED)
    with suppress(IndexError):
        while _collecting_thread != get_ident():
            finish_when_safe(calls.waiting.popleft())
    if is_exiting:
        wait_until(lambda: not calls.closing, clock() + _FINISHING_SECONDS)  # on other threads


def _watch_collections(calls: _Calls) -> None:
    """Only while calls are open. It looks again after each change, as another thread may have made one."""
    global _collecting_thread
    while (is_wanted := bool(calls.open)) != (_note_collection in gc.callbacks):
        _collecting_thread = None
        with suppress(ValueError):
            (gc.callbacks.append if is_wanted else gc.callbacks.remove)(_note_collection)


def _note_collection(phase: str, info: object) -> None:
    global _collecting_thread
    _collecting_thread = get_ident() if phase == "start" else None
