"""Sums over many intervals of time at once, without comparing each with every other."""

from typing import NamedTuple

import numpy as np

from ..._engine import Array


class Intervals(NamedTuple):
    call: Array  # whose each interval is, as a position among an engine's calls
    start: Array
    end: Array
    weight: Array

    @classmethod
    def of_calls(cls, start: Array, end: Array, weight: Array | float = 1.0) -> "Intervals":
        """One interval for each call, less those that are empty."""
        every = cls(np.arange(len(start), dtype=np.int32), start, end, np.full(len(start), weight, float))
        return every.where((end > start) & (every.weight > 0))

    def where(self, keep: Array | slice) -> "Intervals":
        return Intervals(*(column[keep] for column in self))


class Stretches:
    """Time cut at every start and end of some intervals, so that nothing changes within a stretch."""

    def __init__(self, *parts: Intervals) -> None:
        edges = np.sort(np.concatenate([[0.0], *(edge for part in parts for edge in (part.start, part.end))]))
        self.edges = edges[np.diff(edges, prepend=-np.inf) > 0]  # several times as fast as np.unique
        self.seconds = np.diff(self.edges)

    def total(self, part: Intervals, weight: Array | None = None) -> Array:
        """For each stretch, how many of these intervals cover it, or the sum of their `weight`."""
        opened, closed = (
            np.bincount(np.searchsorted(self.edges, edge), weight, len(self.edges))
            for edge in (part.start, part.end)
        )
        return np.cumsum(opened - closed)[:-1]

    def seconds_in(self, marked: Array, part: Intervals, calls: int) -> Array:
        """For each call, how long its intervals lie in the marked stretches."""
        inside = self.on_clock(marked, part)
        return np.bincount(inside.call, inside.end - inside.start, calls)

    def on_clock(self, speed: Array, part: Intervals) -> Intervals:
        """The intervals as read on a clock that runs at `speed` in each stretch, less those left empty."""
        clock = np.concatenate([[0], np.cumsum(self.seconds * speed)])
        start, end = (np.interp(edge, self.edges, clock) for edge in (part.start, part.end))
        return part._replace(start=start, end=end).where(end > start)


def overlap(each: Intervals, others: Intervals) -> Array:
    """For each interval, the sum of its overlaps with all of `others`, each times both weights."""
    if not len(others.call):
        return np.zeros(len(each.call))
    knots = np.concatenate([others.start, others.end])
    order = np.argsort(knots, kind="stable")
    knots = knots[order]
    open_weight = np.cumsum(np.concatenate([others.weight, -others.weight])[order])[:-1]
    covered = np.concatenate([[0], np.cumsum(open_weight * np.diff(knots))])
    seconds: Array = np.interp(each.end, knots, covered) - np.interp(each.start, knots, covered)
    return seconds * each.weight
