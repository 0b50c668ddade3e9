"""Put a reply's reads, and the times at which they came, through its reader."""

from collections.abc import Sequence
from itertools import repeat
from math import inf
from operator import getitem

from ..._wire.reader import ReplyReader
from ..._wire.request import Request
from ..lag import LateReads, Pause
from ..timeline import Timeline
from .cadence import Cadence, really_waited

_CLOSING_READS = 3  # the finish reason, usage and terminal event
_MIN_READS_TO_HALVE = 16  # fewer are quicker to parse one by one
_SURELY_A_WAIT = 0.005  # however long the app was away before it


class Follower:
    """Finds the first token, the rhythm after it, and the terminal event.

    Until the first token it must be given one read at a time.
    """

    def __init__(self, request: Request, timeline: Timeline) -> None:
        self.reader = ReplyReader(request)
        self.cadence: Cadence | None = None  # from the first token on
        self._timeline = timeline
        self.late = LateReads(timeline.started_at)
        self._done_at: float | None = None
        self._waited = 0.0  # since the last output
        self._caught_up_at = timeline.started_at  # when the app last had all that had arrived

    def take_headers(self, at: float, pauses: Sequence[Pause]) -> None:
        timeline = self._timeline
        late = self.late
        if pauses:
            late.previous = timeline.sent_at or timeline.started_at
            late.mark([at - late.previous], [at], pauses, inf)
            timeline.headers_lagged = late.since is not None
        self._caught_up_at = late.previous = at

    def take(
        self,
        reads: list[bytes],
        waits: list[float],
        arrivals: list[float],
        pauses: Sequence[Pause],
        *,
        is_last: bool,
    ) -> None:
        """Take the next reads, with how long each waited and when it returned.

        `reads` is empty for a body that is only timed.
        """
        cadence = self.cadence
        late = self.late
        if pauses or late.since is not None:
            decoding = arrivals[-1] - self._timeline.first_token_since
            late.mark(waits, arrivals, pauses, decoding / (cadence.chunks + len(reads)) if cadence else inf)
        late.previous = arrivals[-1]
        if len(reads) >= _MIN_READS_TO_HALVE:
            _join_split_event(reads, waits, arrivals)
        if (run := len(reads) - _CLOSING_READS * is_last) > _CLOSING_READS:
            self._take_run(reads[:run], waits[:run], arrivals[:run])
            del reads[:run], waits[:run], arrivals[:run]
        if reads:
            self._read_each(reads, waits, arrivals)
        if cadence:
            cadence.waited_late = late.waited

    def end(self, last_read_at: float, pauses: Sequence[Pause], *, followed: bool) -> None:
        """Take the end of the call, and settle when that was."""
        timeline = self._timeline
        late = self.late
        if followed:
            self._read_each([None], [0.0], [last_read_at])
        if self._done_at:  # a gateway that runs tools may go on with another stream after one has ended
            timeline.ended_at = max(self._done_at, self.cadence.last_at if self.cadence else 0.0)
        elif timeline.headers_at or timeline.sent_at:
            late.previous = max(late.previous, timeline.sent_at or 0.0)
            late.mark([timeline.ended_at - late.previous], [timeline.ended_at], pauses, inf)
        timeline.end_since = late.since

    def _take_run(self, reads: list[bytes], waits: list[float], arrivals: list[float]) -> None:
        """Count plain output in bulk. Around any other event, halve the run until that succeeds."""
        if self.cadence and (chunks := self.reader.skim(reads)):
            waits[0] += self._waited * (waits[0] >= 0)
            self._waited = 0.0
            self.cadence.add(
                waits, arrivals, [1] * chunks if chunks == len(reads) else _share_out(chunks, reads)
            )
        elif len(reads) < _MIN_READS_TO_HALVE:
            self._read_each(reads, waits, arrivals)
        else:
            half = len(reads) // 2
            self._take_run(reads[:half], waits[:half], arrivals[:half])
            self._take_run(reads[half:], waits[half:], arrivals[half:])

    def _read_each(self, reads: Sequence[bytes | None], waits: list[float], arrivals: list[float]) -> None:
        reader, reply, timeline = self.reader, self.reader.reply, self._timeline
        outputs = []
        for data, waited, at in zip(reads, waits, arrivals, strict=True):
            chunks = reader.end() if data is None else reader.read(data)
            # Waits for pings count towards the next output's, unless lag made a read late.
            self._waited = waited + self._waited * (waited >= 0)
            if not self.cadence:
                self._await_first_token(at, waited, chunks)
            elif chunks:
                outputs.append((self._waited, at, chunks))
            if chunks:
                if reply.answered and timeline.first_answer_at is None:
                    timeline.first_answer_at = at
                    timeline.first_answer_lagged = self._waited < 0
                self._waited = 0.0
            if reply.done and self._done_at is None:
                self._done_at = at
        if outputs and self.cadence:
            self.cadence.add(*map(list, zip(*outputs, strict=True)))

    def _await_first_token(self, at: float, waited: float, chunks: int) -> None:
        timeline = self._timeline
        late = self.late
        if late.since is not None:
            self._caught_up_at = late.since
        elif really_waited(waited, at - self._caught_up_at) or waited > _SURELY_A_WAIT:
            self._caught_up_at = at
        if timeline.body_at is None and self.reader.streamed is not None:
            timeline.body_at = at
        if chunks:
            timeline.first_token_at = at
            timeline.first_token_since = self._caught_up_at
            timeline.first_token_lagged = late.since is not None
            late.waited = 0.0
            self.cadence = Cadence(at, chunks)


def _join_split_event(reads: list[bytes], waits: list[float], arrivals: list[float]) -> None:
    """Where a full socket buffer cut an event in two, join its reads, so that the run can be skimmed."""
    last_bytes = bytes(map(getitem, filter(None, reads), repeat(-1)))
    if len(last_bytes) == len(reads) == last_bytes.count(b"\n") + 1 and last_bytes.endswith(b"\n"):
        index = len(reads) - len(last_bytes.lstrip(b"\n"))
        reads[index : index + 2] = [reads[index] + reads[index + 1]]
        first, second = waits[index : index + 2]
        waits[index : index + 2] = [second if second < 0 else first + second]
        del arrivals[index]


def _share_out(chunks: int, reads: list[bytes]) -> Sequence[float]:
    """The chunks in each read, where reads hold more than one: their sizes tell."""
    chunks_per_byte = chunks / sum(map(len, reads))
    return [len(read) * chunks_per_byte for read in reads]
