"""Hear of signals on another thread, through the interpreter's wake-up descriptor.

Python runs a handler only when the main thread next runs Python code. In a long C call, or a sleep that began
just as the signal came, that can be minutes later.

An app may close descriptors that it did not open, as daemons do, and get their numbers for its own files.
So ours have high numbers, and are checked before they are read or closed.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

_USUAL_DESCRIPTOR_LIMIT = 1024
_SPARE_DESCRIPTORS = 16  # below the limit; an old pipe may not be closed yet
_PIPE_BYTES = 65536

_set_wakeup_fd = signal.set_wakeup_fd


class _Pipe:
    def __init__(self) -> None:
        self.reader, self.writer = map(_renumber_high, os.pipe())
        os.set_blocking(self.writer, False)
        self.has_listener = False
        self._files = {each: os.fstat(each) for each in (self.reader, self.writer)}

    def listen(self, on_signal: Callable[[int], object]) -> None:
        with suppress(OSError):
            while self.owns(self.reader) and (numbers := os.read(self.reader, 1)):
                on_signal(numbers[0])
        self.close(self.reader)

    def owns(self, descriptor: int) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(descriptor), self._files[descriptor])
        return False

    def close(self, descriptor: int) -> None:
        if self.owns(descriptor):
            os.close(descriptor)


_pipe: _Pipe | None = None


def take_descriptor() -> None:
    """Call on the main thread. If the app uses the descriptor itself, it stays the app's."""
    global _pipe
    if _pipe and not _pipe.owns(_pipe.writer):
        give_descriptor_back()
    if _pipe is None:
        with suppress(OSError):  # no descriptor is free
            _pipe = _Pipe()
            if (previous := _set_wakeup_fd(_pipe.writer, warn_on_full_buffer=False)) != -1:
                _set_wakeup_fd(previous)


def listen(on_signal: Callable[[int], object]) -> None:
    """To the signals from now on, if we have the descriptor."""
    pipe = _pipe
    if pipe and not pipe.has_listener and pipe.owns(pipe.reader):
        pipe.has_listener = True
        os.set_blocking(pipe.reader, False)
        with suppress(BlockingIOError):
            os.read(pipe.reader, _PIPE_BYTES)
        os.set_blocking(pipe.reader, True)
        with suppress(RuntimeError):  # the interpreter is exiting
            _thread.start_new_thread(pipe.listen, (on_signal,))


def give_descriptor_back(*, forked: bool = False) -> None:
    """A forked child's signals would otherwise be taken for its parent's."""
    global _pipe
    if pipe := _pipe:
        try:
            previous = _set_wakeup_fd(-1)
        except ValueError:  # not on the main thread
            return
        _pipe = None
        if previous != pipe.writer:
            with suppress(OSError, ValueError):  # the app has closed it
                _set_wakeup_fd(previous)
        pipe.close(pipe.writer)
        if forked or not pipe.has_listener:
            pipe.close(pipe.reader)


def _renumber_high(descriptor: int) -> int:
    assert sys.platform != "win32"
    import fcntl

    lowest = min(os.sysconf("SC_OPEN_MAX"), _USUAL_DESCRIPTOR_LIMIT) - _SPARE_DESCRIPTORS
    with suppress(OSError):  # none is free up there
        descriptor, low = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest), descriptor
        os.close(low)
    return descriptor
