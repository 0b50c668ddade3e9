"""Read an engine's steps off the other streams that it is serving.

A batching engine sends every running stream one token per step. A step that prefills is long, so the others
fall silent for it, and then get their next token together with the new call's first.
"""

from __future__ import annotations

from bisect import bisect
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from math import inf

import msgspec

_TICKS = 2048
_MOST_STEPS = 64
_SMALLEST_CHUNK_TOKENS = 48
_MOST_VOTES = 8
_USUAL_DECODE_STEP = 0.01  # stands in until the first call has ended


class Batch(msgspec.Struct, gc=False):
    """Calls whose first tokens came together. The engine counts the whole step as each one's prefill."""

    at: float
    others_running: int  # streams that were already decoding
    calls: int = 0
    new_tokens: float = 0.0
    longest_wait: float = 0.0
    silence: float = 0.0  # of all our streams, just before
    in_step: bool | None = None  # whether the others resumed with it


class Steps(msgspec.Struct, gc=False):
    """The long steps that led up to a first token, latest first, back to the last sign of other work."""

    lengths: list[float] = []
    shared: float = 0.0  # the silence before them, if it ended another call's prefill
    waited_through_shared: bool = False  # else `shared` counts from when this call came

    @property
    def total(self) -> float:
        return sum(self.lengths) + self.shared * self.waited_through_shared

    def nearest(self, expected: float) -> float:
        """The latest steps that add up to about this. It is a low edge, so less is the worse miss."""
        return min(self._runs(), key=lambda run: run / expected if run > expected else (expected / run) ** 2)

    def at_least(self, seconds: float) -> float:
        """The fewest of the latest steps that last this long, or else all."""
        return next((run for run in self._runs() if run >= seconds), self.total)

    def _runs(self) -> Iterator[float]:
        return accumulate([*self.lengths, self.shared * self.waited_through_shared])


class StepClock:
    def __init__(self) -> None:
        # Threads append without a lock, so times can be slightly out of order; that only blurs a step's edge.
        self.ticks: deque[float] = deque(maxlen=_TICKS)
        # Above zero when our streams move in step; below when they do not, as behind a load balancer.
        self.lockstep = 0
        self.decode_step = 0.0
        self._batch = Batch(-inf, others_running=0)
        self._previous_batch_at = self._batch_began_at = -inf
        self._running = 0
        self._ends: deque[float] = deque(maxlen=64)

    def first_token(self, at: float, wait: float, tokens: float) -> tuple[Batch, Steps]:
        # One step's tokens reach us a little apart, but much closer than two steps do.
        blur = min(0.5 * (self.decode_step or _USUAL_DECODE_STEP), 0.2 * wait)
        batch = self._batch
        if abs(at - batch.at) > blur or at - self._batch_began_at > 2 * blur:
            self._vote(batch)
            self._previous_batch_at, self._batch_began_at = batch.at, at
            batch = self._batch = Batch(at, others_running=self._running)
        batch.at = at
        batch.calls += 1
        batch.longest_wait = max(batch.longest_wait, wait)
        self._running += 1
        steps = self._steps_before(at, at - wait, blur, tokens)
        batch.silence = max([batch.silence, *steps.lengths[:2]])
        self.ticks.append(at)
        return batch, steps

    def end(self, batch: Batch, at: float, pace: float) -> None:
        """`pace` is the usual gap between the tokens of the stream that ended, or 0 if it had none."""
        self._running -= 1
        self._ends.append(at)
        if pace:  # it rises slowly, because under load most gaps hold a prefill
            self.decode_step = min(pace, 1.1 * self.decode_step or pace)
        self._vote(batch)

    def _vote(self, batch: Batch) -> None:
        """Judge a batch once all of its step's reads are in, and before the ring forgets them."""
        ticks, at, silence = self.ticks, batch.at, batch.silence
        if batch.in_step is not None or not (batch.others_running and silence) or ticks[0] > at - silence / 2:
            return
        decode_step = self.decode_step or _USUAL_DECODE_STEP
        # The client reads one stream after another, so more of them take longer.
        within = max(0.08 * silence, min(0.06 * silence * batch.others_running**0.5, 0.7 * decode_step))
        # Some engines prefill in a step of its own, and the others resume one step later.
        after = max(within, 1.3 * decode_step) if silence > 5 * decode_step else within
        resumed = bisect(ticks, at + after) - bisect(ticks, at - within) - batch.calls
        batch.in_step = resumed >= 0.6 * batch.others_running
        # After a long silence, or with several streams, that is hardly chance.
        telling = silence > 2.5 * decode_step or batch.others_running > 2
        vote = (2 if telling else 1) if batch.in_step else (-3 if telling else -2)
        self.lockstep = max(-_MOST_VOTES, min(_MOST_VOTES, self.lockstep + vote))

    def _steps_before(self, at: float, reached_server_at: float, blur: float, tokens: float) -> Steps:
        ticks, steps = self.ticks, Steps()
        lengths = steps.lengths
        end = first_read = at  # of the step at hand
        shortest = 0.0  # the last step may be short: it holds what was left of a prompt split into chunks
        for _ in range(min(_MOST_STEPS, 4 + int(tokens / _SMALLEST_CHUNK_TOKENS))):
            index = bisect(ticks, first_read - blur)
            start = ticks[index - 1] if index else -inf
            first_read = min(first_read, ticks[index]) if index < len(ticks) else first_read
            if first_read - start < max(shortest, blur):
                if end - start > max(3 * blur, 0.3 * shortest):
                    break  # the engine was only decoding, or reads never paused
                first_read = start  # a busy client spreads one step's reads
                continue
            if lengths and first_read < self._previous_batch_at + blur:
                # A stream that ends frees a slot, which may be all that this call was waiting for.
                if self._end_before(end + 2 * blur) < first_read - blur:
                    steps.shared = end - max(start, reached_server_at)
                    steps.waited_through_shared = start >= reached_server_at
                break
            if start < reached_server_at:
                break  # a call cannot join a step that is under way
            lengths.append(end - start)
            end = first_read = start
            is_one_step = len(lengths) > 1 or self._batch.others_running
            shortest = 0.55 * lengths[-1] if is_one_step else 4 * blur
        return steps

    def _end_before(self, at: float) -> float:
        index = bisect(self._ends, at)
        return self._ends[index - 1] if index else -inf
