"""See that every call ends exactly once, and at a moment when it is safe to export it.

OpenTelemetry's locks are not re-entrant, and garbage collection can begin while one is held. httpx2 and
openai close streams from finalizers, so a call that ends during collection waits in a queue.
"""

from __future__ import annotations

import gc
import time
from collections import deque
from threading import get_ident
from typing import TYPE_CHECKING

from .._phases.timeline import Ending
from .._process import after_fork, shutdown
from .._process.threads import POLL_SECONDS

if TYPE_CHECKING:
    from .call import Call

_MAX_POLLS_AT_EXIT = 20  # finishing a call takes under a millisecond, once its thread gets to run

_open: dict[Call, bool] = {}
_closing: set[Call] = set()  # ended, and not yet handed to the exporters
_unfinished: deque[Call] = deque()
_collecting_thread: int | None = None


def opened(call: Call) -> None:
    shutdown.before_call(_end_all, finish_waiting)
    _open[call] = True
    if _unfinished:
        finish_waiting()
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)


def is_open(call: Call) -> bool:
    return call in _open


def closing(call: Call) -> bool:
    """True for the first of all who try to end a call, on whichever thread."""
    if is_first := _open.pop(call, False):
        _closing.add(call)
    return is_first


def finish_when_safe(call: Call) -> None:
    if _collecting_thread == get_ident():
        finish_later(call)
    else:
        _finish(call)


finish_later = _unfinished.append


def finish_waiting() -> None:
    while _collecting_thread != get_ident():
        try:
            call = _unfinished.popleft()
        except IndexError:
            return
        _finish(call)


def _finish(call: Call) -> None:
    try:
        call.finish()
    finally:
        _closing.discard(call)


def _end_all() -> None:
    for call in _open.copy():
        call.end(Ending.STOPPED)
    finish_waiting()
    for _ in range(_MAX_POLLS_AT_EXIT):
        if _closing:  # on other threads
            time.sleep(POLL_SECONDS)


def _note_collection(phase: str, info: object) -> None:
    global _collecting_thread
    _collecting_thread = get_ident() if phase == "start" else None


def _leave_to_parent() -> None:
    global _collecting_thread
    _collecting_thread = None
    _open.clear()
    _closing.clear()
    _unfinished.clear()


after_fork(_leave_to_parent)
