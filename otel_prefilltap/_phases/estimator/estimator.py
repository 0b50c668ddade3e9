"""Split the wait for a first token into queue and prefill, on a server that reports neither.

The model is `wait = queue + prefill`. Prefill runs from the first step that held the prompt to the first
token, and takes at least `cost(size) * noise`. The cost is learned from this process's earlier calls to the
same server and model (cost_curve.py, cost_fit.py). Size is the tokens that were not cached: from usage, or
else from the prompt's bytes and the prompts sent before it (../prefix_memory.py). Then, best evidence first:

1. If our other streams paused, and resumed with the first token, they timed the engine's steps
   (step_clock.py). Prefill is the run of last steps that best matches the cost. Where prefill goes first, a
   pause may be many steps, and prefill is as many of them as the cost needs. Streams that never pause, as
   behind separate prefill workers, time nothing.
2. If our last other stream ended during the wait, its steps only bound the prefill. Rule 3 decides within.
3. A wait that the cost could explain, with or without the cache's help, has no queue, but for the steps that
   every new call waits to join.
   Of a longer wait, prefill is the cost (in whole steps, if prompts are chunked) and the rest is queue.
4. The split is unknown if the cost is: during the first calls, far beyond the sizes seen, and where waits
   have no sharp low edge and may all be noise, unless we know that one engine answers or it is overloaded.
5. A long queue is unknown too while the engine prefills many prompts side by side (side_by_side.py).

We learn from waits and steps, never from an estimate, or a wrong curve would confirm itself. constants.py
holds every number. Times are seconds on one monotonic clock.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import lru_cache
from math import inf
from struct import calcsize
from threading import Lock

from ..._text import BYTES_PER_TOKEN
from ..._types import Gap
from ..._wire.prompt import Prompt
from ..prefix_memory import Reuse
from .constants import (
    CACHE_BLOCK_TOKENS,
    CLEARLY,
    FAR,
    FIXED_TOKENS,
    KEPT_CALLS,
    MAX_SERVERS,
    MAX_VOTES,
    SAMPLE_WORDS,
    STEPS_TO_JOIN,
    TEXT_LEVELS,
    USUAL_STEP_TOKENS,
)
from .cost_curve import CostSample, Size
from .cost_fit import CostFit
from .side_by_side import SideBySide
from .step_clock import FirstTokens, StepClock


class Sender(Enum):
    """Who replied. The value is how many votes its streams need before we take them to move in step."""

    ENGINE = 0  # one that we know, whose prefill takes a steady time
    UNNAMED = 2  # one vote may be chance
    HOSTED = MAX_VOTES  # a provider's API, with many engines and front ends behind it


class _Learned:
    """All that is known of one model at one address."""

    def __init__(self, key: Hashable) -> None:
        self.lock = Lock()
        self.clock = StepClock()
        self.side_by_side = SideBySide()
        self.fits: defaultdict[Hashable, CostFit] = defaultdict(CostFit)  # one for each unit of size
        self.queues: deque[float] = deque(maxlen=KEPT_CALLS)  # of the latest calls whose steps we saw


class Watch:
    """One streamed call, as the estimator follows it."""

    def __init__(self, server: _Learned, prompt: Prompt, reuse: Reuse | None) -> None:
        """There is no `reuse` where a prompt's bytes say nothing of its tokens."""
        self.tick: Callable[[float], object] = server.clock.reads.append
        self._server = server
        self._bytes = reuse.prompt_bytes if reuse else 0
        self._new_bytes = self._bytes - reuse.repeated_bytes if reuse else 0
        self._dense_shares = _dense_shares(prompt)
        self._group: FirstTokens | None = None

    def first_token(self, *, reached_server_at: float, at: float) -> None:
        """Called as the first token arrives; `tick(arrived_at)` then follows for each later read."""
        self._wait = max(0.0, at - reached_server_at)
        with self._server.lock:
            self._group, self._steps = self._server.clock.first_token(at, self._wait)
            self._group.new_bytes += self._new_bytes

    def finish(
        self,
        *,
        ended_at: float,
        pace: float,
        input_tokens: int | None,
        cached_tokens: int | None,
        known_prefill: float | None,
        sender: Sender,
        usable: bool,
        stalls: Sequence[Gap] = (),
    ) -> float | None:
        """Return the seconds of the wait that were prefill, or None if the evidence does not say.

        `pace`: the usual gap between its tokens, or 0. `usable`: the wait held only queue and prefill.
        """
        server = self._server
        group = self._group
        if group is None:
            return None
        tokens = input_tokens if input_tokens and 0 < input_tokens < sys.maxsize else 0
        with server.lock:
            server.clock.end(group, ended_at, pace, usable)
            if stalls and usable and not server.clock.is_prefill_first:
                server.clock.find_full_step(stalls)
            if not (usable and self._wait > 0 and (tokens or self._bytes)):
                return None
            # An image's tokens cost more than text's, and tokens per byte depend on the kind of text.
            kind = not self._bytes if tokens else tuple(round(x * TEXT_LEVELS) for x in self._dense_shares)
            fit = server.fits[kind]
            size = own = self._size(tokens, cached_tokens)
            # First tokens may come together by chance, the more so while other streams run.
            votes_needed = 1 if group.others_running else 0
            if group.calls > 1 and server.clock.votes >= votes_needed:
                others = (group.new_bytes - self._new_bytes) / BYTES_PER_TOKEN
                size = Size(own.new + others, own.cached, own.repeated)
            prefill = None
            at_most = known_prefill
            if at_most is None:
                prefill, at_most = self._split(group, fit, own, size, sender)
                step = max(group.silence, self._steps.shared, server.clock.decode_step)
                if prefill and server.side_by_side.may_explain(self._steps.busy_for, prefill, step):
                    prefill = None
                    at_most = self._wait
            # Of a group, only the call that came first is sure to have waited through all of its work.
            if at_most > 0 and self._wait >= group.longest_wait:
                fit.learn(CostSample(size, at_most, pace))
            return prefill

    def _size(self, counted: int, cached: int | None) -> Size:
        if counted and cached is not None:
            cached = min(max(cached, 0), counted)
            return Size(max(1, counted - cached), cached=cached)
        # Digits and other scripts have about twice the tokens per byte.
        tokens = counted or self._bytes * (1 + sum(self._dense_shares)) / BYTES_PER_TOKEN
        new = tokens * self._new_bytes / self._bytes if self._bytes else tokens
        return Size(max(1, new), repeated=tokens - new)

    def _split(
        self, group: FirstTokens, fit: CostFit, own: Size, size: Size, sender: Sender
    ) -> tuple[float | None, float]:
        """Return the prefill and, to learn from, the most that it can have been."""
        clock, steps, wait = self._server.clock, self._steps, self._wait
        is_pause = group.silence > FAR * clock.decode_step
        is_large = own.new > FIXED_TOKENS[-1] and wait > FAR**2 * clock.decode_step
        if group.in_step and is_large and not is_pause:
            clock.count_against(group)  # no stream felt the prompt, so another worker computed it
        # Streams hardly resume with a first token by chance after so long a silence.
        is_certain = sender is Sender.ENGINE and group.silence > FAR**2 * clock.decode_step
        # An ordinary gap is a prompt's step only on an engine that has paused our streams before.
        votes_needed = max(sender.value, 0 if is_pause else 1)
        is_one_engine = clock.votes >= votes_needed or (is_certain and clock.votes >= 0)
        in_step = group.in_step and is_one_engine
        follows_others = not group.others_running and sender is not Sender.HOSTED and clock.votes >= 0
        # A call that arrived within a pause has no steps, since none of our streams had a token as it waited.
        is_in_pause = in_step or (is_one_engine and group.others_running and not steps.lengths)
        if (curve := fit.curve) and clock.is_prefill_first and is_in_pause:
            cost = curve.seconds(size if wait >= group.longest_wait else own)
            usual_step = curve.seconds(Size(USUAL_STEP_TOKENS))
            return clock.steps_in_pause(steps, wait, cost, usual_step), steps.total or wait
        if not (steps.lengths and (in_step or follows_others)):
            return self._split_by_cost(fit, size, wait, sender), wait
        prefill = at_most = steps.total
        if curve:
            if in_step and clock.votes == MAX_VOTES:
                self._server.side_by_side.observe(steps, curve.seconds(own), fit.is_sharp)
            prefill = clock.own_steps(
                steps, curve.seconds(own), curve.seconds(size), wait >= group.longest_wait
            )
        if not in_step:
            return self._split_by_cost(fit, size, prefill, sender), at_most
        self._server.queues.append(wait - prefill)
        return prefill, at_most

    def _split_by_cost(self, fit: CostFit, size: Size, bound: float, sender: Sender) -> float | None:
        """Prefill took at most `bound`. Before that, the engine was seen at other calls."""
        clock = self._server.clock
        curve = fit.curve
        one_engine = sender is Sender.ENGINE or clock.votes == MAX_VOTES
        # A provider's waits are so noisy that a few may agree, or be long, by chance.
        many_engines = not one_engine and (sender is Sender.HOSTED or clock.votes < 0)
        is_sharp = fit.sharpness >= KEPT_CALLS if many_engines else fit.is_sharp
        is_overloaded = fit.queued_in_a_row >= KEPT_CALLS and not many_engines
        if_in_doubt = bound if one_engine and bound < self._wait else None
        if not (curve and (is_sharp or one_engine or is_overloaded)) or fit.is_too_large(curve, size):
            return if_in_doubt

        cost = curve.seconds(size)
        uncached = curve.seconds(size, missed=inf) if size.repeated else cost
        if max(cost * FAR, bound / CLEARLY) < uncached < bound * CLEARLY and not is_overloaded:
            return bound  # just what it takes if the cache has lost its prefix
        last_block = CACHE_BLOCK_TOKENS if size.new > 1 else 0  # before new text, it may not have been cached
        if bound > cost * CLEARLY and bound > fit.most(curve, size, missed=last_block) * CLEARLY:
            return clock.unseen_steps(cost, bound)
        if not (is_sharp or (one_engine and fit.scatter < inf)):
            return if_in_doubt
        joining = min(min(self._server.queues, default=0.0), STEPS_TO_JOIN * clock.decode_step)
        return min(bound, max(cost, self._wait - joining))


class Estimator:
    """Follows the most recently used servers and models. Safe across threads."""

    def __init__(self) -> None:
        self._learned_of = lru_cache(MAX_SERVERS)(_Learned)

    def watch(self, key: Hashable, prompt: Prompt, reuse: Reuse | None, replica: str | None = None) -> Watch:
        return Watch(self._learned_of((key, replica)), prompt, reuse)


def _dense_shares(prompt: Prompt) -> tuple[float, float]:
    """The shares of a prompt's bytes that are digits and that are not ASCII, from an even sample."""
    text = memoryview(max(prompt.values(), key=len, default=b""))
    word = calcsize("Q")
    words = text[: len(text) - len(text) % word].cast("Q")  # far quicker to pick than single bytes
    sample = words[:: len(words) // SAMPLE_WORDS + 1].tobytes() or b" "
    not_digits = sample.translate(None, b"0123456789")
    in_ascii = sample.decode("ascii", "ignore")
    return 1 - len(not_digits) / len(sample), 1 - len(in_ascii) / len(sample)
