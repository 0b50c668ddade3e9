"""The cost of prefill against prompt size, found as the sharp low edge of the waits.

Queueing only ever adds, so calls that did not queue pile up on a curve with nothing below it. Noise has no
such edge. Every threshold here is a ratio, so the speed of the engine does not matter.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from math import inf, log2
from operator import itemgetter

import msgspec

TIGHT = 1.05
NEAR = 1.16  # within this factor of the curve, a call is on it
FAR = 1.8  # beyond this factor a call plainly queued, which says nothing against the curve

_USUAL_FIXED_TOKENS = 18
_FIXED_TOKENS = (0, 8, 18, 40, 100, 250, 700, 2000)
_ATTENTION = (0.0, 1 / 50_000, 1 / 16_000, 1 / 5000, 1 / 2200, 1 / 1000)
_RECOMPUTED_TOKENS = (0, 64, inf)  # a cache of tokens, one of large blocks, and none

_merit = itemgetter(0)


class Size(msgspec.Struct, gc=False):
    """A prompt in tokens."""

    new: float
    cached: float = 0.0  # as the server reported
    repeated: float = 0.0  # sent before, so cached if this server has a prefix cache

    def missing(self, tokens: float) -> Size:
        """The same prompt if this many of its repeated tokens turn out not to be cached."""
        tokens = min(tokens, self.repeated)
        return Size(self.new + tokens, self.cached, self.repeated - tokens)


class Sample(msgspec.Struct, gc=False):
    size: Size
    seconds: float  # the most that its prefill can have taken
    seen: bool  # they were reported, or were steps that we saw, and so hold no queue


class Curve(msgspec.Struct, gc=False):
    seconds_per_token: float = 1.0
    fixed_tokens: float = _USUAL_FIXED_TOKENS  # what an empty prompt costs
    attention: float = 0.0  # what a token costs more for each one that it attends to
    recomputed_tokens: float = 0  # of a repeated prefix

    def computed_tokens(self, size: Size) -> float:
        return size.new + min(size.repeated, self.recomputed_tokens)

    def seconds(self, size: Size) -> float:
        new, pairs = _work(size, self.recomputed_tokens)
        return self.seconds_per_token * (self.fixed_tokens + new + self.attention * pairs)


def refine(curve: Curve, samples: Sequence[Sample]) -> tuple[Curve, float]:
    """Return a curve that fits better, and the evidence for it. Each parameter is varied once, in turn."""
    # The present shape may be bent to suit the wrong kind of cache, so each kind also gets the usual one.
    shapes = {(curve.fixed_tokens, curve.attention), (_USUAL_FIXED_TOKENS, 0.0)}
    caches = _RECOMPUTED_TOKENS if any(sample.size.repeated for sample in samples) else (0,)
    _, evidence, curve = max((fit for cache in caches for fit in _fits(samples, cache, shapes)), key=_merit)
    if len(samples) > 1:
        cache = curve.recomputed_tokens
        _, pairs = _work(samples[-1].size, cache)
        # Beside a coarse grid, try the value that would put the latest call on the curve.
        excess = (samples[-1].seconds - curve.seconds(samples[-1].size)) / curve.seconds_per_token
        varied = [(fixed, curve.attention) for fixed in _around(curve.fixed_tokens, excess, _FIXED_TOKENS)]
        _, _, curve = max(_fits(samples, cache, varied), key=_merit)
        varied = [(curve.fixed_tokens, each) for each in _around(curve.attention, excess / pairs, _ATTENTION)]
        _, evidence, curve = max(_fits(samples, cache, varied), key=_merit)
    return curve, evidence


def _around(value: float, step: float, grid: Sequence[float]) -> set[float]:
    return {value, min(max(value + step, 0.0), grid[-1]), *grid}


def _fits(
    samples: Sequence[Sample], recomputed_tokens: float, shapes: Iterable[tuple[float, float]]
) -> Iterator[tuple[float, float, Curve]]:
    """The merit, evidence and curve for each pair of fixed tokens and attention."""
    points = [(*_work(sample.size, recomputed_tokens), sample.seconds) for sample in samples]
    seen = [sample.seen for sample in samples]
    for fixed, attention in shapes:
        ratios = [seconds / (fixed + new + attention * pairs) for new, pairs, seconds in points]
        seen_ratios = sorted(compress(ratios, seen))
        ratios.sort()
        edge, evidence = low_edge(ratios)
        evidence -= 0.6 * (len(seen_ratios) - bisect(seen_ratios, edge * FAR))  # these did not queue
        # Of two shapes with like edges, the better leaves less to be called queue, and is the more usual.
        explained = bisect(ratios, edge * FAR) + bisect(ratios, edge * FAR**2)
        oddness = 0.1 * log2(1 + attention * 64_000) + 0.05 * abs(log2((fixed + 8) / 26))
        oddness += 0.5 * (recomputed_tokens == inf)
        merit = evidence + 0.3 * explained - oddness
        # Some odd shape suits any few calls, so it proves less.
        yield merit, evidence - 2 * oddness, Curve(edge, fixed, attention, recomputed_tokens)


def low_edge(ratios: Sequence[float]) -> tuple[float, float]:
    """Return where sorted ratios pile up at their low end, and how strongly."""
    # A few calls may be lucky, as when another process had put their prompts in the cache.
    count = len(ratios)
    lowest = _edge_from(ratios, count // 10)
    higher = (count + 1) // 4
    if ratios[higher] < lowest[0] * NEAR:
        return lowest
    return max(lowest, _edge_from(ratios, higher), key=itemgetter(1))


def _edge_from(ratios: Sequence[float], first: int) -> tuple[float, float]:
    """The weights are rough log-likelihood ratios of an edge with a queue above it against broad noise."""
    count = len(ratios)
    edge = ratios[(first + bisect(ratios, ratios[first] * NEAR * TIGHT) - 1) // 2]
    below = bisect(ratios, edge / NEAR)
    not_above = bisect(ratios, edge * NEAR)
    tight = bisect(ratios, edge * TIGHT) - bisect(ratios, edge / TIGHT)
    blurred = bisect(ratios, edge * FAR) - not_above
    return edge, 0.6 * (not_above - below) + 0.7 * tight - 0.6 * blurred - 1.5 * below - 0.05 * count


def _work(size: Size, recomputed_tokens: float) -> tuple[float, float]:
    """The tokens to compute, and twice the pairs of tokens that attention compares."""
    new = size.new + min(size.repeated, recomputed_tokens)
    return new, new * (2 * (size.new + size.cached + size.repeated) - new)
