"""Divide each moment of waiting on one server among the calls that occupied the server then.

A waiting call loses a second every second, however many others wait. Each moment goes:

- for a call in the queue, to every running call alike while all slots are taken; else to the calls in
  prefill, since a prefill holds up the next step; else to the running calls alike;
- for a stalled stream, to the calls in prefill, else to those that may be (their time is unsplit).

Comparing every wait with every call would take quadratic time under overload. Instead each kind of
occupant gets a clock that runs at the share that one such call is due, and on that clock the time that a
call is due for a wait is simply the overlap of the two.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _names as names

Array = NDArray[Any]
QUEUED, STALLED = "queued", "stalled"
_SETTLING_US = 10_000  # after a call leaves the queue, by when the one that it replaced has been seen to end


class Intervals(NamedTuple):
    call: Array  # whose each interval is, as a position among the server's calls
    start: Array
    end: Array

    def where(self, keep: Array) -> "Intervals":
        return Intervals(self.call[keep], self.start[keep], self.end[keep])


class Contention(NamedTuple):
    """One kind of wait and one kind of occupant, both on the clock that belongs to the pair."""

    wait_kind: str
    occupant_kind: str
    waits: Intervals
    occupants: Intervals


def overlap(each: Intervals, others: Intervals) -> Array:
    """For each interval, the sum of its overlaps with all of `others`."""
    if not len(others.call):
        return np.zeros(len(each.call))
    knots = np.concatenate([others.start, others.end])
    order = np.argsort(knots, kind="stable")
    knots = knots[order]
    open_count = np.cumsum(np.where(order < len(others.call), 1, -1))[:-1]
    covered = np.concatenate([[0], np.cumsum(open_count * np.diff(knots))])
    seconds: Array = np.interp(each.end, knots, covered) - np.interp(each.start, knots, covered)
    return seconds


def contend(every: Mapping[str, Intervals]) -> list[Contention]:
    """Takes the intervals of each kind of wait and of occupant, in microseconds. Gives them in seconds."""
    edges_us = np.sort(np.concatenate([edge for part in every.values() for edge in (part.start, part.end)]))
    edges_us = edges_us[np.diff(edges_us, prepend=-1) > 0]  # several times as fast as np.unique
    at_edges = {
        kind: Intervals(part.call, np.searchsorted(edges_us, part.start), np.searchsorted(edges_us, part.end))
        for kind, part in every.items()
    }
    widths = np.diff(edges_us) / 1e6

    def count(kind: str) -> Array:
        opened, closed = (np.bincount(edge, minlength=len(edges_us)) for edge in at_edges[kind][1:])
        return np.cumsum(opened - closed, dtype=np.int32)[:-1]

    prefilling, unsplit = count(names.PREFILL), count(names.UNSPLIT)
    running = prefilling + unsplit + count(names.DECODE)
    queued = every[QUEUED]
    joined = np.pad(running, (0, 1))[np.searchsorted(edges_us, queued.end + _SETTLING_US, "right") - 1]
    slots = _slot_count(running, prefilling, count(QUEUED) * widths, joined, queued.end - queued.start)
    shared = (prefilling == 0) | (running >= slots)
    sharers = {
        (QUEUED, names.PREFILL): np.where(shared, running, prefilling),
        (QUEUED, names.DECODE): running * shared,
        (QUEUED, names.UNSPLIT): running * shared,
        (STALLED, names.PREFILL): prefilling,
        (STALLED, names.UNSPLIT): unsplit * (prefilling == 0),
    }
    contentions = []
    for pair, among in sharers.items():
        clock = np.concatenate([[0], np.cumsum(widths * (among > 0) / np.maximum(among, 1))])
        parts = [at_edges[kind] for kind in pair]
        if all(len(part.call) for part in parts):
            wait, occupant = (Intervals(part.call, clock[part.start], clock[part.end]) for part in parts)
            contentions.append(Contention(*pair, wait, occupant))
    return contentions


def _slot_count(
    running: Array, prefilling: Array, waited_seconds: Array, joined: Array, join_waits: Array
) -> float:
    """How many calls fill the server, or infinity if nothing shows it to have been full.

    The first three arrays are by stretch of time. The last two are by call that left the queue: how many
    were running just after, and how long it had waited.
    """
    by_running = np.bincount(running, waited_seconds, minlength=2)[1:]
    explained_seconds = by_running.sum()
    # With some slack, as the client may see one call end a little after the next has begun.
    ceiling = 1 + int(np.searchsorted(np.cumsum(by_running), 0.9 * explained_seconds))
    at_ceiling = running >= 0.97 * ceiling
    # Either calls kept waiting at the ceiling with no prefill to wait for...
    waited_for_nothing_else = waited_seconds[at_ceiling & (prefilling == 0)].sum() > 0.1 * explained_seconds
    # ...or most waiting was there, and calls got in only as others left.
    one_in_one_out = (
        waited_seconds[at_ceiling].sum() > 0.6 * explained_seconds
        and join_waits[joined <= 1.03 * ceiling].sum() > 0.8 * join_waits.sum()
    )
    return 0.97 * ceiling if waited_for_nothing_else or one_in_one_out else np.inf
