"""Notice when this process pauses: a heartbeat that comes late shows that reads would have been late too.

An event loop's heartbeat is a timer on it. Sync calls share a thread, which is late when another thread
holds the GIL; under gevent or eventlet that is a greenlet, and is late when the hub is blocked. A heartbeat
runs only while calls are under way, and costs the same however many they are.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

from .. import _process as process
from .._phases.lag import MIN_PAUSE, Pause
from .._process import clock
from .._process.threads import pause, start_thread

BEAT_SECONDS = 0.03  # well under MIN_PAUSE, so that a timer's usual lateness is no pause
MAX_PAUSES = 512  # remembered; on a saturated loop that is at least 25 s


class Heartbeat:
    def __init__(self, start: Callable[[Heartbeat], object]) -> None:
        self._start = start
        self._calls: set[object] = set()
        self._was_joined = False  # since the last beat, so that calls in a row do not restart it
        self._beat_at: float | None = None
        self._pauses: tuple[Pause, ...] = ()  # replaced whole, as other threads read it

    def join(self, call: object) -> None:
        self._calls.add(call)
        self._was_joined = True
        if self._beat_at is None:
            self._beat_at = clock()
            try:
                self._start(self)
            except RuntimeError:  # no thread can be started, or the loop is closing
                self._beat_at = None

    def leave(self, call: object) -> None:
        self._calls.discard(call)

    def beat(self) -> bool:
        """Return whether to beat again."""
        previous = self._beat_at
        now = clock()
        if previous is not None and now - previous > MIN_PAUSE:
            self._pauses = (*self._pauses[1 - MAX_PAUSES :], (previous, now))
        is_needed = bool(self._calls) or self._was_joined
        self._was_joined = False
        self._beat_at = now if is_needed else None
        return is_needed

    def pauses_since(self, at: float) -> Sequence[Pause]:
        """They include one that has only just ended, if the reader got to run before the heartbeat."""
        beat_at, pauses, now = self._beat_at, self._pauses, clock()
        if beat_at is not None and now - beat_at > MIN_PAUSE and not (pauses and pauses[-1][0] == beat_at):
            pauses = (*pauses, (beat_at, now))
        return [each for each in pauses if each[1] > at] if pauses and pauses[-1][1] > at else ()


_of_threads = process.PerProcess(lambda: Heartbeat(_start_thread))
_of_loops = process.PerProcess[WeakKeyDictionary[Any, Heartbeat]](WeakKeyDictionary)


def find_heartbeat(is_async: bool) -> Heartbeat:
    """The one that shares its fate with a call made here. A sync call blocks any loop that it is made on."""
    if is_async:
        with suppress(KeyError, RuntimeError, TypeError):  # not imported, not running, no weak references
            return _of_loop(sys.modules["asyncio"].get_running_loop(), _set_asyncio_timer)
        with suppress(KeyError, RuntimeError):
            return _of_loop(sys.modules["trio"].lowlevel.current_trio_token(), _start_trio_task)
    return _of_threads.get()


def _of_loop(loop: object, start: Callable[[Heartbeat], object]) -> Heartbeat:
    known = _of_loops.get()
    return known.get(loop) or known.setdefault(loop, Heartbeat(start))


def _set_asyncio_timer(heartbeat: Heartbeat) -> None:
    def on_timer() -> None:
        if heartbeat.beat():
            _set_asyncio_timer(heartbeat)

    loop = sys.modules["asyncio"].get_running_loop()
    loop.call_later(BEAT_SECONDS, on_timer, context=Context())  # not the caller's


def _start_trio_task(heartbeat: Heartbeat) -> None:
    trio = sys.modules["trio"]

    async def run() -> None:
        await trio.sleep(BEAT_SECONDS)
        while heartbeat.beat():
            await trio.sleep(BEAT_SECONDS)

    trio.lowlevel.spawn_system_task(run, name="prefilltap heartbeat")


def _start_thread(heartbeat: Heartbeat) -> None:
    def run() -> None:
        pause(BEAT_SECONDS)
        while heartbeat.beat():
            pause(BEAT_SECONDS)

    if not start_thread(run):
        raise RuntimeError
