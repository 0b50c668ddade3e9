"""Time to first token, and those figures of decoding that what we saw can support."""

from __future__ import annotations

from ..breakdown import Breakdown
from .cadence import Cadence


def _chunks_per_step(result: Breakdown, chunks: int) -> float:
    """One for each choice; or more where accepted drafts are sent as chunks of their own, as by llama.cpp."""
    reply = result.reply
    steps = (reply.output_tokens or 0) - (reply.accepted_tokens or 0)
    return max(result.request.choices, chunks / steps if reply.accepted_tokens and steps > 0 else 1)


def add_rates(result: Breakdown, cadence: Cadence) -> None:
    timeline, reply = result.timeline, result.reply
    cadence.end()
    result.chunks = cadence.chunks
    result.unread = cadence.unread + timeline.first_token_slack
    result.slow_reader = cadence.slow_reader or timeline.first_token_read_late
    arrived_at = timeline.first_token_arrived_at or cadence.first_at
    slack, per_step = cadence.first_at - arrived_at, _chunks_per_step(result, cadence.chunks)
    result.buffered = not result.slow_reader and cadence.buffered(per_step, slack)
    if not timeline.first_token_read_late:
        result.ttft = arrived_at - timeline.started_at
    if result.buffered:
        return

    result.stall_count, result.stall_seconds = cadence.stall_count, cadence.stall_seconds
    result.stalls = cadence.stalls
    if result.slow_reader:
        return
    answer_at = timeline.first_answer_at
    if answer_at is not None and answer_at > cadence.first_at:
        result.time_to_first_answer = answer_at - timeline.started_at
    if cadence.bursts == 1:
        return
    result.longest_gap = cadence.longest_wait
    if result.request.choices > 1:
        return
    first_at = cadence.began_at(slack)
    result.chunk_interval = (cadence.last_at - first_at) / (cadence.chunks - 1)

    # A stream that was cut short can end on a count of tokens that we never saw.
    tokens = reply.output_tokens if result.outcome == "ok" else None
    if tokens and reply.reasoned_unseen:
        if reply.reasoning_tokens is None or answer_at is None:
            return
        tokens -= reply.reasoning_tokens
        if answer_at > cadence.first_at:  # a summary is not the reasoning
            first_at = answer_at
    if tokens and tokens > 1 and cadence.last_at > first_at:
        result.tpot = (cadence.last_at - first_at) / (tokens - 1)
