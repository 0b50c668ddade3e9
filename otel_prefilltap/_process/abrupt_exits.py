"""Get a last chance to export when the process ends without running its exit handlers.

That happens in two ways:

- `os._exit`, by which the workers of Celery and multiprocessing end. We wrap it.
- SIGTERM's default action. We stand in for it with a handler that exports, and then lets the signal kill.

Only the main thread can give Python a handler, so that is done early, on import. The operating system keeps
its default action until the process makes a call, since until then there is nothing to lose. Any thread can
then switch it.

The app must not see our handler: one that calls the previous handler from its own would be killed by ours.
So it passes for SIG_DFL, and `signal.signal` is wrapped to set it again when asked for SIG_DFL. That also
covers uvicorn, which ends a graceful stop by restoring the default and raising the signal.

If the main thread is too busy to run the handler, another thread does its work: see `signal_watch`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from signal import SIG_DFL, SIGTERM
from types import ModuleType
from typing import Any

from . import signal_watch
from .threads import POLL_SECONDS, native_thread_starter

_MAX_HANDLER_DELAY_SECONDS = 0.2  # the main thread goes first, since running the handler also halts it
# eventlet may notice a new greenlet only at its next timer, and our exporters have one every 2 s.
_MAX_GREENLET_DELAY_SECONDS = 2.5

# The action as the operating system has it. `signal.getsignal` misses handlers set in C, such as uWSGI's.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))


class _Handler(int):
    """It equals SIG_DFL, so the `signal` module takes it for that. Only `_signal` passes it unchanged."""

    def __call__(self, signalnum: int, frame: object) -> None:
        _on_sigterm()


_HANDLER = _Handler(SIG_DFL)

_python_action: int | None = None  # the action by which Python's handlers are run
_export: Callable[[], object] | None = None
_dying = False
_has_calls = False
_forking = threading.local()


def intercept(export: Callable[[], object]) -> None:
    """From now on, call `export` before the process ends abruptly."""
    global _export
    if _export is None:
        _wrap(os, "_exit", _export_and_exit)
        if sys.platform != "win32":
            _wrap(signal, "signal", _set_handler_for_app)
            _wrap(signal, "set_wakeup_fd", _set_wakeup_fd_for_app)
            os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_in_child)
    _export = export
    _stand_in_for_default()


def wait_if_dying() -> None:
    """Without us the process would be dead by now, so it must neither begin a call nor exit another way."""
    while _dying:
        time.sleep(POLL_SECONDS)


def before_call() -> None:
    global _has_calls
    wait_if_dying()
    _has_calls = True
    _stand_in_for_default()  # each time: C code, such as uvloop's, can restore the default behind our back


def release_sigterm() -> None:
    """Until the next call."""
    global _has_calls
    _has_calls = False
    if _is_our_handler_set() and _get_action(SIGTERM) == _python_action:
        _set_action(SIGTERM, SIG_DFL)


def _stand_in_for_default() -> None:
    global _python_action
    # The kernel ignores the default action for process 1, as in a container. On Windows no handler could run.
    if sys.platform == "win32" or _get_action(SIGTERM) != SIG_DFL or os.getpid() == 1:
        return
    with suppress(ValueError):  # not on the main thread
        _signal.signal(SIGTERM, _HANDLER)
        _python_action = _get_action(SIGTERM)
        if not _has_calls:
            _set_action(SIGTERM, SIG_DFL)
        if _export and not native_thread_starter():
            signal_watch.take_descriptor()
    if _has_calls and _is_our_handler_set():
        _set_action(SIGTERM, _python_action)
        if not native_thread_starter():
            signal_watch.listen(_act_if_main_thread_does_not)


def _is_our_handler_set() -> bool:
    return _signal.getsignal(SIGTERM) is _HANDLER


def _wrap(module: ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(module, name)
    wrapper = wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
    wrapper.__module__ = module.__name__  # so that it can still be pickled
    setattr(module, name, wrapper)


def _set_handler_for_app(set_handler: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    if signalnum != SIGTERM:
        return set_handler(signalnum, handler)
    # An app's handler may take a signal and restore the default. That signal must not be taken for ours.
    signal_watch.give_descriptor_back()
    previous = set_handler(signalnum, handler)
    _stand_in_for_default()
    return previous


def _set_wakeup_fd_for_app(set_wakeup_fd: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    signal_watch.give_descriptor_back()  # trio warns if it finds that the descriptor was in use
    return set_wakeup_fd(*args, **kwargs)


def _export_and_exit(exit_now: Callable[[int], object], status: int) -> None:
    """If another exit is under way already, this one does not wait for it."""
    global _dying
    try:
        if not _dying and _export and isinstance(status, int):  # with any other, `os._exit` only raises
            _dying = True
            _export()
    finally:  # even a signal handler's SystemExit must not prevent this exit
        exit_now(status)


def _on_sigterm() -> None:
    if _dying or not _is_our_handler_set():
        return
    if start_native_thread := native_thread_starter():
        # This may be the hub's greenlet, which cannot wait.
        _thread.start_new_thread(_export_and_exit, (_kill_by, SIGTERM))
        start_native_thread(_kill_if_greenlets_are_stuck, ())
    else:
        _export_and_exit(_kill_by, SIGTERM)


def _act_if_main_thread_does_not(signalnum: int) -> None:
    if signalnum == SIGTERM and _is_our_handler_set():
        time.sleep(_MAX_HANDLER_DELAY_SECONDS)
        _on_sigterm()


def _kill_if_greenlets_are_stuck() -> None:
    time.sleep(_MAX_GREENLET_DELAY_SECONDS)
    if not _dying:
        _kill_by(SIGTERM)


def _kill_by(signalnum: int) -> None:
    _set_action(signalnum, SIG_DFL)
    os.kill(os.getpid(), signalnum)


def _block() -> None:
    """Python forgets a signal that a child catches just after the fork, so that it would never end."""
    _forking.was_blocked = SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])


def _unblock() -> None:
    if not getattr(_forking, "was_blocked", True):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


def _reset_in_child() -> None:
    global _dying
    _dying = False
    release_sigterm()
    signal_watch.give_descriptor_back(forked=True)
    _unblock()


_stand_in_for_default()
