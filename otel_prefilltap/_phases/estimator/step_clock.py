"""Read an engine's steps off the other streams that it is serving.

A batching engine sends every running stream one token a step. A step that prefills is long, so the others
fall silent for it, and then get their next token together with the new call's first. Where prefill goes
first, they stay silent through a whole run of prompts, and resume a step after the last.
"""

from bisect import bisect
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from math import inf, log
from statistics import median_low

import msgspec

from ..._types import Gap
from .constants import (
    CLEARLY,
    DEFAULT_DECODE_STEP,
    FAR,
    KEPT_CALLS,
    MAX_READS,
    MAX_STEPS,
    MAX_VOTES,
    NOISE,
    RECENT_CALLS,
    SHORT_RUN_WEIGHT,
    STEPS_TO_JOIN,
)


class FirstTokens(msgspec.Struct, gc=False):
    """Calls whose first tokens came together. The whole step counts as each one's prefill."""

    at: float
    others_running: int  # streams that were already decoding
    calls: int = 0
    new_bytes: int = 0  # of their prompts
    longest_wait: float = 0.0
    last_arrival: float = -inf  # at the server
    silence: float = 0.0  # of all our streams, just before
    in_step: bool | None = None  # whether the others resumed with them; None until judged


class LongSteps(msgspec.Struct, gc=False):
    """The steps within a call's wait that may have computed its prompt."""

    lengths: list[float] = []  # latest first
    shared: float = 0.0  # the step before those, if it ended another call's prefill
    overtaken: bool = False  # a call that came later had its first token before this one
    busy_for: float = 0.0  # of its wait, since the engine was last seen with no prompt under way

    @property
    def total(self) -> float:
        return sum(self.lengths) + self.shared


