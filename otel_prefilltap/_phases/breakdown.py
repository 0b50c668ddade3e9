"""One finished call, cut into phases."""

from __future__ import annotations

import msgspec

from .._names import LAG, MAIN_PHASES, PREFILL, QUEUE, UNKNOWN, UNSPLIT
from .._types import Gap
from .._wire.reply import Reply
from .._wire.request import Request
from .prefix_memory import Reuse
from .timeline import Timeline


class Breakdown(msgspec.Struct, gc=False):
    request: Request
    reply: Reply
    timeline: Timeline
    outcome: str
    error_type: str | None
    source: str = UNKNOWN
    cuts: list[tuple[str, float]] = []  # each child span in order, with the time at which it ended
    reported: dict[str, float] = {}  # those of the server's figures that fit what we saw

    ttft: float | None = None
    time_to_first_answer: float | None = None
    tpot: float | None = None
    chunk_interval: float | None = None
    chunks: int | None = None
    longest_gap: float | None = None
    client_lag: float | None = None
    lag_before_send: float | None = None
    lag_before_first_token: float | None = None
    unread: float | None = None
    buffered: bool = False
    slow_reader: bool = False
    stall_count: int = 0
    stall_seconds: float = 0.0
    stalls: list[Gap] = []
    reuse: Reuse | None = None  # if the server took the prompt, and its bytes stand for its tokens

    @property
    def reusable_tokens(self) -> int | None:
        """An estimate from the bytes. What the server says it had cached is certain."""
        reuse = self.reuse
        reply = self.reply
        if not (reuse and reply.input_tokens):
            return None
        return max(reply.input_tokens * reuse.reusable_bytes // reuse.prompt_bytes, reply.cached_tokens or 0)

    @property
    def total(self) -> float:
        return self.timeline.ended_at - self.timeline.started_at

    @property
    def app_ttft(self) -> float | None:
        """The time to first token with the client's lag in it."""
        return self.ttft and self.ttft + (self.lag_before_first_token or 0.0)

    @property
    def durations(self) -> dict[str, float]:
        """Seconds by phase. The client's lag is in none."""
        result = {}
        at = self.timeline.started_at
        for phase, ended_at in self.cuts:
            result[phase] = ended_at - at
            at = ended_at
        result.pop(LAG, None)
        return result

    @property
    def measured(self) -> dict[str, float]:
        """Like `durations`, but an unknown wait is UNSPLIT, not an empty queue and a prefill."""
        durations = self.durations
        if self.source == UNKNOWN and PREFILL in durations:
            durations.pop(QUEUE, None)
            durations[UNSPLIT] = durations.pop(PREFILL)
        return durations

    def share(self) -> dict[str, float]:
        """Each phase's part of their sum. With `source` unknown, prefill includes any queue."""
        total = sum(self.durations.values()) or 1.0
        shares = {phase: seconds / total for phase, seconds in self.durations.items()}
        return dict.fromkeys(MAIN_PHASES, 0.0) | shares
