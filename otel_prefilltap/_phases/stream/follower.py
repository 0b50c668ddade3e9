"""Put a reply's reads, and the times at which they came, through its reader."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub

from ..._wire import ReplyReader, Request
from ..timeline import Timeline
from .cadence import Cadence, really_waited

_CLOSING_READS = 3  # the finish reason, usage and terminal event
_MIN_READS_TO_HALVE = 16  # fewer are quicker to parse one by one


class Follower:
    """Finds the first token, the rhythm after it, and the terminal event."""

    def __init__(self, request: Request, timeline: Timeline) -> None:
        self.reader = ReplyReader(request)
        self.cadence: Cadence | None = None  # from the first token on
        self.done_at: float | None = None
        self._timeline = timeline
        self._waited = 0.0  # since the last output
        self._in_step_at: float | None = None  # when the app last had all that had arrived

    def take(self, reads: list[bytes], asked: list[float], arrivals: list[float], is_last: bool) -> None:
        """Take the next reads, with the times at which each was asked for and returned."""
        waits = list(map(sub, arrivals, asked))
        if is_last and len(reads) > _CLOSING_READS:
            plain = slice(-_CLOSING_READS)
            self._take_run(reads[plain], waits[plain], arrivals[plain])
            del reads[plain], waits[plain], arrivals[plain]
        self._take_run(reads, waits, arrivals)

    def end(self, at: float) -> None:
        """Take the end of the body."""
        self._read_each([None], [0.0], [at])
        # A gateway that runs tools may go on with another stream after one has ended.
        if self.done_at and self.cadence:
            self.done_at = max(self.done_at, self.cadence.last_at)

    def _take_run(self, reads: list[bytes], waits: list[float], arrivals: list[float]) -> None:
        """Count plain output in bulk. Around any other event, halve the run until that succeeds."""
        if self.cadence is None or len(reads) <= _CLOSING_READS:
            self._read_each(reads, waits, arrivals)
        elif chunks := self.reader.skim(reads):
            waits[0] += self._waited
            self._waited = 0.0
            self.cadence.add(waits, arrivals, chunks)
        elif len(reads) < _MIN_READS_TO_HALVE:
            self._read_each(reads, waits, arrivals)
        else:
            half = len(reads) // 2
            self._take_run(reads[:half], waits[:half], arrivals[:half])
            self._take_run(reads[half:], waits[half:], arrivals[half:])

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
