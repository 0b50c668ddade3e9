"""One HTTP attempt, from sending to its end. Knows no HTTP library; whoever has the bytes tells it."""

from collections.abc import Callable, Sequence

from .._guard import log_internal_error
from .._phases.breakdown import Breakdown
from .._phases.estimator.estimator import Watch
from .._phases.prefix_memory import Reuse
from .._phases.split import break_down, break_down_so_far
from .._phases.stream.follower import Follower
from .._phases.timeline import Ending, Timeline
from .._process import clock
from .._types import Header
from .._wire import Reply, Request, replica_name
from . import lifetime
from .heartbeat import Heartbeat
from .network import Network
from .read_log import NO_TICK, ReadLog

MAX_BATCH_BYTES = 56 * 1024  # with the rest of its state, a stream holds under 64 KiB


class Call(ReadLog):
    """No method raises. `on_end` is called once, never inside garbage collection."""

    def __init__(
        self,
        request: Request,
        timeline: Timeline,
        network: Network,
        heartbeat: Heartbeat,
        compare_prompt: Callable[[], Reuse] | None,
        start_watch: Callable[[Reuse | None, str | None], Watch] | None,
        on_end: Callable[[Breakdown], object],
        *,
        hosted: bool,
        replica_header: bytes | None,
    ) -> None:
        super().__init__(timeline.started_at)
        self.timeline = timeline
        self.network = network
        self.followed = True  # the body is being read for facts
        self._request = request
        self._follower = Follower(request, timeline)
        self._compare_prompt = compare_prompt
        self._reuse: Reuse | None = None
        self._start_watch = start_watch
        self._watch: Watch | None = None
        self._on_end = on_end
        self._hosted = hosted
        self._replica_header = replica_header
        self._peer_replica: str | None = None
        self._heartbeat = heartbeat
        heartbeat.join(self)
        lifetime.opened(self)

    def note_headers(self, status: int, headers: Sequence[Header]) -> None:
        timeline, follower, network = self.timeline, self._follower, self.network
        timeline.status = status
        timeline.headers_at = self._active_at = timeline.headers_at or clock()
        timeline.network_seen = timeline.sending_at is not None
        self.followed = status < 300
        self.compressed = follower.reader.read_headers(headers)
        follower.take_headers(self._active_at, self._heartbeat.pauses_since(timeline.started_at))
        self._peer_replica = network.route.replica_at(network.socket, headers)
        if self.followed and self._compare_prompt:  # a prompt that was refused is in no cache
            self._reuse, self._compare_prompt = self._compare_prompt(), None
        if self._replica_header:
            for name, value in headers:
                if name.lower() == self._replica_header:
                    follower.reader.reply.replica = replica_name(value.decode("latin-1"))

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
        if self._heartbeat.pauses_since(timeline.started_at) and not self.network.is_shared:
            timeline.end_by = self.network.received_by()
        self._release()
        lifetime.finish_when_safe(self)

    def end_unread(self) -> None:
        """End a call whose body we cannot follow. It is judged by its status."""
        self.followed = False
        self.end(Ending.EOF)

    def drop(self) -> None:
        """End a call that nobody can read any more. Safe in a finalizer: it takes no lock."""
        if lifetime.closing(self):
            self.timeline.ended_at = self._last_active_at()
            self._release()
            lifetime.finish_when_safe(self, in_finalizer=True)

    def finish(self) -> None:
        """Break the call down and hand it on. `lifetime` calls this when it is safe."""
        try:
            timeline, follower = self.timeline, self._follower
            self._read_batch(is_last=True)
            if self.compressed and timeline.body_at is None:  # the app read the raw bytes
                self.followed = False
            reply, cadence = follower.reader.reply, follower.cadence
            reply.replica = reply.replica or self._peer_replica
            if cadence is None:
                timeline.pauses = self._heartbeat.pauses_since(timeline.started_at)
            facts = self._request, reply, timeline, cadence, self._watch
            result = break_down(*facts, hosted=self._hosted, followed=self.followed)
            result.reuse = self._reuse
            self._on_end(result)
        except Exception:
            log_internal_error("finishing a trace")
        self.followed, self._tick = False, NO_TICK

    def snapshot(self) -> Breakdown | None:
        """The call so far, for any thread, or None if it has ended. Its last cut is the phase that it is in.

        It changes nothing and takes no lock, so the log stays unread, and each read there counts as a chunk.
        """
        if self.timeline.ended_at:
            return None
        cadence = self._follower.cadence
        reply = Reply(replica=self._follower.reader.reply.replica or self._peer_replica)
        result = break_down_so_far(self._request, reply, self.timeline, clock(), self.network.waiting_for())
        result.chunks = cadence.chunks + len(self._reads) if cadence else None
        return result

    def _release(self) -> None:
        self._compare_prompt = self._start_watch = self.network.socket = None  # the first two hold the prompt
        self._heartbeat.leave(self)

    def _read_batch(self, *, is_last: bool = False) -> None:
        follower = self._follower
        size = len(self._reads)  # another thread may be adding more
        reads, waits, arrivals = self._reads[:size], self._waits[:size], self._arrivals[:size]
        del self._reads[:size], self._waits[:size], self._arrivals[:size]
        self._active_at = arrivals[-1] if size else self._active_at
        pauses = self._heartbeat.pauses_since(follower.late.previous)
        # A transport of the app's own may yield a buffer, which it will overwrite after this read.
        yields_buffers = bool(reads) and type(reads[-1]) is not bytes
        try:
            if reads:
                had_first_token = follower.cadence is not None
                reads = list(map(bytes, reads)) if yields_buffers else reads
                follower.take(reads if self.followed else [], waits, arrivals, pauses, is_last=is_last)
                if follower.cadence and not had_first_token:
                    self._note_first_token()
            if is_last:
                follower.end(self._active_at, pauses, followed=self.followed)
        except Exception:
            self.followed = False
            log_internal_error("reading a reply")
        if follower.reader.unreadable:
            self.followed = False
        self._free_bytes = MAX_BATCH_BYTES if follower.cadence and not yields_buffers else 0

    def _note_first_token(self) -> None:
        timeline, start_watch = self.timeline, self._start_watch
        timeline.first_token_by = self.network.received_by()
        timeline.pauses = self._heartbeat.pauses_since(timeline.started_at)
        if start_watch is not None:
            self._start_watch = None
            self._watch = watch = start_watch(
                self._reuse, self._follower.reader.reply.replica or self._peer_replica
            )
            # After a pause, other streams' reads were as late as this one.
            at = self._active_at if timeline.first_token_lagged else timeline.first_token_since
            watch.first_token(reached_server_at=timeline.network_ended_at, at=at)
            self._tick = watch.tick
