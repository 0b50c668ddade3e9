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
from .._providers import hosted_provider
from .._types import Header, HostAndPort
from .._wire.headers import replica_name
from .._wire.prompt import Prompt
from .._wire.reply import Reply
from .._wire.request import Request
from . import lifetime
from .heartbeat import find_heartbeat
from .network import Network
from .read_log import NO_TICK, ReadLog
from .servers import Servers

MAX_BATCH_BYTES = 56 * 1024  # with the rest of its state, a stream holds under 64 KiB


class Call(ReadLog):
    """No method raises. `on_end` is called once, never inside garbage collection."""

    def __init__(
        self,
        servers: Servers,
        request: Request,
        prompt: Prompt,
        server: HostAndPort,
        on_end: Callable[[Breakdown], object],
        started_at: float,
        *,
        is_async: bool = True,
        replica_header: bytes | None = None,
    ) -> None:
        super().__init__(started_at)
        route = servers.route_to(*server)
        self.timeline = timeline = Timeline(started_at, rtt=route.rtt)
        self.network = Network(timeline, route)
        self.followed = True  # the body is being read for facts
        self._servers = servers
        self._key = server, request.model  # under which `servers` knows what to expect of this call
        self._hosted = hosted_provider(server[0]) is not None
        self._request = request
        self._prompt: Prompt | None = prompt  # it may be large, so it goes at the first token or the end
        self._follower = Follower(request, timeline)
        self._reuse: Reuse | None = None
        self._watch: Watch | None = None
        self._on_end = on_end
        self._replica_header = replica_header
        self._peer_replica: str | None = None
        self._heartbeat = find_heartbeat(is_async)
        self._heartbeat.join(self)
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
        # A prompt that was refused is in no cache.
        if self.followed and not self._request.opaque and (prompt := self._prompt):
            needs_marker = self._request.needs_marker
            self._reuse = self._servers.prefixes.compare(self._key, prompt, needs_marker=needs_marker)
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
            timeline = self.timeline
            follower = self._follower
            self._read_batch(is_last=True)
            if self.compressed and timeline.body_at is None:  # the app read the raw bytes
                self.followed = False
            reply = follower.reader.reply
            cadence = follower.cadence
            reply.replica = reply.replica or self._peer_replica
            if cadence is None:
                timeline.pauses = self._heartbeat.pauses_since(timeline.started_at)
            facts = self._request, reply, timeline, cadence, self._watch
            result = break_down(*facts, hosted=self._hosted, followed=self.followed)
            result.reuse = self._reuse
            self._on_end(result)
        except Exception:
            log_internal_error("finishing a trace")
        self.followed = False
        self._tick = NO_TICK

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
        self._prompt = self.network.socket = None
        del self._servers  # used only with the prompt; the app may keep a response after `uninstrument()`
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
        timeline = self.timeline
        prompt = self._prompt
        self._prompt = None
        timeline.first_token_by = self.network.received_by()
        timeline.pauses = self._heartbeat.pauses_since(timeline.started_at)
        if prompt is not None and self._request.stream:
            replica = self._follower.reader.reply.replica or self._peer_replica
            self._watch = watch = self._servers.estimator.watch(self._key, prompt, self._reuse, replica)
            # After a pause, other streams' reads were as late as this one.
            at = self._active_at if timeline.first_token_lagged else timeline.first_token_since
            watch.first_token(reached_server_at=timeline.network_ended_at, at=at)
            self._tick = watch.tick
