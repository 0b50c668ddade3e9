"""Sums over many intervals of time at once, without comparing each with every other."""

from dataclasses import dataclass, replace

import numpy as np

from .._engine.arrays import Array, running_total
from .._engine.calls import Columns


@dataclass
class Intervals(Columns):
    call: Array  # whose each interval is, as a position among an engine's calls
    start: Array
    end: Array
    weight: Array

    @classmethod
    def of_calls(cls, start: Array, end: Array, weight: Array | float = 1.0) -> "Intervals":
        """One interval for each call, less those that are empty."""
        every = cls(np.arange(len(start), dtype=np.int32), start, end, np.full(len(start), weight, float))
        return every[(end > start) & (every.weight > 0)]


class Stretches:
    """Time cut at some moments, so that nothing changes within a stretch.

    The intervals that its methods take begin and end at `places`, which are positions in `edges`.
    """

    def __init__(self, *moments: Array) -> None:
        self.edges, places = np.unique(np.concatenate(moments), return_inverse=True)
        self.places = np.split(places.astype(np.int32), np.cumsum(list(map(len, moments[:-1]))))
        self.seconds = np.diff(self.edges)

    def total(self, part: Intervals, weight: Array | None = None) -> Array:
        """For each stretch, how many of these intervals cover it, or the sum of their `weight`."""
        opened, closed = (np.bincount(place, weight, len(self.edges)) for place in (part.start, part.end))
        return np.cumsum(opened - closed)[:-1]

    def clock(self, speed: Array | bool) -> Array:
        """What a clock that runs at `speed` in each stretch shows at each edge."""
        return running_total(self.seconds * speed)

    def on_clock(self, speed: Array | bool, *parts: Intervals) -> list[Intervals]:
        """The intervals as read on such a clock, less those left empty."""
        clock = self.clock(speed)
        read = (replace(part, start=clock[part.start], end=clock[part.end]) for part in parts)
        return [part[part.end > part.start] for part in read]


def overlap(each: Intervals, others: Intervals) -> Array:
    """For each interval, the sum of its overlaps with all of `others`, each times both weights."""
    if not others:
        return np.zeros(len(each))
    stretches = Stretches(others.start, others.end)
    start, end = stretches.places
    covered = stretches.clock(stretches.total(replace(others, start=start, end=end), others.weight))
    before, after = np.interp([each.start, each.end], stretches.edges, covered)
    return np.asarray((after - before) * each.weight)
