"""Get a last chance to export, in each way that a process ends.

- Normally, through `atexit`.
- By `os._exit`, as the workers of Celery and multiprocessing do. `instrument()` wraps it.
- By SIGTERM's default action. `instrument()` stands in for that with a handler that exports, and then lets
  the signal kill. It wraps `_signal.signal`, which `signal.signal` calls, to stand in again whenever the
  default is restored. That is how uvicorn ends: it restores the default, and raises the signal.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys
import threading
from _signal import signal as set_handler
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from os import getpid, kill
from pathlib import Path
from signal import SIG_DFL, SIGTERM
from typing import Any

from . import patches, shutdown
from .forks import PerProcess
from .threads import Work, native_threads, pause, start_thread
from .unpatched import time

_YIELD_SECONDS = 0.5  # ample for an export, and leaves more than that of the exit's time
_is_intercepting = False
# How the process is about to end. The first counts, since without us it would have ended by then.
_endings = PerProcess[list[Work]](list)
_forking = threading.local()


class _Handler(int):
    """It equals SIG_DFL, so the `signal` module shows it as that. Only `_signal` passes it unchanged.

    Apps look at the previous handler: some set theirs only over the default, and some end by doing what the
    default would. Shown a function, the first kind would lack their handler and the second would never end.
    """

    def __call__(self, signalnum: int, frame: object) -> None:
        _restore_default()  # so a second signal kills at once
        die = partial(kill, getpid(), SIGTERM)
        if native := native_threads():
            # This may be the hub's greenlet, which cannot wait. And the app may never let another one run.
            start_thread(partial(_export_and_end, die))
            start_thread(lambda: (time.sleep(shutdown.EXIT_SECONDS), die()), native)
            # Any other greenlet yields to the export, but not to the end: the export may need it. It may be
            # the one that sends, or hold a lock.
            with suppress(Exception):
                pause(_YIELD_SECONDS)
        else:
            _export_and_end(die)


_HANDLER = _Handler(SIG_DFL)


@cache
def export_at_exit() -> None:
    atexit.register(_exit_normally)


def before_call(finish_calls: Callable[[bool], object]) -> None:
    _join_abrupt_exit()
    state = shutdown.state.get()
    if state.finish_calls is None:
        state.finish_calls = finish_calls
        atexit.register(_exit_normally)  # again, so that it runs before the app's provider shuts down
        _stand_in_for_default()


def intercept() -> None:
    """From now on, export before an abrupt exit too."""
    global _is_intercepting
    _is_intercepting = True
    patches.apply(os, "_exit", _wrap_exit)
    if sys.platform != "win32":
        patches.apply(_signal, "signal", _wrap_signal)
        _watch_forks()
        _stand_in_for_default()


def stop_intercepting() -> None:
    global _is_intercepting
    _is_intercepting = False
    _restore_default()


def _exit_normally() -> None:
    with suppress(KeyboardInterrupt):
        _join_abrupt_exit()
        shutdown.export_the_rest()


def _export_and_end(end: Work) -> None:
    endings = _endings.get()
    endings.append(end)
    first = endings[0]
    try:
        shutdown.export_the_rest(abrupt=True)
    finally:  # even a signal handler's exception must not prevent this exit
        endings.clear()  # the process goes on if a test has mocked `os._exit`
        first()


def _join_abrupt_exit() -> None:
    """A process that would be dead without us must neither begin a call nor exit in another way."""
    for end in _endings.get()[:1]:
        _export_and_end(end)


def _wrap_exit(exit_now: Callable[[int], object]) -> Any:
    @wraps(exit_now)
    def export_first(status: int) -> None:
        if _is_intercepting:
            _export_and_end(partial(exit_now, status))
        else:
            exit_now(status)

    export_first.__module__ = "os"  # so that it can still be pickled
    return export_first


def _wrap_signal(inner: Any) -> Any:
    @wraps(inner)
    def stand_in_again(*args: Any) -> Any:
        previous = inner(*args)
        if shutdown.state.get().finish_calls:  # else there is nothing to save yet
            _stand_in_for_default()
        return previous

    return stand_in_again


def _stand_in_for_default() -> None:
    # The kernel ignores the default action for process 1, as in a container. On Windows no handler could run.
    if _is_intercepting and sys.platform != "win32" and getpid() != 1 and _has_default_action():
        with suppress(ValueError):  # only the main thread can set a handler
            set_handler(SIGTERM, _HANDLER)


def _has_default_action() -> bool:
    """Python does not know of handlers that were set in C, such as uWSGI's or faulthandler's. Linux does."""
    caught = 0  # a bit for each signal
    with suppress(Exception):
        caught = int(Path("/proc/self/status").read_bytes().split(b"SigCgt:")[1].split()[0], 16)
    return _signal.getsignal(SIGTERM) is _signal.SIG_DFL and not caught >> (SIGTERM - 1) & 1


def _restore_default() -> None:
    if _signal.getsignal(SIGTERM) is _HANDLER:
        with suppress(ValueError):
            set_handler(SIGTERM, _signal.SIG_DFL)


@cache
def _watch_forks() -> None:
    """A child has the default action until its first call, so that `terminate()` ends it even in C code.

    The signal is blocked meanwhile, because Python forgets one that a child catches just after the fork.
    """
    from signal import SIG_BLOCK, SIG_UNBLOCK, pthread_sigmask  # Windows has none of these

    def block() -> None:
        _forking.blocked = {SIGTERM} - pthread_sigmask(SIG_BLOCK, [SIGTERM])

    def unblock() -> None:
        # uWSGI may run only the hooks for the child.
        pthread_sigmask(SIG_UNBLOCK, getattr(_forking, "blocked", ()))

    os.register_at_fork(after_in_child=_restore_default)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)
