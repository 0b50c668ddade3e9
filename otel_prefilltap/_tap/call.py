"""One HTTP attempt, from sending to its end. Knows no HTTP library; whoever has the bytes tells it.

Work done between an SDK's chunks runs on cold caches. So after the first token a read is only appended to
a log, and all the logic runs once for each batch of reads.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from time import perf_counter as clock
from typing import Any

from .._guard import log_internal_error
from .._phases.breakdown import Breakdown
from .._phases.estimator.estimator import Watch
from .._phases.split import break_down
from .._phases.stream.follower import Follower
from .._phases.timeline import Ending, Timeline
from .._wire import Request
from . import lifetime
from .network import Network

MAX_BATCH_BYTES = 56 * 1024  # with the rest of its state, a stream holds under 64 KiB
_OVERHEAD_BYTES = 110  # of a logged read: a bytes object's header, two floats and three list slots


class Call:
    """Pass the body through `follow` or `afollow`. Or else set `asked_at` before each read, give what it
    returned to `feed`, and call `end` or `interrupt`.

    No method raises. `on_end` is called once, never inside garbage collection.
    """

    def __init__(
        self,
        request: Request,
        timeline: Timeline,
        network: Network,
        start_watch: Callable[[str | None], Watch] | None,
        on_end: Callable[[Breakdown], object],
        *,
        hosted: bool,
    ) -> None:
        self.timeline = timeline
        self.network = network
        self.asked_at = self.active_at = timeline.started_at
        self.compressed = False  # if so, the body is wanted decoded
        self.followed = True  # the body is being read for facts
        self._request = request
        self._follower = Follower(request, timeline)
        self._start_watch = start_watch
        self._watch: Watch | None = None
        self._on_end = on_end
        self._hosted = hosted
        self._log: list[Any] = []  # three items a read: when it was asked for, when it returned, its bytes
        self._free_bytes = 0
        self._tick: Callable[[float], object] = _ignore  # tells the estimator when a read returned
        lifetime.opened(self)

    def note_headers(
        self, status: int, headers: Iterable[tuple[bytes, bytes]], at: float | None = None
    ) -> None:
        timeline = self.timeline
        timeline.status = status
        timeline.headers_at = self.active_at = at or timeline.headers_at or clock()
        timeline.network_seen = timeline.sending_at is not None
        self.followed = status < 300
        self.compressed = self._follower.reader.read_headers(headers)

    def feed(self, data: bytes) -> None:
        now = clock()
        self._tick(now)
        self._log += self.asked_at, now, data
        self._free_bytes -= len(data) + _OVERHEAD_BYTES
        if self._free_bytes < 0:
            self._read_batch()

    def follow(self, reads: Iterable[bytes], owner: object = None) -> Iterator[bytes]:
        """Yield a body's reads, keeping alive meanwhile the `owner` whose finalizer would drop the call.

        It repeats `feed` in local variables, because a method call for each read doubles the cost.
        """
        log, tick, free_bytes = self._start_following()
        self.asked_at = asked_at = clock()
        try:
            for data in reads:
                tick(now := clock())
                log += asked_at, now, data
                if (free_bytes := free_bytes - len(data) - _OVERHEAD_BYTES) < 0:
                    log, tick, free_bytes = self._continue_following(now)
                yield data
                self.asked_at = asked_at = clock()
        except GeneratorExit:  # the app may go on with another iterator
            raise
        except BaseException as exception:
            self.interrupt(exception)
            raise
        self.end(Ending.EOF)

    async def afollow(self, body: AsyncIterable[bytes], owner: object = None) -> AsyncIterator[bytes]:
        log, tick, free_bytes = self._start_following()
        self.asked_at = asked_at = clock()
        reads = aiter(body)
        try:
            async for data in reads:
                tick(now := clock())
                log += asked_at, now, data
                if (free_bytes := free_bytes - len(data) - _OVERHEAD_BYTES) < 0:
                    log, tick, free_bytes = self._continue_following(now)
                yield data
                self.asked_at = asked_at = clock()
        except GeneratorExit:
            if hasattr(reads, "aclose"):  # whoever closed this iterator meant to close that one
                await reads.aclose()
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

    def end(self, ending: Ending, exception: BaseException | None = None) -> None:
        if not lifetime.closing(self):
            return
        timeline = self.timeline
        timeline.ending = ending
        if exception is not None:
            kind = type(exception)
            timeline.exception = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        if timeline.network_seen and timeline.sending_at is None:
            self.network.stop_waiting()
        # Time that the app let pass without reading is not the call's.
        active_at = self._last_active_at()
        timeline.ended_at = clock() if self.asked_at >= active_at else active_at
        lifetime.finish_when_safe(self)

    def drop(self) -> None:
        """End a call that nobody can read any more. Safe in a finalizer: it takes no lock."""
        if lifetime.closing(self):
            self.timeline.ended_at = self._last_active_at()
            lifetime.finish_later(self)

    def finish(self) -> None:
        """Break the call down and hand it on. `lifetime` calls this when it is safe."""
        try:
            self._read_batch(is_last=True)
            timeline, follower = self.timeline, self._follower
            timeline.ended_at = follower.done_at or timeline.ended_at
            if self.compressed and timeline.body_at is None:
                self.followed = False
            self._on_end(
                break_down(
                    self._request,
                    follower.reader.reply,
                    timeline,
                    follower.cadence,
                    self._watch,
                    hosted=self._hosted,
                    followed=self.followed,
                )
            )
        except Exception:
            log_internal_error("finishing a trace")
        self.followed, self._tick, self._start_watch = False, _ignore, None

    def _start_following(self) -> tuple[list[Any], Callable[[float], object], int]:
        """The log, the tick and the free bytes. Compressed reads go to no log: `feed` gets them decoded."""
        return ([], _ignore, 0) if self.compressed else (self._log, self._tick, self._free_bytes)

    def _continue_following(self, now: float) -> tuple[list[Any], Callable[[float], object], int]:
        self.active_at = now
        if not self.compressed:
            self._read_batch()
        return self._start_following()

    def _last_active_at(self) -> float:
        last_read = self._log[-3:]
        return max(last_read[1], self.active_at) if last_read else self.active_at

    def _read_batch(self, *, is_last: bool = False) -> None:
        follower, log, size = self._follower, self._log, len(self._log)
        asked, arrivals, reads = log[0:size:3], log[1:size:3], log[2:size:3]
        del log[:size]
        if arrivals:
            self.active_at = max(self.active_at, arrivals[-1])
        # A transport of the app's own may yield a buffer, which it will overwrite after this read.
        yields_buffers = bool(reads) and type(reads[-1]) is not bytes
        try:
            if self.followed:
                follower.take(list(map(bytes, reads)) if yields_buffers else reads, asked, arrivals, is_last)
                if is_last:
                    follower.end(self.active_at)
                if follower.cadence and self._start_watch:
                    self._watch_from_first_token(self._start_watch)
        except Exception:
            self.followed = False
            log_internal_error("reading a reply")
        if follower.reader.blind:
            self.followed = False
        self._free_bytes = MAX_BATCH_BYTES if follower.cadence and not yields_buffers else 0

    def _watch_from_first_token(self, start_watch: Callable[[str | None], Watch]) -> None:
        timeline, self._start_watch = self.timeline, None
        self._watch = watch = start_watch(self._follower.reader.reply.replica)
        at = timeline.first_token_arrived_at or self.active_at
        watch.first_token(reached_server_at=timeline.network_ended_at, at=at)
        self._tick = watch.tick


def _ignore(arrived_at: float) -> None:
    pass
