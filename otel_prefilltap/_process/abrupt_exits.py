"""Get a last chance to export when the process ends without running its exit handlers.

That happens in three ways:

- `os._exit`, by which the workers of Celery and multiprocessing end. We wrap it.
- The process sends itself a fatal SIGTERM, as uvicorn does after a graceful stop. We wrap the two functions
  that can: `signal.raise_signal` and `os.kill`.
- SIGTERM comes from outside, and the app has no handler. A handler set with `signal.signal` would be seen,
  and called, by apps that chain to the previous one; it needs the main thread; and it would wait for a long
  C call to return. So we use faulthandler's, which lives below Python and only writes to a pipe. A thread
  reads that, exports, and lets the signal kill the process. To the app the action still reads as SIG_DFL, and
  a handler of its own simply replaces ours.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from signal import SIGTERM
from threading import RLock
from types import ModuleType
from typing import Any

from .forks import PerProcess
from .threads import POLL_SECONDS, native_thread_starter, start_thread

_MAX_GREENLET_DELAY_SECONDS = 1.0  # an app that has not yielded by then is killed with no export

_exiting: Callable[[], AbstractContextManager[None]] = nullcontext
_kill = os.kill
# The action as the operating system has it. `signal.getsignal` misses handlers set in C, such as uWSGI's.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _Catcher:
    """Stands in for SIGTERM's default action, in one process."""

    def __init__(self) -> None:
        self.lock = RLock()
        # The kernel ignores the default action for process 1, as in a container.
        self.enabled = sys.platform != "win32" and os.getpid() != 1
        self._our_action: int | None = None
        self._pipe: tuple[int, int] | None = None
        self._exporting = False

    def would_kill(self) -> bool:
        return self.enabled and _get_action(SIGTERM) in (signal.SIG_DFL, self._our_action)

    def catch(self) -> None:
        with self.lock:
            if not self.enabled:
                return
            if self._pipe is None:
                self._pipe = os.pipe()
                os.set_blocking(self._pipe[1], False)
                start_thread(self._export_and_die)
                if start_native_thread := native_thread_starter():
                    start_native_thread(self._die_if_greenlets_are_stuck, ())
            if _get_action(SIGTERM) == signal.SIG_DFL:
                faulthandler.unregister(SIGTERM)  # or it would not notice that its handler has been replaced
                faulthandler.register(SIGTERM, self._pipe[1], all_threads=False)
                self._our_action = _get_action(SIGTERM)

    def release(self) -> bool:
        """Return whether the signal was being caught."""
        with self.lock:
            if self._our_action is None:
                return False
            action, ours, self._our_action = _get_action(SIGTERM), self._our_action, None
            faulthandler.unregister(SIGTERM)  # this restores the default, even over a handler of the app's
            if action != ours:
                _set_action(SIGTERM, action)
            return bool(action == ours)

    def has_signal(self, timeout: float | None) -> bool:
        if self._pipe is None:
            return False
        with selectors.DefaultSelector() as selector:
            selector.register(self._pipe[0], selectors.EVENT_READ)
            return bool(selector.select(timeout))

    def _export_and_die(self) -> None:
        self._exporting = self.has_signal(None)
        try:
            with _exiting():
                self._die()
        finally:
            self._die()

    def _die_if_greenlets_are_stuck(self) -> None:
        self.has_signal(None)
        time.sleep(_MAX_GREENLET_DELAY_SECONDS)
        if not self._exporting:
            self._die()

    def _die(self) -> None:
        _set_action(SIGTERM, signal.SIG_DFL)
        _kill(os.getpid(), SIGTERM)


_catcher = PerProcess(_Catcher)


def intercept(exiting: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, whatever ends the process abruptly runs inside `exiting()`."""
    global _exiting
    first_time, _exiting = _exiting is nullcontext, exiting
    if first_time:
        _wrap(os, "_exit", lambda *args: True)
        _wrap(os, "kill", lambda *args: args == (os.getpid(), SIGTERM) and _catcher.get().would_kill())
        _wrap(signal, "raise_signal", lambda *args: args == (SIGTERM,) and _catcher.get().would_kill())
        if sys.platform != "win32":
            os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)


def catch_sigterm() -> None:
    """Called for every call, since servers and event loops restore the default when they start or stop."""
    if _get_action(SIGTERM) == signal.SIG_DFL:
        _catcher.get().catch()


def release_sigterm(*, for_good: bool = False) -> None:
    if catcher := _catcher.peek():
        catcher.enabled &= not for_good
        catcher.release()
        while catcher.has_signal(0):  # it came already, so the process must end by it and not by returning
            time.sleep(POLL_SECONDS)


def _wrap(module: ModuleType, name: str, is_fatal: Callable[..., bool]) -> None:
    original = getattr(module, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_fatal(*args):
            return original(*args, **kwargs)
        try:
            with _exiting():
                release_sigterm()
                return original(*args, **kwargs)
        except BaseException:  # such as a signal handler's SystemExit, which must not prevent this exit
            return original(*args, **kwargs)

    wrapper.__module__ = module.__name__  # so that it can still be pickled
    setattr(module, name, wrapper)


_caught_before_fork = False


def _before_fork() -> None:
    """A child that inherited our handler would write to our pipe, and so its SIGTERM would kill us."""
    global _caught_before_fork
    catcher = _catcher.get()
    catcher.lock.acquire()
    _caught_before_fork = catcher.release()


def _after_fork() -> None:
    catcher = _catcher.get()
    if _caught_before_fork:
        catcher.catch()
    catcher.lock.release()
