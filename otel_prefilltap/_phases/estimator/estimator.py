"""Split the wait for a first token into queue and prefill, on a server that reports neither.

`docs/accuracy.md` has the method and its limits. Times are seconds on one monotonic clock.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from threading import Lock
from zlib import crc32

from .chunking import Chunking
from .cost_curve import NEAR, Sample, Size
from .cost_fit import CostFit
from .prefix_memory import PrefixMemory
from .step_clock import Batch, StepClock

_MOST_SERVERS = 128
_USUAL_BYTES_PER_TOKEN = 4.0
_YOUNG_CALLS = 32
_LEAST_OF_EXPECTED = 0.78  # a fit is seldom further off than this
_SHORTEST_BELIEVED = 0.4  # of the expected prefill; shorter steps are taken for chance
_CACHE_BLOCK_TOKENS = 128  # engines cache whole blocks only, of up to about this size


class Sender(Enum):
    """Who replied. The value is how many votes its streams need before we take them to move in step."""

    ENGINE = 1  # one that we know, whose prefill takes a steady time
    UNNAMED = 2
    HOSTED = 5  # a provider's API, with many engines and front ends behind it


class _Server:
    """All that is known of one model at one address."""

    def __init__(self, key: Hashable) -> None:
        self.lock = Lock()
        self.seed = crc32(repr(key).encode())
        self.clock = StepClock()
        self.chunking = Chunking()
        self.text_fit = CostFit()
        self.media_fit = CostFit()  # an image's tokens cost more than text's
        self._counted_bytes = self._counted_tokens = 0.0
        self._token_scale = 1.0
        self._tokens_per_byte = 1 / _USUAL_BYTES_PER_TOKEN

    def size_from_bytes(self, total: int, repeated: int) -> Size:
        return Size(
            max(1.0, (total - repeated) * self._tokens_per_byte), 0.0, repeated * self._tokens_per_byte
        )

    def size_from_usage(self, tokens: int, cached: int | None, repeated_share: float) -> Size:
        total = tokens * self._token_scale
        if cached is None:
            return Size(max(1.0, total * (1 - repeated_share)), 0.0, total * repeated_share)
        reported = min(max(cached, 0), tokens) * self._token_scale
        return Size(max(1.0, total - reported), reported, 0.0)

    def count_tokens(self, prompt_bytes: int, tokens: int) -> None:
        if not self._counted_bytes and self.text_fit.calls:
            # Keep the unit in which the calls without usage were learned.
            self._token_scale = prompt_bytes * self._tokens_per_byte / tokens
        self._counted_bytes = 0.98 * self._counted_bytes + prompt_bytes
        self._counted_tokens = 0.98 * self._counted_tokens + tokens * self._token_scale
        self._tokens_per_byte = self._counted_tokens / self._counted_bytes


class Watch:
    """One streamed call, as the estimator follows it."""

    def __init__(self, server: _Server, prompt_bytes: int, repeated_bytes: int, media: bool) -> None:
        self.tick: Callable[[float], object] = server.clock.ticks.append
        self._server = server
        self._fit = server.media_fit if media else server.text_fit
        self._prompt_bytes = 0 if media else prompt_bytes
        self._repeated_bytes = repeated_bytes
        self._batch: Batch | None = None

    def first_token(self, *, reached_server_at: float, at: float) -> None:
        """Called as the first token arrives; `tick(arrived_at)` then follows for each later read."""
        server = self._server
        self._wait = max(0.0, at - reached_server_at)
        with server.lock:
            self._guess = server.size_from_bytes(self._prompt_bytes, self._repeated_bytes)
            self._batch, self._steps = server.clock.first_token(
                at, self._wait, self._guess.new + self._guess.repeated
            )
            self._batch.new_tokens += self._guess.new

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
    ) -> float | None:
        """Return the seconds of the wait that were prefill, or None if the evidence does not say.

        `pace`: the usual gap between its tokens, or 0. `usable`: the wait held only queue and prefill.
        """
        server, batch = self._server, self._batch
        if batch is None:
            return None
        with server.lock:
            server.clock.end(batch, ended_at, pace if usable else 0.0)
            size = self._size(input_tokens, cached_tokens) if usable and self._wait > 0 else None
            if size is None:
                return None
            batch.new_tokens += size.new - self._guess.new
            # Among streams that do not move in step, first tokens come together by chance.
            is_one_step = server.clock.lockstep >= bool(batch.others_running) and not server.chunking.budget
            if batch.calls > 1 and is_one_step:
                size = Size(batch.new_tokens, size.cached, size.repeated)
            if known_prefill is None:
                prefill, sample = self._split(batch, size, sender)
            else:
                prefill, sample = None, Sample(size, known_prefill, seen=True)
            # Of a batch, only the call that came first is sure to have waited through all of its work.
            if sample.seconds > 0 and self._wait >= batch.longest_wait:
                self._fit.learn(sample)
            return prefill

    def _size(self, tokens: int | None, cached: int | None) -> Size | None:
        if tokens is None or not 0 < tokens < 1 << 32:
            return self._guess if self._prompt_bytes else None
        if not self._prompt_bytes:
            return self._server.size_from_usage(tokens, cached, 0.0)
        self._server.count_tokens(self._prompt_bytes, tokens)
        return self._server.size_from_usage(tokens, cached, self._repeated_bytes / self._prompt_bytes)

    def _split(self, batch: Batch, size: Size, sender: Sender) -> tuple[float | None, Sample]:
        """Also return what to learn. That owes nothing to the fit, or a wrong fit would confirm itself."""
        fit, wait, steps, clock = self._fit, self._wait, self._steps, self._server.clock
        expected = fit.curve.seconds(size) if fit.calls else wait
        votes_needed = sender.value if batch.others_running or sender is Sender.HOSTED else 0
        if not steps.lengths or clock.lockstep < votes_needed:
            return self._split_by_fit(size, expected, wait, sender), Sample(size, wait, seen=False)

        if batch.in_step:
            prefill = self._split_by_steps(batch, size, expected)
            if prefill > _SHORTEST_BELIEVED * expected or not fit.trusted:
                return prefill, Sample(size, max(prefill, steps.total), seen=True)

        # No stream ran through the prefill, so the last read before it may be from well before it began.
        believed = steps.total > _SHORTEST_BELIEVED * expected or not fit.trusted
        bound = steps.total if believed and not self._server.chunking.budget else wait
        room = steps.nearest(expected)
        room = room if room > expected / NEAR**2 else bound
        return self._split_by_fit(size, expected, room, sender), Sample(size, bound, seen=False)

    def _split_by_steps(self, batch: Batch, size: Size, expected: float) -> float:
        fit, steps, chunking = self._fit, self._steps, self._server.chunking
        tokens = fit.curve.computed_tokens(size if batch.calls == 1 else self._guess)
        is_first = self._wait >= batch.longest_wait
        if is_first:
            own_share = tokens / fit.curve.computed_tokens(size)
            chunking.learn(steps, tokens, expected * own_share, sure=fit.trusted)
        if not chunking.budget:
            # A prompt too long for its last step began in an earlier one, however much else that held.
            return steps.at_least(_LEAST_OF_EXPECTED * expected)
        full_step = fit.curve.seconds(Size(chunking.budget)) if fit.calls else 0.0
        return min(self._wait, chunking.prefill(steps, tokens, expected, full_step, is_first=is_first))

    def _split_by_fit(self, size: Size, expected: float, room: float, sender: Sender) -> float | None:
        """`room` is the end of the wait, after the last sign that the engine was at another call."""
        fit, queued, is_engine = self._fit, room < self._wait, sender is Sender.ENGINE
        if not fit.calls:
            return room if queued and is_engine else None
        margin = self._margin(sender)
        if margin is None:
            return None

        likely, most = expected * NEAR**2, fit.ceiling(size, expected)
        could_be_a_miss = False
        if size.repeated and not fit.overloaded:
            last_block = min(_CACHE_BLOCK_TOKENS, 5 * size.new)
            likely = max(likely, fit.curve.seconds(size.missing(last_block)) * NEAR)
            could_be_a_miss = room / NEAR < fit.curve.seconds(size.missing(size.repeated)) < room * NEAR
        if room < likely:  # no more queue, rather than the fit's noise
            return room if queued or fit.trusted else None
        if room < most * margin or could_be_a_miss:
            return room if queued and (is_engine or fit.trusted) else None
        return expected

    def _margin(self, sender: Sender) -> float | None:
        """By what factor a wait must pass the most that its prefill could take. None: it may all be noise."""
        fit, saw_others = self._fit, bool(self._steps.lengths) and self._server.clock.lockstep >= 0
        if sender is Sender.HOSTED:
            return 1.5 if fit.solid else None
        if fit.trusted:
            return 1.0 if fit.solid or fit.long_overloaded or sender is Sender.ENGINE or saw_others else 2.6
        if sender is Sender.ENGINE:
            return 1.5 if fit.calls <= _YOUNG_CALLS and fit.evidence > -1 else 6.0
        if fit.calls > _YOUNG_CALLS:
            return None
        if saw_others:
            return 2.0 if fit.evidence > 0 else None
        return 8.0 if fit.evidence > 0.4 * fit.calls else None


class Estimator:
    """Follows the most recently used servers and models. Safe across threads."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._servers: OrderedDict[Hashable, _Server] = OrderedDict()
        self._prefixes = PrefixMemory()

    def watch(self, key: Hashable, prompt: Sequence[memoryview], *, media: bool) -> Watch:
        with self._lock:
            server = self._servers.get(key)
            if server is None:
                server = self._servers[key] = _Server(key)
                if len(self._servers) > _MOST_SERVERS:
                    self._servers.popitem(last=False)
            self._servers.move_to_end(key)
        repeated_bytes = 0 if media else self._prefixes.remember(server.seed, prompt)
        return Watch(server, sum(map(len, prompt)), repeated_bytes, media)
