"""Get a last chance to export when the process ends without running its exit handlers.

That happens in two ways:

- `os._exit`, by which the workers of Celery and multiprocessing end. We wrap it.
- SIGTERM's default action. We stand in for it with a handler that exports, and then lets the signal kill.

The app must not see that handler: one that calls the previous handler from its own would be killed by ours.
So `signal.signal` and `signal.getsignal` are wrapped to show ours as SIG_DFL, and to set ours when asked for
SIG_DFL. That also covers uvicorn, which ends a graceful stop by restoring the default and raising the signal.

If the main thread is too busy to run the handler, another thread does its work: see `signal_watch`.
"""

from __future__ import annotations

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
_set_handler, _get_handler = signal.signal, signal.getsignal

_export: Callable[[], object] | None = None
_dying = False
_app_has_set_handler = False
_forking = threading.local()


def intercept(export: Callable[[], object]) -> None:
    """From now on, call `export` before the process ends abruptly."""
    global _export
    if _export is None:
        _wrap(os, "_exit", _export_and_exit)
        if sys.platform != "win32":
            _wrap(signal, "signal", _set_handler_for_app)
            _wrap(signal, "getsignal", lambda getsignal, signalnum: _hide_ours(getsignal(signalnum)))
            _wrap(signal, "set_wakeup_fd", _set_wakeup_fd_for_app)
            os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_in_child)
    _export = export
    _catch_sigterm()


def wait_if_dying() -> None:
    """Without us the process would be dead by now, so it must neither begin a call nor exit another way."""
    while _dying:
        time.sleep(POLL_SECONDS)


def before_call() -> None:
    wait_if_dying()
    _catch_sigterm()  # C code, such as uvloop's, can restore the default behind our back


def before_first_call() -> None:
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and _get_handler(SIGTERM) is _on_sigterm and not native_thread_starter():
        signal_watch.watch(_act_if_main_thread_does_not)


def release_sigterm() -> None:
    """Until the next call."""
    with suppress(ValueError):  # not on the main thread
        if _get_handler(SIGTERM) is _on_sigterm:
            _set_handler(SIGTERM, SIG_DFL)


def _catch_sigterm() -> None:
    if _get_action(SIGTERM) == SIG_DFL and _default_action_kills():
        with suppress(ValueError):  # not on the main thread
            _set_handler(SIGTERM, _on_sigterm)


def _default_action_kills() -> bool:
    """The kernel ignores it for process 1, as in a container. On Windows no handler could run."""
    return sys.platform != "win32" and os.getpid() != 1


def _wrap(module: ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(module, name)
    wrapper = wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
    wrapper.__module__ = module.__name__  # so that it can still be pickled
    setattr(module, name, wrapper)


def _set_handler_for_app(set_handler: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    global _app_has_set_handler
    if signalnum == SIGTERM and handler is not SIG_DFL:
        _app_has_set_handler = True
    elif signalnum == SIGTERM and _default_action_kills():
        handler = _on_sigterm
    return _hide_ours(set_handler(signalnum, handler))


def _set_wakeup_fd_for_app(set_wakeup_fd: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    return signal_watch.hide_ours(set_wakeup_fd(*args, **kwargs))


def _hide_ours(handler: Any) -> Any:
    return SIG_DFL if handler is _on_sigterm else handler


def _export_and_exit(exit_now: Callable[[int], object], status: int) -> None:
    """If another exit is under way already, this one does not wait for it."""
    global _dying
    try:
        if not _dying and _export and isinstance(status, int):  # with any other, `os._exit` only raises
            _dying = True
            _export()
    finally:  # even a signal handler's SystemExit must not prevent this exit
        exit_now(status)


def _on_sigterm(signalnum: int, frame: object) -> None:
    # If another handler calls us, the app got past our wrappers, and the signal is that handler's to act on.
    if _dying or _get_handler(SIGTERM) is not _on_sigterm:
        return
    if start_native_thread := native_thread_starter():
        # This may be the hub's greenlet, which cannot wait.
        _thread.start_new_thread(_export_and_exit, (_kill_by, SIGTERM))
        start_native_thread(_kill_if_greenlets_are_stuck, ())
    else:
        _export_and_exit(_kill_by, SIGTERM)


def _act_if_main_thread_does_not(signalnum: int) -> None:
    # An app's handler may have taken this signal and then restored the default, so then we cannot tell.
    if signalnum == SIGTERM and not _app_has_set_handler:
        time.sleep(_MAX_HANDLER_DELAY_SECONDS)
        _on_sigterm(signalnum, None)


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
    signal_watch.leave_to_parent()
    _unblock()
