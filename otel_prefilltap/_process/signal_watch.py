"""Hear of signals on another thread, through the interpreter's wake-up descriptor.

Python runs a handler only when the main thread next runs Python code. In a long C call, or a sleep that began
just as the signal came, that can be minutes later.
"""

from __future__ import annotations

import _thread
import os
import signal
from collections.abc import Callable

_set_wakeup_fd = signal.set_wakeup_fd
_pipe: tuple[int, int] | None = None


def watch(on_signal: Callable[[int], object]) -> None:
    """Call on the main thread. If the app uses the descriptor itself, it stays the app's."""
    global _pipe
    if _pipe is None:
        _pipe = reader, writer = os.pipe()
        os.set_blocking(writer, False)
        if (previous := _set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
            _set_wakeup_fd(previous)
        _thread.start_new_thread(_listen, (reader, on_signal))


def hide_ours(previous_fd: int) -> int:
    """trio warns if it finds that the descriptor was in use."""
    return -1 if _pipe and previous_fd == _pipe[1] else previous_fd


def leave_to_parent() -> None:
    """Call in a forked child, whose signals would otherwise be taken for its parent's."""
    global _pipe
    if _pipe:
        if (previous := _set_wakeup_fd(-1)) != _pipe[1]:
            _set_wakeup_fd(previous)
        for descriptor in _pipe:
            os.close(descriptor)
        _pipe = None


def _listen(reader: int, on_signal: Callable[[int], object]) -> None:
    while numbers := os.read(reader, 1):
        on_signal(numbers[0])
