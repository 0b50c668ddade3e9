"""Put a reply's reads, and the times at which they came, through its reader."""

from __future__ import annotations

from collections.abc import Sequence

from ..._wire import NO_STENCIL, ReplyReader, Request, Stencil
from ..estimator.estimator import Watch
from ..timeline import Timeline
from .cadence import Cadence, really_waited

_CLOSING_READS = 3  # the finish reason, usage and terminal event


class Follower:
    """Finds the first token, the rhythm after it, and the terminal event."""

    def __init__(self, request: Request, timeline: Timeline, watch: Watch | None) -> None:
        self.reader = ReplyReader(request)
        self.cadence: Cadence | None = None  # from the first token on
        self.done_at: float | None = None
        self._timeline = timeline
        self._watch = watch
        self._waited = 0.0  # since the last output
        self._in_step_at: float | None = None  # when the app last had all that had arrived

    def take(
        self, reads: list[bytes], waits: list[float], arrivals: list[float], trimmed: Stencil
    ) -> Stencil:
        """Take reads from which a stencil was `trimmed`, and return the one to trim from the next."""
        if self.cadence and trimmed.head:
            if self._count(self.cadence, trimmed.count_texts(reads), waits, arrivals):
                return trimmed
            reads = trimmed.restore(reads)
        if self.cadence and self._count(self.cadence, self.reader.skim(reads), waits, arrivals):
            return self.reader.cut_stencil(reads)
        self._read_each(reads, waits, arrivals)
        return NO_STENCIL

    def take_last(self, reads: list[bytes], waits: list[float], arrivals: list[float], at: float) -> None:
        """Take whole reads, after which the body ended `at` that time."""
        if self.cadence and len(reads) > _CLOSING_READS:
            plain = slice(-_CLOSING_READS)
            if self._count(self.cadence, self.reader.skim(reads[plain]), waits[plain], arrivals[plain]):
                del reads[plain], waits[plain], arrivals[plain]
        self._read_each([*reads, None], [*waits, 0.0], [*arrivals, at])
        # A gateway that runs tools may go on with another stream after one has ended.
        if self.done_at and self.cadence:
            self.done_at = max(self.done_at, self.cadence.last_at)

    def _count(self, cadence: Cadence, chunks: int, waits: list[float], arrivals: list[float]) -> int:
        if chunks:
            waits[0] += self._waited
            self._waited = 0.0
            cadence.add(waits, arrivals, chunks)
        return chunks

    def _read_each(self, reads: Sequence[bytes | None], waits: list[float], arrivals: list[float]) -> None:
        reader, reply, timeline = self.reader, self.reader.reply, self._timeline
        chunks, output_waits, output_arrivals = 0, [], []
        for data, waited, at in zip(reads, waits, arrivals, strict=False):
            found = reader.end() if data is None else reader.read(data)
            self._waited += waited
            if not self.cadence:
                self._await_first_token(at, waited, found)
            elif found:
                chunks += found
                output_waits.append(self._waited)
                output_arrivals.append(at)
            if found:
                self._waited = 0.0
                if reply.answered and timeline.first_answer_at is None:
                    timeline.first_answer_at = at
            if reply.done and self.done_at is None:
                self.done_at = at
        if chunks and self.cadence:
            self.cadence.add(output_waits, output_arrivals, chunks)

    def _await_first_token(self, at: float, waited: float, chunks: int) -> None:
        timeline = self._timeline
        in_step_at = self._in_step_at or timeline.headers_at or at
        if really_waited(waited, at - in_step_at) or waited > 0.005:
            self._in_step_at = in_step_at = at
        if timeline.body_at is None and self.reader.streamed is not None:
            timeline.body_at = at
        if chunks:
            timeline.first_token_at, timeline.first_token_slack = at, at - in_step_at
            self.cadence = Cadence(at, chunks)
            if self._watch:
                arrived_at = timeline.first_token_arrived_at or at
                self._watch.first_token(reached_server_at=timeline.network_ended_at, at=arrived_at)
