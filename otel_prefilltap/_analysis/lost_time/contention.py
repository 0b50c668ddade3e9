"""Divide the time that each call lost on one engine among the calls that were in its way.

A call loses time in the queue, in a prefill that shares its steps with other prompts, in stalls, and in steps
that other calls make longer.

- A moment goes to the prompts that the engine was working on, by their cost. They can claim only as much
  time as their work takes, so a short prompt is never charged for a long one that the traces do not show.
- If the engine was full and its streams were moving, a moment in the queue goes to the calls that held it.
- A wait counts only if waits follow load: those that come at random are behind nobody.
- A stall counts only if the engine's other streams paused too.
- Slower steps go to the prompts in them, and then to the other streams. That too must follow load, unless a
  model of the engine reproduces the calls.

Comparing every wait with every call would take quadratic time under overload. So each second of a wait is
shared among the calls then in its way, and we add up the share per call once, as a running total. We call
that a clock. On it, what one call cost another is simply the overlap of the two.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._engine.arrays import TINY, Array
from ..._engine.fitting.fit import MIN_CALLS
from ..engines.table import CLEARLY_MORE, Stalls
from ..intervals import Intervals, Stretches, overlap
from .capacity import when_full
from .visits import AFTER, BEFORE, Visits

# The kinds of wait behind other calls: how a finding says each, and its name in `remedies.py`.
WAITS = (
    ("for a free slot", "slots"),
    ("behind other calls' prompts", "prefill_wait"),
    ("in stalls behind other calls' prompts", "stalls"),
    ("in steps that other streams made longer", "replica"),
)
SLOTS, PROMPTS, STALLS, STREAMS = range(len(WAITS))
_PART = (BEFORE, BEFORE, AFTER, AFTER)  # of a call, in which each kind of wait lies
_MIN_CORRELATION = 0.6  # between the streams' paces and their load, for the one to follow the other
_RANDOM_CORRELATION = 0.2  # chance gives less, from 100 calls on; a queue gives far more


class Obstruction(NamedTuple):
    """One kind of wait and the calls that can cause it, both on the clock that belongs to the pair."""

    kind: int
    waits: Intervals
    obstacles: Intervals
    own: Array | float = 0.0  # of each wait's overlap, the part that is with the waiting call itself


class Contention:
    """Seconds have a row for BEFORE and one for AFTER. In a sample they are those behind the calls seen."""

    def __init__(self, visits: Visits, every_stall: Stalls, *, is_sample: bool, is_modelled: bool) -> None:
        self._size = len(visits)
        stalls = every_stall.of(visits)
        self.stretches = stretches = Stretches(
            visits.at, visits.began, visits.first_token, visits.ended, stalls.start, stalls.end
        )
        arrived, began, first_token, ended, stalled_at, resumed_at = stretches.places
        prefill = visits.first_token - visits.began
        self.queued = Intervals.of_calls(arrived, began, visits.is_streamed)
        work = Intervals.of_calls(began, first_token, visits.alone / prefill.clip(TINY))
        decoding = Intervals.of_calls(first_token, ended, visits.is_streamed)
        stalls = replace(stalls, start=stalled_at, end=resumed_at)[visits.stall_count[stalls.call] > 0]

        # `busy` is the share of each stretch that the prompts then under way can account for.
        self.busy = busy = stretches.total(work, np.minimum(CLEARLY_MORE * work.weight, 1)).clip(0, 1)
        speed = np.where(busy > TINY, busy / stretches.total(work, work.weight).clip(TINY), 0)
        moving, is_shared = _when_moving(visits, stretches, stalls, decoding)
        self.paused = (stretches.total(stalls) > 0) & ~moving
        behind_no_prompt = ~self.paused * (not is_sample) * (1 - busy)
        slot_share, running = when_full(visits, stretches, self.queued, behind_no_prompt)

        def on_clock(kind: int, speed: Array, waits: Intervals, calls: Intervals) -> Obstruction:
            waits, calls = stretches.on_clock(speed, waits, calls)
            return Obstruction(kind, waits, calls)

        self._obstructions = [on_clock(STALLS, speed * ~moving, stalls[is_shared], work)]
        self.is_queue = not _waits_are_random(visits)
        if self.is_queue:
            self._obstructions += [
                on_clock(SLOTS, slot_share * ~self.paused * (1 - busy * ~moving), self.queued, running),
                on_clock(PROMPTS, speed * ~((slot_share > 0) & moving), self.queued, work),
            ]
            longer_prefill = (prefill - visits.alone) * visits.is_streamed
            self._add_at_most(longer_prefill, _side_by_side(PROMPTS, *stretches.on_clock(speed, work)))
        slowed = visits.slowed
        for each in (
            on_clock(STALLS, speed * moving, decoding, work),
            _side_by_side(STREAMS, *stretches.on_clock(True, decoding)),
        ):
            load = np.bincount(each.waits.call, overlap(each.waits, each.obstacles) - each.own, self._size)
            per_second = (seconds[decoding.call] / visits.decode[decoding.call] for seconds in (load, slowed))
            if is_modelled or _correlation(*per_second) > _MIN_CORRELATION:
                self._add_at_most(slowed, each)
                slowed = slowed - load

    def _add_at_most(self, seconds: Array, beside: Obstruction) -> None:
        """Calls that share steps slow each other, but each by no more than it took beyond its own work."""
        kind, waits, obstacles, own = beside
        others = overlap(waits, obstacles) - own
        share = np.minimum(seconds[waits.call] / others.clip(TINY), 1)
        keep = (others > np.sqrt(TINY)) & (share > 0)
        waits = replace(waits, weight=share)[keep]
        self._obstructions.append(Obstruction(kind, waits, obstacles, (own * share)[keep]))

    def behind(self, causes: Array) -> Array:
        """Each call's seconds behind the marked calls."""
        seconds = np.zeros((2, self._size))
        for kind, waits, obstacles, own in self._obstructions:
            behind = overlap(waits, obstacles[causes[obstacles.call]]) - own * causes[waits.call]
            seconds[_PART[kind]] += np.bincount(waits.call, behind.clip(0), self._size)
        return seconds

    def caused(self, felt: Array) -> Array:
        """The seconds that each call cost the marked parts of calls, with a row for each of WAITS."""
        seconds = np.zeros((len(WAITS), self._size))
        for kind, waits, obstacles, own in self._obstructions:
            is_felt = felt[_PART[kind], waits.call]
            to_all = np.bincount(obstacles.call, overlap(obstacles, waits[is_felt]), self._size)
            seconds[kind] += (to_all - np.bincount(waits.call, own * is_felt, self._size)).clip(0)
        return seconds

    def in_the_way_of(self, call: int) -> dict[int, list[float]]:
        """The seconds that other calls cost this one, by their position."""
        seconds = defaultdict[int, list[float]](lambda: [0.0, 0.0])
        for kind, waits, obstacles, latest_end in self._by_time:
            first, stop = np.searchsorted(waits.call, np.array([call, call + 1], waits.call.dtype))
            if own := waits[first:stop]:  # they follow one another
                near = obstacles[
                    latest_end.searchsorted(own.start[0]) : obstacles.start.searchsorted(own.end[-1])
                ]
                for other, share in zip(near.call.tolist(), overlap(near, own).tolist(), strict=True):
                    if share > TINY and other != call:
                        seconds[other][_PART[kind]] += share
        return seconds

    @cached_property
    def _by_time(self) -> list[tuple[int, Intervals, Intervals, Array]]:
        """Obstacles by their start, and the latest end among those up to each. Waits are already by call."""
        return [
            (
                kind,
                waits,
                ordered := obstacles[np.argsort(obstacles.start)],
                np.maximum.accumulate(ordered.end),
            )
            for kind, waits, obstacles, _ in self._obstructions
        ]


