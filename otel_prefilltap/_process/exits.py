"""Get a last chance to export, in each way that a process ends.

- Normally, through `atexit`.
- By `os._exit`, as the workers of Celery and multiprocessing do. `instrument()` wraps it.
- By SIGTERM's default action. `instrument()` stands in for that with a handler that exports, and then lets
  the signal kill. It wraps `signal.signal` to stand in again whenever the default is restored, since that is
  how uvicorn ends: it restores the default, and raises the signal.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from signal import SIGTERM
from typing import Any

from . import patches, shutdown
from .forks import PerProcess
from .threads import native_threads, start_thread
from .unpatched import time

_is_intercepting = False
# How the process is about to end. The first counts, since without us it would have ended by then.
_endings = PerProcess[list[Callable[[], object]]](list)
_forking = threading.local()


class _Handler(int):
    """It equals SIG_DFL, so the `signal` module shows it as that. Only `_signal` passes it unchanged.

    Apps look at the previous handler: some set theirs only over the default, and some end by doing what the
    default would. Shown a function, the first kind would lack their handler and the second would never end.
    """

    def __call__(self, signalnum: int, frame: object) -> None:
        _restore_default()  # so a second signal kills at once
        kill = partial(os.kill, os.getpid(), SIGTERM)
        if native := native_threads():
            # This may be the hub's greenlet, which cannot wait. And the app may never let another one run.
            start_thread(partial(_export_and_end, kill))
            start_thread(lambda: (time.sleep(shutdown.EXIT_SECONDS), kill()), native)
        else:
            _export_and_end(kill)


_HANDLER = _Handler(signal.SIG_DFL)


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
        patches.apply(signal, "signal", _wrap_signal)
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


def _export_and_end(end: Callable[[], object]) -> None:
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
        if _is_intercepting and isinstance(status, int):  # with any other, `os._exit` only raises
            _export_and_end(partial(exit_now, status))
        else:
            exit_now(status)

    export_first.__module__ = "os"  # so that it can still be pickled
    return export_first


def _wrap_signal(set_handler: Callable[..., Any]) -> Any:
    @wraps(set_handler)
    def stand_in_again(*args: Any, **kwargs: Any) -> Any:
        previous = set_handler(*args, **kwargs)
        _stand_in_for_default()
        return previous

    return stand_in_again


def _stand_in_for_default() -> None:
    # The kernel ignores the default action for process 1, as in a container. On Windows no handler could run.
    if _is_intercepting and sys.platform != "win32" and os.getpid() != 1 and _has_default_action():
        with suppress(ValueError):  # only the main thread can set a handler
            _signal.signal(SIGTERM, _HANDLER)


def _has_default_action() -> bool:
    """Python does not know of handlers that were set in C, such as uWSGI's or faulthandler's. Linux does."""
    caught = 0  # a bit for each signal
    with suppress(Exception):
        caught = int(Path("/proc/self/status").read_bytes().split(b"SigCgt:")[1].split()[0], 16)
    return _signal.getsignal(SIGTERM) is _signal.SIG_DFL and not caught >> (SIGTERM - 1) & 1


def _restore_default() -> None:
    if _signal.getsignal(SIGTERM) is _HANDLER:
        with suppress(ValueError):
            _signal.signal(SIGTERM, _signal.SIG_DFL)


@cache
def _watch_forks() -> None:
    """A child has the default action until its first call, so that `terminate()` ends it even in C code.

    The signal is blocked meanwhile, because Python forgets one that a child catches just after the fork.
    """

    def block() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    os.register_at_fork(after_in_child=_restore_default)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)
