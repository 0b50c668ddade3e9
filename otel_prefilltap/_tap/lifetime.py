"""See that every call ends exactly once, and at a moment when it is safe to export it.

OpenTelemetry's locks are not re-entrant, and garbage collection can begin while one is held. httpx2 and
openai close streams from finalizers, so a call that ends during collection waits in a queue.
"""

from __future__ import annotations

import gc
from collections import deque
from threading import get_ident
from typing import TYPE_CHECKING

from .. import _process as process
from .._phases.timeline import Ending

if TYPE_CHECKING:
    from .call import Call

_open: dict[Call, bool] = {}
_unfinished: deque[Call] = deque()
_collecting_thread: int | None = None


def opened(call: Call) -> None:
    _open[call] = True
    if _unfinished:
        finish_waiting()
    if not process.prepared:
        if _note_collection not in gc.callbacks:
            gc.callbacks.append(_note_collection)
        process.prepare(before_exit=_end_all)


def closing(call: Call) -> bool:
    """True for the first of all who try to end a call, on whichever thread."""
    return _open.pop(call, False)


def finish_when_safe(call: Call) -> None:
    if _collecting_thread == get_ident():
        finish_later(call)
    else:
        call.finish()


finish_later = _unfinished.append


def finish_waiting() -> None:
    while _collecting_thread != get_ident():
        try:
            call = _unfinished.popleft()
        except IndexError:
            return
        call.finish()


def _end_all() -> None:
    for call in _open.copy():
        call.end(Ending.STOPPED)
    finish_waiting()


def _note_collection(phase: str, info: object) -> None:
    global _collecting_thread
    _collecting_thread = get_ident() if phase == "start" else None


def _leave_to_parent() -> None:
    global _collecting_thread
    _collecting_thread = None
    _open.clear()
    _unfinished.clear()


process.after_fork(_leave_to_parent)
