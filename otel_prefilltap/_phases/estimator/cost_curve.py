"""The cost of prefill against prompt size, found as the low edge of the waits.

Queueing only ever adds, so calls that did not queue gather on a curve with nothing below it. Noise, such as a
provider's, has no such sharp edge.
"""

from bisect import bisect
from collections.abc import Iterable, Sequence
from math import exp, inf, log, log2
from operator import itemgetter

import msgspec

from .constants import (
    ATTENTION,
    CACHE_BLOCK_TOKENS,
    FAR,
    FIXED_TOKENS,
    MIN_CALLS,
    NOISE,
    QUEUE_PENALTY,
    UNUSUAL_PENALTY,
)

_LOG_NOISE, _LOG_FAR = log(NOISE), log(FAR)
_MIN_ATTENTION = min(filter(None, ATTENTION))  # but for none at all
_Point = tuple[float, float, float]  # a sample's `Size.work` and seconds


class Size(msgspec.Struct, gc=False):
    """A prompt in tokens."""

    new: float
    cached: float = 0.0  # as the server reported
    repeated: float = 0.0  # sent before, so cached if this server has a prefix cache

    def work(self, recomputed: float) -> tuple[float, float]:
        """The tokens to compute, with that many of the repeated ones; and twice the pairs in attention."""
        new = self.new + min(self.repeated, recomputed) if self.repeated else self.new
        return new, new * (2 * (self.new + self.cached + self.repeated) - new)


class CostSample(msgspec.Struct, gc=False):
    size: Size
    seconds: float  # the most that its prefill can have taken
    pace: float  # the usual gap between its tokens, or 0


class Curve(msgspec.Struct, gc=False):
    fixed_tokens: float = FIXED_TOKENS[0]
    attention: float = ATTENTION[0]  # what a token costs more for each one that it attends to
    recomputed: float = 0  # tokens of a repeated prefix that the server computes again
    seconds_per_token: float = 1.0

    def tokens(self, size: Size) -> float:
        return size.new + min(size.repeated, self.recomputed)

    def seconds(self, size: Size, missed: float = 0.0) -> float:
        """`missed`: that many more of the repeated tokens turn out not to be cached."""
        new, pairs = size.work(self.recomputed + missed)
        return self.seconds_per_token * (self.fixed_tokens + new + self.attention * pairs)

    def steepest(self, known: float, tokens: float) -> float:
        """How many times this curve's value at `tokens` any other can reach, if they meet at `known`."""
        # Towards larger prompts, that is one with no fixed cost and the most attention; else a level one.
        other = Curve(fixed_tokens=0, attention=ATTENTION[-1])
        growth = max(1.0, other.seconds(Size(tokens)) / other.seconds(Size(known)))
        return growth * self.seconds(Size(known)) / self.seconds(Size(tokens))


def improve(curve: Curve, samples: Sequence[CostSample]) -> tuple[Curve, list[float]]:
    """Vary each parameter once, in turn. Return the best curve, and log(seconds / curve) of each sample."""
    if any(sample.size.repeated for sample in samples):
        shapes = [(curve.fixed_tokens, curve.attention)]
        caches = (0, CACHE_BLOCK_TOKENS / 2, inf)  # of single tokens; of blocks, missing half of one; none
        _, curve = max((_best(_points(samples, each), shapes, each) for each in caches), key=itemgetter(0))
    points = _points(samples, curve.recomputed)
    # Beside a coarse grid, try the value that would put the latest sample on the curve.
    excess = (samples[-1].seconds - curve.seconds(samples[-1].size)) / curve.seconds_per_token
    values = _to_try(curve.fixed_tokens, excess, FIXED_TOKENS)
    _, curve = _best(points, [(fixed, curve.attention) for fixed in values], curve.recomputed)
    values = _to_try(curve.attention, excess / points[-1][1], ATTENTION)
    _, curve = _best(points, [(curve.fixed_tokens, each) for each in values], curve.recomputed)
    return curve, [log(sample.seconds / curve.seconds(sample.size)) for sample in samples]


def agreement(distance: float) -> float:
    """How much a call speaks for a sharp edge, given log(seconds / curve).

    One just above counts half against, being as likely noise as a short queue. One far above plainly queued.
    """
    if distance > _LOG_NOISE:
        return -1 / 2 if distance < _LOG_FAR else 0
    return -1 if distance < -_LOG_NOISE else 1 - abs(distance) / _LOG_NOISE


def _points(samples: Sequence[CostSample], recomputed: float) -> list[_Point]:
    return [(*sample.size.work(recomputed), sample.seconds) for sample in samples]


def _to_try(value: float, step: float, grid: Sequence[float]) -> set[float]:
    return {*grid, value, min(max(value + step, 0.0), grid[-1])}


def _best(
    points: list[_Point], shapes: Iterable[tuple[float, float]], recomputed: float
) -> tuple[float, Curve]:
    """Scale each pair of fixed tokens and attention to the low edge. Return the best score and its curve."""
    best_score = -inf
    best = Curve()
    for fixed, attention in shapes:
        logs = sorted([log(seconds / (fixed + new + attention * pairs)) for new, pairs, seconds in points])
        # A few calls may be below the edge, as when another process had put their prompts in the cache.
        score, edge = max(_low_edge(logs, 0), _low_edge(logs, len(logs) // MIN_CALLS))
        # Penalise an unusual shape, and having no prefix cache: with few samples they overfit.
        doublings = log2((1 + attention / _MIN_ATTENTION) * max(1, fixed / FIXED_TOKENS[0]))
        no_cache = MIN_CALLS if recomputed == inf else 0  # as unlikely as that many doublings
        score -= UNUSUAL_PENALTY * (doublings + no_cache)
        if score > best_score:
            best_score = score
            best = Curve(fixed, attention, recomputed, exp(edge))
    return best_score, best


def _low_edge(logs: list[float], lowest: int) -> tuple[float, float]:
    """Score the edge that begins at that index: up to 1 for a call on it, and -1 for one below it."""
    highest = bisect(logs, logs[lowest] + 2 * _LOG_NOISE) - 1  # noise goes both ways from the edge
    middle = (lowest + highest) // 2
    edge = logs[middle]
    below = bisect(logs, edge - _LOG_NOISE)
    above = bisect(logs, edge + _LOG_NOISE)
    on_edge = above - below
    # The sum of their distances from it. Sums of slices are much quicker than a loop.
    misfit = sum(logs[middle:above]) - sum(logs[below:middle]) - edge * ((above - middle) - (middle - below))
    # A call that waited FAR**2 times the curve surely queued, and counts the same however long it did.
    cap = 2 * _LOG_FAR
    far = bisect(logs, edge + cap)
    queueing = sum(logs[above:far]) - edge * (far - above) + cap * (len(logs) - far)
    return on_edge - below - misfit / _LOG_NOISE - QUEUE_PENALTY * queueing, edge