class StepClock:
    def __init__(self) -> None:
        # Threads append without a lock, so times can be slightly out of order; that only blurs a step's edge.
        self.reads: deque[float] = deque(maxlen=MAX_READS)
        self.votes = 0  # above zero when our streams move in step; below, as behind a load balancer, when not
        self._prefill_first_votes = 0
        self.decode_step = DEFAULT_DECODE_STEP
        self._latest = FirstTokens(-inf, others_running=0)
        self._previous_at = self._decoding_at = -inf
        self._last_arrival = -inf  # of the calls in earlier groups
        self._running = self._peak_running = 0
        self._paces: deque[float] = deque(maxlen=RECENT_CALLS)
        self._ends: deque[float] = deque(maxlen=MAX_STEPS)
        self._full_steps: deque[float] = deque(maxlen=KEPT_CALLS)  # empty unless prompts are chunked

    @property
    def is_prefill_first(self) -> bool:
        return self._prefill_first_votes > 0

    def first_token(self, at: float, wait: float) -> tuple[FirstTokens, LongSteps]:
        # One step's tokens reach us a little apart, but clearly less far than two steps are.
        blur = min(self.decode_step / CLEARLY, (NOISE - 1) * wait)
        group = self._latest
        if abs(at - group.at) > blur:
            self._vote(group)
            self._previous_at = group.at
            if group.in_step:  # or it may have gone to another replica
                self._last_arrival = max(self._last_arrival, group.last_arrival)
            group = self._latest = FirstTokens(at, others_running=self._running)
        group.calls += 1
        group.longest_wait = max(group.longest_wait, wait)
        group.last_arrival = max(group.last_arrival, at - wait)
        self._running += 1
        self._peak_running = max(self._peak_running, group.others_running + 1)
        steps = self._steps_before(at, at - wait, blur)
        steps.overtaken = wait > NOISE * (at - self._last_arrival)
        steps.busy_for = min(wait, at - self._decoding_at)
        group.silence = max([group.silence, *steps.lengths])
        self.reads.append(at)
        return group, steps

    def end(self, group: FirstTokens, at: float, pace: float, usable: bool) -> None:
        """`pace` is the usual gap between the tokens of the stream that ended, or 0 if it is not known."""
        self._running -= 1
        self._ends.append(at)
        if usable:
            if pace:  # the fastest of late, and slow to rise, because under load most gaps hold a prefill
                self._paces.append(pace)
                self.decode_step = min(min(self._paces), CLEARLY * self.decode_step)
            self._vote(group)

    def find_full_step(self, stalls: Sequence[Gap]) -> None:
        """Equal stalls of one stream, one right after another, are full steps, on whichever replica."""
        ordered = sorted((start, seconds) for seconds, start in stalls)
        for (start, first), (_, second), (last_start, third) in zip(
            ordered, ordered[1:], ordered[2:], strict=False
        ):
            longest = max(first, second, third)
            is_run = last_start - start < first + second + self.decode_step / 2
            if is_run and longest < CLEARLY * min(first, second, third):
                self._full_steps.append(longest)
                return

    def steps_in_pause(self, steps: LongSteps, wait: float, cost: float, usual_step: float) -> float:
        """Where prefill goes first, one silence may be many steps, of calls that we cannot see."""
        if steps.shared and wait > steps.total + steps.shared:  # it was there in time, so that step was full
            self._full_steps.append(steps.shared)
        full = min(median_low(self._full_steps or [inf]), usual_step)
        if steps.lengths:
            began_earlier = steps.shared * CLEARLY > full and 2 * cost > full  # as likely as not
            wait = steps.lengths[0] + steps.shared * began_earlier
        elif wait < cost + full:
            return min(cost, wait)
        return min(wait, full * round(cost / full + 1))

    def own_steps(self, steps: LongSteps, own_cost: float, cost: float, came_first: bool) -> float:
        """How long the steps lasted that held a prompt. `cost` includes the prompts that ended with it.

        With chunked prefill an engine fills each step with a budget of tokens, in order of arrival. A prompt
        that was waiting then begins in the step in which the one before it ends.
        """
        lengths = steps.lengths
        full_steps = self._full_steps
        if len(lengths) == 1 and not steps.shared:
            if full_steps and min(own_cost, lengths[0]) > FAR * max(full_steps):
                full_steps.clear()  # one step held far more than the budget that we took there to be
            return lengths[0]

        runs = list(accumulate([*lengths, steps.shared]))  # the last step, the last two, and so on
        wanted = cost if came_first else own_cost
        nearest = min(runs, key=lambda run: max(log(run / wanted), SHORT_RUN_WEIGHT * log(wanted / run)))
        if not came_first:
            return nearest

        longest = max(lengths)
        # Signs of chunking: two or more equal steps before the last, or a cost that no one step covers.
        earlier = lengths[1:]
        are_alike = len(earlier) > 1 and longest < CLEARLY * min(earlier)
        if are_alike or longest * CLEARLY < own_cost < runs[-1] * NOISE:
            full_steps.append(longest)
        if not full_steps:
            return nearest

        # Counting steps, unlike timing them, holds while the engine is slower than usual.
        needed = own_cost / min(full_steps) + 1  # on average, half of its first and last steps are others'
        shared_is_full = steps.shared * CLEARLY > longest
        count = len(lengths) + shared_is_full
        at_usual_speed = longest < FAR * min(full_steps)
        without_first = runs[max(0, count - 2)]  # which may have held very little of the prompt
        if count > needed + 1 or (at_usual_speed and without_first > cost * FAR):
            count = min(count, round(needed))  # the rest were for calls that we cannot see
        return max(nearest, runs[count - 1])

    def unseen_steps(self, cost: float, bound: float) -> float:
        """The prefill of a call that queued unobserved. After a long queue it shared its first step."""
        full_step = min(self._full_steps, default=inf)
        return full_step * round(cost / full_step + 1) if bound > cost + full_step else cost

    def _vote(self, group: FirstTokens) -> None:
        """Judge a step once all of its reads are in, and before they are forgotten."""
        reads, at, silence = self.reads, group.at, group.silence
        if group.in_step is not None or not (group.others_running and silence) or reads[0] > at:
            return
        within = (NOISE - 1) * silence
        # More streams take longer to read, but the new call's second token must not pass for a lone other's.
        after = min(within, (group.others_running + group.calls - 1) * self.decode_step / 2)
        before = bisect(reads, at - within) + group.calls
        most = group.others_running / 2
        with_it, next_step = (bisect(reads, at + each) - before for each in (after, FAR * self.decode_step))
        is_long = silence > FAR * self.decode_step  # after a short one it may be chance
        is_next = next_step - group.calls > most
        if is_long and (with_it > most or is_next):
            self.votes = min(MAX_VOTES, self.votes + 1)
            is_mixed = bisect(reads, at + self.decode_step / 2) > before  # some had a token in that very step
            votes = self._prefill_first_votes + (-1 if is_mixed else 1)
            self._prefill_first_votes = min(max(votes, -MAX_VOTES), MAX_VOTES)
        group.in_step = with_it > most or (self.is_prefill_first and (is_next or is_long or next_step <= 0))
        # A wait that was hardly longer than the silence is what a short prompt takes on one engine too.
        if not group.in_step and group.longest_wait > NOISE * (silence + STEPS_TO_JOIN * self.decode_step):
            self.count_against(group)

    def count_against(self, group: FirstTokens) -> None:
        group.in_step = False
        self.votes = max(-MAX_VOTES, self.votes - 2)  # on one engine this is rare, so it counts double

    def _steps_before(self, at: float, reached_server_at: float, blur: float) -> LongSteps:
        reads = self.reads
        steps = LongSteps()
        end = first_read = at  # of the step at hand
        shortest = blur  # the last step may be short: it holds what was left of a prompt split into chunks
        long_step = FAR * self.decode_step
        for _ in range(MAX_STEPS):
            index = bisect(reads, first_read - blur)
            if not index or (start := reads[index - 1]) < reached_server_at:
                # With no stream to time it, the step that ended another call's prefill was a full one.
                full = min(self._full_steps, default=inf)
                if steps.lengths and reached_server_at + full < first_read < self._previous_at + blur:
                    steps.shared = 0.0 if self.is_prefill_first else full
                break  # a call cannot join a step that is under way
            if index < len(reads):
                first_read = min(first_read, reads[index])
            if first_read - start <= shortest:
                if end - start > long_step:
                    self._decoding_at = end  # the engine was only decoding
                    break
                first_read = start  # a busy client spreads one step's reads
            elif steps.lengths and first_read < self._previous_at + blur:
                # If streams ended then, and the engine was at its fullest, this call waited for their slot.
                next_step = end + 2 * blur  # `blur` is under a decode step
                freed = bisect(self._ends, next_step) - bisect(self._ends, first_read - blur)
                if not freed or self._latest.others_running + freed < self._peak_running:
                    steps.shared = end - start
                break
            else:
                steps.lengths.append(end - start)
                # With no stream running, the last silence may be many steps.
                is_one_step = len(steps.lengths) > 1 or self._latest.others_running
                shortest = max((end - start) / FAR if is_one_step else 0.0, long_step)
                end = first_read = start
        return steps
