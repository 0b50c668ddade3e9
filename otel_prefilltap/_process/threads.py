"""Background work, also where gevent or eventlet has turned threads into greenlets."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")

THREAD_NAME = "prefilltap-export"
POLL_SECONDS = 0.005  # for waits that cannot use a lock; equal to the GIL's switch interval


def start_thread(work: Callable[[], object]) -> Thread:
    thread = Thread(target=work, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread


class Background:
    """Runs work that may ignore its timeout, so that the caller can stop waiting for it."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._succeeded = False
        self._thread: Thread | None = None
        try:
            self._thread = start_thread(self._run)
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            self._run()

    def wait(self, deadline: float) -> bool:
        """Whether the work succeeded by the deadline. It fails by raising or by returning False."""
        if self._thread:
            self._thread.join(max(0.0, deadline - time.monotonic()))
        return self._succeeded

    def _run(self) -> None:
        with suppress(Exception):
            self._succeeded = self._work() is not False


def native_thread_starter() -> Any:
    """The operating system's `start_new_thread` if threads are greenlets, else None."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        return gevent.get_original("_thread", "start_new_thread")
    if eventlet and eventlet.is_monkey_patched("thread"):
        return eventlet.original("_thread").start_new_thread
    return None


def without_blocking_greenlets(work: Callable[[], T]) -> T:
    """Run work that blocks in C, such as a gRPC call. In a greenlet, that would stop the whole app."""
    start_native_thread = native_thread_starter()
    if start_native_thread is None:
        return work()
    outcome: Future[T] = Future()
    ended: list[bool] = []

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        ended.append(True)

    try:
        start_native_thread(run, ())
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        run()
    while not ended:  # a patched lock cannot be waited on across native threads
        time.sleep(POLL_SECONDS)
    return outcome.result()
