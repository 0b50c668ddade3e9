"""One HTTP attempt, from sending to its end. Knows no HTTP library; whoever has the bytes tells it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import perf_counter as clock

from .._guard import contain
from .._phases.breakdown import Breakdown
from .._phases.estimator.estimator import Watch
from .._phases.split import break_down
from .._phases.stream.follower import Follower
from .._phases.timeline import Ending, Timeline
from .._wire import NO_STENCIL, Request, Stencil
from . import lifetime

# Work done between the SDK's chunks runs on cold caches, so after the first token reads are only noted,
# less the bytes that they all repeat, and looked at when this much has gathered.
_BATCH_BYTES = 10 * 1024
_BYTES_PER_READ = 110  # its header, two floats and three list slots


class Call:
    """Set `asked_at` before each read of the body, and give what it returned to `feed`.

    No method raises. `on_end` is called once, never inside garbage collection.
    """

    def __init__(
        self,
        request: Request,
        timeline: Timeline,
        watch: Watch | None,
        on_end: Callable[[Breakdown], object],
        *,
        hosted: bool = False,
    ) -> None:
        self.timeline = timeline
        self.asked_at = self.active_at = timeline.started_at
        self.followed = True
        self._request = request
        self._follower = Follower(request, timeline, watch)
        self._watch = watch
        self._on_end = on_end
        self._hosted = hosted

        self._reads: list[bytes] = []
        self._waits: list[float] = []
        self._arrivals: list[float] = []
        self._room = 0
        self._tick: Callable[[float], object] = float
        self._trim(NO_STENCIL)
        lifetime.opened(self)

    def note_headers(self, status: int, headers: Iterable[tuple[bytes, bytes]], at: float) -> bool:
        """Return whether the body is compressed, in which case `feed` wants it decoded."""
        self.timeline.status = status
        self.timeline.headers_at = self.active_at = at
        self.followed = status < 300
        return self._follower.reader.read_headers(headers)

    def feed(self, data: bytes) -> None:
        now, tick = clock(), self._tick  # as a method call, the interpreter could not specialise it
        tick(now)
        try:
            kept = data.removeprefix(self._head).removesuffix(self._tail)
        except Exception:  # a transport of the app's own may yield anything
            self.followed, self.active_at = False, now
            return
        size = len(kept)
        if len(data) - size != self._trimmed:
            self._stop_trimming()
            kept, size = data, len(data)
        self._waits.append(now - self.asked_at)
        self._arrivals.append(now)
        self._reads.append(kept)
        self._room -= size + _BYTES_PER_READ
        if self._room < 0:
            self._digest()

    def end(self, ending: Ending, exception: BaseException | None = None) -> None:
        if not lifetime.closing(self):
            return
        timeline = self.timeline
        timeline.ending = ending
        if exception is not None:
            kind = type(exception)
            timeline.exception = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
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
        try:
            if self._trimmed:
                self._stop_trimming()
            self._digest(closing=True)
            timeline, follower = self.timeline, self._follower
            timeline.ended_at = follower.done_at or timeline.ended_at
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
            contain("finishing a trace")
        self.followed, self._tick = False, float

    def _last_active_at(self) -> float:
        return self._arrivals[-1] if self._arrivals else self.active_at

    def _digest(self, closing: bool = False) -> None:
        follower, reads, waits, arrivals = self._follower, self._reads, self._waits, self._arrivals
        self._reads, self._waits, self._arrivals = [], [], []
        if arrivals:
            self.active_at = arrivals[-1]
        try:
            if self.followed and closing:
                follower.take_last(reads, waits, arrivals, self.active_at)
            elif self.followed:
                self._trim(follower.take(reads, waits, arrivals, self._stencil))
        except Exception:
            self.followed = False
            contain("reading a reply")
        if follower.reader.blind:
            self.followed = False
        self._room = _BATCH_BYTES if follower.cadence else 0
        if follower.cadence and self._watch:
            self._tick = self._watch.tick

    def _stop_trimming(self) -> None:
        if self._reads:
            self._digest()
        self._trim(NO_STENCIL)
        self._room = _BATCH_BYTES // 8  # an event that the network split is soon over

    def _trim(self, stencil: Stencil) -> None:
        self._head, self._tail = self._stencil = stencil
        self._trimmed = len(stencil.head) + len(stencil.tail)
