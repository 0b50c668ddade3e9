"""Time to first token, and those figures of decoding that what we saw can support."""

from ..._names import OK
from ..arrivals import FirstToken
from ..breakdown import Breakdown
from .cadence import Cadence

_MAX_CHUNKS_PER_TOKEN = 2  # a tool call's parser adds some; with more, the count is not of this output


def add_rates(result: Breakdown, cadence: Cadence, first: FirstToken, origin: float) -> None:
    """`origin` is the start of the call, less any lag before it was sent."""
    timeline = result.timeline
    reply = result.reply
    sequences = max(result.request.choices, reply.sequences)
    cadence.end()
    result.chunks = cadence.chunks
    result.unread = cadence.unread + first.unread
    result.slow_reader = cadence.slow_reader or (first.unread > 0 and not first.is_known)
    # Accepted draft tokens may be sent as chunks of their own, as by llama.cpp.
    steps = (reply.output_tokens or 0) - reply.accepted_tokens if reply.accepted_tokens else 0
    per_step = max(sequences, cadence.chunks / steps if steps > 0 else 1)
    result.buffered = not result.slow_reader and cadence.buffered(per_step, first.at)
    result.ttft = (first.at if first.is_known else cadence.first_at - first.lag) - origin
    if result.buffered:
        return

    if not reply.ran_tools:  # the server paused the reply while they ran
        result.stall_count = cadence.stall_count
        result.stall_seconds = cadence.stall_seconds
        result.stalls = cadence.stalls
    if result.slow_reader:
        return
    answer_at = timeline.first_answer_at
    if answer_at is not None and answer_at > cadence.first_at and not timeline.first_answer_lagged:
        result.time_to_first_answer = answer_at - origin
    if cadence.bursts == 1 or reply.ran_tools:
        return
    result.longest_gap = cadence.longest_wait
    last_at = cadence.last_by_pace if cadence.ends_late else cadence.last_at
    if last_at and first.is_known and sequences == 1:
        last_at = min(last_at, cadence.last_at)
        result.chunk_interval = (last_at - first.at) / (cadence.chunks - 1)
        result.tpot = _time_per_token(result, cadence, first.at, last_at)


def _time_per_token(result: Breakdown, cadence: Cadence, first_at: float, last_at: float) -> float | None:
    reply = result.reply
    timeline = result.timeline
    # A stream that was cut short can end on a count of tokens that we never saw.
    tokens = reply.output_tokens if result.outcome == OK else None
    if not tokens or cadence.chunks > _MAX_CHUNKS_PER_TOKEN * tokens:
        return None
    if reply.reasoned_unseen:
        answer_at = timeline.first_answer_at
        if reply.reasoning_tokens is None or answer_at is None:
            return None
        tokens -= reply.reasoning_tokens
        if answer_at > cadence.first_at:  # a summary is not the reasoning
            if timeline.first_answer_lagged:
                return None
            first_at = answer_at
    return (last_at - first_at) / (tokens - 1) if tokens > 1 and last_at > first_at else None
