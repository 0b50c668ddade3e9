"""Background work that the app does not notice, also where gevent or eventlet has made threads greenlets."""

import _signal  # type: ignore[import-not-found]  # `signal` takes 0.2 ms to turn a mask's numbers into names
import _thread
import sys
from collections.abc import Callable
from math import inf
from os import getpid
from typing import Any

from .unpatched import clock, private_copy

Work = Callable[[], object]

_POLL_SECONDS = 0.005  # the GIL changes hands no more often
_native_threads = private_copy("_thread")
_set_mask = getattr(_signal, "pthread_sigmask", lambda *_: ())  # Windows has no masks
_BLOCK, _SETMASK = map(vars(_signal).get, ("SIG_BLOCK", "SIG_SETMASK"))


def start_thread(work: Work, module: Any = _thread) -> bool:
    """False if none can be started, as in Python 3.12 once the main thread has ended.

    Unlike `threading.Thread`, this waits for no lock, and an app that joins all its threads does not find it.
    """
    before = _set_mask(_BLOCK, ())
    try:
        _set_mask(_BLOCK, _signal.valid_signals())  # the thread inherits it, so takes no signals
        return not is_uwsgi_master() and module.start_new_thread(work, ()) is not None
    except RuntimeError:
        return False
    finally:
        _set_mask(_SETMASK, before)


def is_uwsgi_master() -> bool:
    """It runs no exit handlers. And it forks in C, so a worker would hang if our thread held the GIL then."""
    uwsgi: Any = sys.modules.get("uwsgi")
    return hasattr(uwsgi, "masterpid") and not uwsgi.worker_id() and uwsgi.masterpid() in (0, getpid())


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


def in_background(work: Work, module: Any = _thread, *, may_block: bool = True) -> list[Any]:
    """Run work that may ignore its timeout. The list that is returned gets what it returns or raises.

    If no thread can be started, the work is done at once, unless `may_block` forbids that.
    """
    outcome = []

    def run() -> None:
        try:
            outcome.append(work())
        except Exception as error:
            outcome.append(error)

    if not start_thread(run, module) and may_block:
        run()
    return outcome


def native_threads() -> Any:
    """If threads are greenlets, a `_thread` module that starts the operating system's. Else None."""
    return _native_threads if _thread.start_new_thread.__module__.startswith(("gevent", "eventlet")) else None


def without_blocking_greenlets(work: Work) -> Any:
    """Run work that blocks in C, such as a gRPC call. In a greenlet, that would stop the whole app."""
    if not (native := native_threads()):
        return work()
    outcome = in_background(work, native)
    wait_until(outcome.__len__, inf)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
