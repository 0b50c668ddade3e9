"""Background work that the app does not notice, also where gevent or eventlet has made threads greenlets."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes 0.2 ms to turn a mask's numbers into names
import _thread
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .unpatched import clock, private_copy

_POLL_SECONDS = 0.005  # the GIL changes hands no more often
_native_threads = private_copy("_thread")


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that is started in this block takes no signals, since it inherits the mask."""
    if sys.platform == "win32":
        yield
        return
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        yield
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def start_thread(work: Callable[[], object], module: Any = _thread) -> bool:
    """False if none can be started, as in Python 3.12 once the main thread has ended.

    Unlike `threading.Thread`, this waits for no lock, and an app that joins all its threads does not find it.
    """
    with suppress(RuntimeError), signals_blocked():
        return module.start_new_thread(work, ()) is not None
    return False


def pause(seconds: float) -> None:
    """It waits on a lock because gevent patches locks whenever it patches threads, but not always `sleep`."""
    lock = _thread.allocate_lock()
    lock.acquire()
    lock.acquire(True, seconds)


def wait_until(is_done: Callable[[], object], deadline: float) -> bool:
    """It polls, so it is safe in a signal handler, and between a greenlet and a thread."""
    while not is_done() and clock() < deadline:
        pause(_POLL_SECONDS)
    return bool(is_done())


class Background:
    """Runs work that may ignore its timeout, so that the caller can stop waiting for it.

    If no thread can be started, the work is done at once, unless `may_block` forbids that.
    """

    def __init__(self, work: Callable[[], object], module: Any = _thread, *, may_block: bool = True) -> None:
        self._work = work
        self._outcome: list[Any] = []
        if not start_thread(self._run, module) and may_block:
            self._run()

    def wait(self, deadline: float) -> Any:
        """What the work returned or raised. False if it has not ended by the deadline."""
        return wait_until(self._outcome.__len__, deadline) and self._outcome[0]

    def _run(self) -> None:
        try:
            self._outcome.append(self._work())
        except Exception as error:
            self._outcome.append(error)


def native_threads() -> Any:
    """If threads are greenlets, a `_thread` module that starts the operating system's. Else None."""
    return _native_threads if _thread.start_new_thread.__module__.startswith(("gevent", "eventlet")) else None


def without_blocking_greenlets(work: Callable[[], Any]) -> Any:
    """Run work that blocks in C, such as a gRPC call. In a greenlet, that would stop the whole app."""
    native = native_threads()
    outcome = Background(work, native).wait(float("inf")) if native else work()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