def _when_moving(
    visits: Visits, stretches: Stretches, stalls: Intervals, decoding: Intervals
) -> tuple[Array, Array]:
    """The stretches in which most streams were not stalled, and the stalls that mostly lie outside those."""
    shows_stalls = np.bincount(stalls.call, None, len(visits)) == visits.stall_count  # all of them are dated
    stalled, streams = (stretches.total(each[shows_stalls[each.call]]) for each in (stalls, decoding))
    moving = 2 * stalled < streams
    balance = stretches.clock(np.where(moving, -1, 1))
    return moving, balance[stalls.end] > balance[stalls.start]


def _side_by_side(kind: int, calls: Intervals) -> Obstruction:
    """Each of the calls both waits, and is in the way of the others."""
    waits = replace(calls, weight=np.ones(len(calls)))
    return Obstruction(kind, waits, calls, (calls.end - calls.start) * calls.weight)


def _waits_are_random(visits: Visits) -> bool:
    """Whether a call's wait has nothing to do with how long the calls before it still had to wait."""
    order = np.argsort(visits.at, kind="stable")  # some calls may have been moved apart from the rest
    arrived = visits.at[order]
    first_token = visits.first_token[order]
    ahead = (np.maximum.accumulate(first_token)[:-1] - arrived[1:]).clip(0)
    waited = (first_token - arrived - visits.alone[order])[1:].clip(0)
    return len(ahead) > MIN_CALLS and _correlation(np.sqrt(ahead), np.sqrt(waited)) < _RANDOM_CORRELATION


def _correlation(these: Array, those: Array) -> float:
    """NaN, which is neither high nor low, if either does not vary."""
    varies = len(these) and min(these.std(), those.std()) > TINY
    return float(np.corrcoef(these, those)[0, 1] if varies else np.nan)
