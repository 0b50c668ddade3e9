"""The only code that runs for every read of a body.

Work done between an SDK's chunks runs on cold caches. So a read is only appended to a log, and all the logic
runs once for each batch of reads.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from math import inf
from typing import Any

from .._phases.timeline import Ending
from .._process import clock

_OVERHEAD_BYTES = 110  # of a logged read: a bytes object's header, two floats and three list slots
# What the loops keep in local variables: waits, arrivals, reads, the tick, and the bytes that are free.
_Log = tuple[Any, Any, Any, Callable[[float], object], float]
NO_TICK = float  # does nothing with a time, and runs no Python


class ReadLog(ABC):
    """Pass the body through `follow` or `afollow`. Or else set `asked_at` before each read, give what it
    returned to `feed`, and call `end` or `interrupt`.
    """

    def __init__(self, started_at: float) -> None:
        self.asked_at = self._active_at = started_at
        self.compressed = False  # if so, `follow` only notes activity, and `feed` wants the bytes decoded
        self._waits: list[float] = []
        self._arrivals: list[float] = []
        self._reads: list[bytes] = []  # appended to last, so its length counts whole entries
        self._free_bytes = 0  # until the next batch is read
        self._tick: Callable[[float], object] = NO_TICK  # tells the estimator when a read returned

    @abstractmethod
    def end(self, ending: Ending, exception: BaseException | None = None) -> None: ...

    @abstractmethod
    def _read_batch(self) -> None:
        """Empty the log, and set `_free_bytes`."""

    def feed(self, data: bytes) -> None:
        self._tick(now := clock())
        self._waits.append(now - self.asked_at)
        self._arrivals.append(now)
        self._reads.append(data)
        self._free_bytes -= len(data) + _OVERHEAD_BYTES
        if self._free_bytes < 0:
            self._read_batch()

    def follow(self, body: Iterable[bytes], owner: object = None) -> Iterator[bytes]:
        """Yield a body's reads, keeping alive meanwhile the `owner` whose finalizer would drop the call.

        It repeats `feed` in local variables, because a method call for each read doubles the cost.
        """
        waits, arrivals, reads, tick, free_bytes = self._open_log()
        self.asked_at = asked_at = clock()
        try:
            for data in body:
                tick(now := clock())
                waits.append(now - asked_at)
                arrivals.append(now)
                reads.append(data)
                if (free_bytes := free_bytes - len(data) - _OVERHEAD_BYTES) < 0:
                    self._read_batch()
                    tick = self._tick
                    free_bytes = self._free_bytes
                yield data
                self.asked_at = asked_at = clock()
        except GeneratorExit:  # the app may go on with another iterator
            raise
        except BaseException as exception:
            self.interrupt(exception)
            raise
        self.end(Ending.EOF)

    async def afollow(self, body: AsyncIterable[bytes], owner: object = None) -> AsyncIterator[bytes]:
        waits, arrivals, reads, tick, free_bytes = self._open_log()
        self.asked_at = asked_at = clock()
        iterator = aiter(body)
        try:
            async for data in iterator:
                tick(now := clock())
                waits.append(now - asked_at)
                arrivals.append(now)
                reads.append(data)
                if (free_bytes := free_bytes - len(data) - _OVERHEAD_BYTES) < 0:
                    self._read_batch()
                    tick = self._tick
                    free_bytes = self._free_bytes
                yield data
                self.asked_at = asked_at = clock()
        except GeneratorExit:
            if hasattr(iterator, "aclose"):  # whoever closed this iterator meant to close that one
                await iterator.aclose()
            raise
        except BaseException as exception:
            self.interrupt(exception)
            raise
        self.end(Ending.EOF)

    def interrupt(self, exception: BaseException) -> None:
        if isinstance(exception, Exception):
            self.end(Ending.FAILED, exception)
        else:  # a cancelled task, or Ctrl-C
            self.end(Ending.STOPPED)

    def _open_log(self) -> _Log:
        if self.compressed:  # these reads go to no log, and only show that the call is active
            nowhere = deque[Any](maxlen=0)
            return nowhere, nowhere, nowhere, partial(setattr, self, "_active_at"), inf
        return self._waits, self._arrivals, self._reads, self._tick, self._free_bytes

    def _last_active_at(self) -> float:
        return max([self._active_at, *self._arrivals[-1:]])
