"""Divide the time that each call lost on one engine among the calls that were in its way.

A call loses time in the queue, in a prefill that shares its steps with longer prompts, and in stalls.

- A moment goes to the prompts that the engine was working on, by their cost. They can claim only as much
  time as their work takes, so a short prompt is never charged for a long one that the traces do not show.
- If the engine was full and its streams were moving, a moment in the queue goes to the calls that held it.
- A stall counts only if the engine's other streams paused too.

Comparing every wait with every call would take quadratic time under overload. Instead each kind of
obstacle gets a clock that runs at the share that one unit of it is due, and on that clock the time that a
call is due for a wait is simply the overlap of the two.
"""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._engine import Array
from .calls import COST_TOLERANCE, Visits
from .capacity import when_full
from .intervals import Intervals, Stretches, overlap

FOR_SLOT, BEHIND_PREFILL, SHARED_STEP, STALLED = "for_slot", "behind_prefill", "shared_step", "stalled"
_PAUSED_SHARE = 0.5  # of the running streams, for a stall to be the engine's
_ROUNDING = 1e-9


class Obstruction(NamedTuple):
    """One kind of wait and the calls that can cause it, both on the clock that belongs to the pair."""

    waits: Intervals
    obstacles: Intervals
    own: Array | float = 0.0  # of each wait's overlap, the part that is with the waiting call itself


class Contention:
    """In a sample, the seconds are only those spent behind the calls that were seen."""

    def __init__(self, visits: Visits, stalls: Intervals, *, sampled: bool, slots: int | None) -> None:
        self.visits, self._size = visits, len(visits.row)
        queued = Intervals.of_calls(visits.arrived, np.where(visits.is_whole, visits.arrived, visits.began))
        running = Intervals.of_calls(visits.began, visits.ended)
        work = Intervals.of_calls(visits.began, visits.first_token, visits.alone)
        stretches = Stretches(
            queued, running, work, stalls, Intervals.of_calls(visits.first_token, visits.ended)
        )

        length = work.end - work.start
        busy = stretches.total(work, np.minimum(work.weight * COST_TOLERANCE / length, 1)).clip(0, 1)
        work = work._replace(weight=work.weight / length)
        speed = np.where(busy > _ROUNDING, busy / stretches.total(work, work.weight).clip(_ROUNDING), 0)

        paused, moving = self._when_paused(stretches, stalls)
        waiting = stretches.total(queued) * stretches.seconds
        full, size = np.zeros(len(busy), bool), np.ones(self._size)
        if not sampled:
            full, size = when_full(visits, stretches, waiting, waiting * (1 - busy) * ~paused, slots)
        running = running._replace(weight=size[running.call])
        for_slot = (full & ~paused) * np.where(moving, 1, 1 - busy)
        slot_speed = for_slot / stretches.total(running, running.weight).clip(_ROUNDING)

        def obstruction(speed: Array, waits: Intervals, obstacles: Intervals) -> Obstruction:
            return Obstruction(stretches.on_clock(speed, waits), stretches.on_clock(speed, obstacles))

        self._obstructions = {
            FOR_SLOT: obstruction(slot_speed, queued, running),
            BEHIND_PREFILL: obstruction(speed * ~(full & moving), queued, work),
            SHARED_STEP: self._shared_steps(stretches.on_clock(speed, work)),
            STALLED: obstruction(speed * ~moving, stalls, work),
        }
        self.queued = np.bincount(queued.call, queued.end - queued.start, self._size)
        together = stretches.on_clock(~moving, stalls)
        self.paused = np.bincount(together.call, together.end - together.start, self._size)  # with the others
        self.is_ever_full = bool(full.any())
        self.suffered = self.suffered_behind(None)

    def _when_paused(self, stretches: Stretches, stalls: Intervals) -> tuple[Array, Array]:
        """When most streams were stalled, and when most were moving. With no stream, neither holds."""
        visits = self.visits
        streams = Intervals.of_calls(visits.first_token, visits.ended, visits.all_stalls_dated * 1.0)
        stalled = stretches.total(stalls.where(visits.all_stalls_dated[stalls.call]))
        moving = stalled < _PAUSED_SHARE * stretches.total(streams)
        return (stretches.total(stalls) > 0) & ~moving, moving

    def _shared_steps(self, work: Intervals) -> Obstruction:
        """A prefill loses at most what it took beyond its own cost."""
        visits = self.visits
        excess = (visits.first_token - visits.began - visits.alone) * ~visits.is_whole
        waits = work._replace(weight=np.ones(len(work.call)))
        own = (work.end - work.start) * work.weight
        others = overlap(waits, work) - own
        share = np.minimum(excess[work.call] / others.clip(_ROUNDING), 1)
        keep = share * others > 1e-6
        return Obstruction(waits._replace(weight=share).where(keep), work, (own * share)[keep])

    @cached_property
    def lost_waiting(self) -> Array:
        """Each call's seconds before its first token, beyond its own prefill."""
        return self.queued + self.suffered[SHARED_STEP]

    def suffered_behind(self, causes: Array | None) -> dict[str, Array]:
        """Each call's seconds behind the marked calls, or behind any, by the kind of wait."""
        seconds = {}
        for kind, (waits, obstacles, own) in self._obstructions.items():
            if causes is not None:
                obstacles, own = obstacles.where(causes[obstacles.call]), own * causes[waits.call]
            seconds[kind] = np.bincount(waits.call, (overlap(waits, obstacles) - own).clip(0), self._size)
        return seconds

    def caused(self, waiting: Array, stalled: Array) -> Array:
        """The seconds that each call cost the calls marked: those before their first token, those after."""
        seconds = np.zeros(self._size)
        for kind, (waits, obstacles, own) in self._obstructions.items():
            felt = (stalled if kind == STALLED else waiting)[waits.call]
            seconds += np.bincount(obstacles.call, overlap(obstacles, waits.where(felt)), self._size)
            seconds -= np.bincount(waits.call, own * felt, self._size)
        return seconds.clip(0)

    def in_the_way_of(self, call: int) -> dict[int, list[float]]:
        """The seconds that other calls cost this one, by their position: before its first token, after."""
        seconds: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for kind, (waits, obstacles, latest_end) in self._by_time.items():
            first, last = np.searchsorted(waits.call, np.array([call, call + 1], waits.call.dtype))
            for _, start, end, weight in zip(*waits.where(slice(first, last)), strict=True):
                near = obstacles.where(
                    slice(latest_end.searchsorted(start), obstacles.start.searchsorted(end))
                )
                shares = (np.minimum(near.end, end) - np.maximum(near.start, start)) * near.weight * weight
                found = (shares > _ROUNDING) & (near.call != call)
                for other, share in zip(near.call[found].tolist(), shares[found].tolist(), strict=True):
                    seconds[other][kind == STALLED] += share
        return seconds

    @cached_property
    def _by_time(self) -> dict[str, tuple[Intervals, Intervals, Array]]:
        """Waits by call, obstacles by their start, and the latest end among the obstacles up to each."""
        indexed = {}
        for kind, (waits, obstacles, _) in self._obstructions.items():
            obstacles = obstacles.where(np.argsort(obstacles.start, kind="stable"))
            waits = waits.where(np.argsort(waits.call, kind="stable"))
            indexed[kind] = waits, obstacles, np.maximum.accumulate(obstacles.end)
        return indexed
