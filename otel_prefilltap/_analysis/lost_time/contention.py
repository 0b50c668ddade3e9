"""Divide the time that each call lost on one engine among the calls that were in its way.

A call loses time in the queue, in a prefill that shares its steps with other prompts, in stalls, and in steps
that other calls make longer.

- A moment goes to the prompts that the engine was working on, by their cost. They can claim only as much
  time as their work takes, so a short prompt is never charged for a long one that the traces do not show.
- If the engine was full and its streams were moving, a moment in the queue goes to the calls that held it.
- A wait counts only if waits follow load: those that come at random are behind nobody.
- A stall counts only if the engine's other streams paused too.
- Slower steps go to the other streams, if the engine's pace follows their number.

Comparing every wait with every call would take quadratic time under overload. So each second of a wait is
shared among the calls then in its way, and we add up the share per call once, as a running total. We call
that a clock. On it, what one call cost another is simply the overlap of the two.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._engine import MIN_CALLS, Array
from ..._engine.arrays import TINY
from ..engines.table import CLEARLY_MORE
from .capacity import when_full
from .intervals import Intervals, Stretches, overlap
from .visits import AFTER, BEFORE, Visits

_MIN_CORRELATION = 0.6  # between the streams' paces and their number, for the one to follow the other
_RANDOM_CORRELATION = 0.2  # chance gives less, from 100 calls on; a queue gives far more


class Obstruction(NamedTuple):
    """One kind of wait and the calls that can cause it, both on the clock that belongs to the pair."""

    part: int  # BEFORE or AFTER
    remedy: str
    waits: Intervals
    obstacles: Intervals
    own: Array | float = 0.0  # of each wait's overlap, the part that is with the waiting call itself


class Contention:
    """Seconds have a row for BEFORE and one for AFTER. In a sample they are those behind the calls seen."""

    def __init__(self, visits: Visits, stalls: Intervals, *, is_sample: bool, is_modelled: bool) -> None:
        self.visits, self._size = visits, len(visits.arrived)
        self.queued = Intervals.of_calls(visits.arrived, visits.began, ~visits.is_unstreamed)
        running = Intervals.of_calls(visits.began, visits.ended)
        decoding = Intervals.of_calls(visits.first_token, visits.ended, ~visits.is_unstreamed)
        work = Intervals.of_calls(visits.began, visits.first_token, visits.alone)
        self.stretches = stretches = Stretches(self.queued, running, work, stalls, decoding)

        # `busy` is the share of each stretch that the prompts then under way can account for.
        work = work._replace(weight=work.weight / (work.end - work.start))
        self.busy = busy = stretches.total(work, np.minimum(CLEARLY_MORE * work.weight, 1)).clip(0, 1)
        speed = np.where(busy > TINY, busy / stretches.total(work, work.weight).clip(TINY), 0)
        stalled = stretches.total(stalls.where(visits.shows_stalls[stalls.call]))
        moving = 2 * stalled < stretches.total(decoding.where(visits.shows_stalls[decoding.call]))
        self.paused = (stretches.total(stalls) > 0) & ~moving

        waiting = stretches.total(self.queued) * stretches.seconds
        full, size = when_full(
            visits, stretches, waiting, waiting * (1 - busy) * ~self.paused * (not is_sample)
        )
        running = running._replace(weight=size[running.call])
        # Calls that the traces lack hold slots too, and their share is laid on nobody.
        unfinished = size.mean() * np.interp(stretches.edges[:-1], visits.arrived, visits.unfinished)
        held = (stretches.total(running, running.weight) + unfinished).clip(TINY)
        slot_speed = (full & ~self.paused) * np.where(moving, 1, 1 - busy) / held

        def obstruction(
            part: int, remedy: str, speed: Array, waits: Intervals, calls: Intervals
        ) -> Obstruction:
            return Obstruction(
                part, remedy, stretches.on_clock(speed, waits), stretches.on_clock(speed, calls)
            )

        each_stall = stalls._replace(call=np.arange(len(stalls.call)))
        is_shared = (
            2 * stretches.seconds_in(~moving, each_stall, len(stalls.call)) > stalls.end - stalls.start
        )
        prompts = stretches.on_clock(speed, work)
        own_work = (prompts.end - prompts.start) * prompts.weight
        waits = prompts._replace(weight=np.ones(len(own_work)))
        side_by_side = Obstruction(BEFORE, "prefill_wait", waits, prompts, own_work)
        self.is_queue = is_queue = not _waits_are_random(visits)
        longer_prefill = (visits.first_token - visits.began - visits.alone) * ~visits.is_unstreamed
        self._obstructions = [
            obstruction(BEFORE, "slots", slot_speed * is_queue, self.queued, running),
            obstruction(BEFORE, "prefill_wait", speed * ~(full & moving) * is_queue, self.queued, work),
            _capped(side_by_side, longer_prefill * is_queue),
            obstruction(AFTER, "stalls", speed * ~moving, stalls.where(is_shared), work),
        ]
        in_steps, slowed = obstruction(AFTER, "stalls", speed * moving, decoding, work), visits.slowed
        for each in (
            in_steps,
            Obstruction(AFTER, "replica", decoding, decoding, decoding.end - decoding.start),
        ):
            load = np.bincount(each.waits.call, overlap(each.waits, each.obstacles) - each.own, self._size)
            seconds = (visits.ended - visits.first_token)[decoding.call]
            follows = _correlation(load[decoding.call] / seconds, slowed[decoding.call] / seconds)
            if is_modelled or follows > _MIN_CORRELATION:
                self._obstructions.append(_capped(each, slowed))
                slowed = (slowed - load).clip(0)

    def behind(self, causes: Array | None = None) -> Array:
        """Each call's seconds behind the marked calls, or behind any."""
        seconds = np.zeros((2, self._size))
        for part, _, waits, obstacles, own in self._obstructions:
            if causes is not None:
                obstacles, own = obstacles.where(causes[obstacles.call]), own * causes[waits.call]
            seconds[part] += np.bincount(waits.call, (overlap(waits, obstacles) - own).clip(0), self._size)
        return seconds

    def caused(self, felt: Array) -> dict[str, Array]:
        """The seconds that each call cost the marked parts of calls, by the remedy for that kind of wait."""
        by_remedy: dict[str, Array] = {}
        for part, remedy, waits, obstacles, own in self._obstructions:
            is_felt = felt[part][waits.call]
            seconds = np.bincount(obstacles.call, overlap(obstacles, waits.where(is_felt)), self._size)
            seconds = (seconds - np.bincount(waits.call, own * is_felt, self._size)).clip(0)
            by_remedy[remedy] = seconds + by_remedy.get(remedy, 0)
        return by_remedy

    def in_the_way_of(self, call: int) -> dict[int, list[float]]:
        """The seconds that other calls cost this one, by their position."""
        seconds: dict[int, list[float]] = {}
        for part, waits, obstacles, latest_end in self._by_time:
            first, last = np.searchsorted(waits.call, np.array([call, call + 1], waits.call.dtype))
            for _, start, end, weight in zip(*waits.where(slice(first, last)), strict=True):
                near = obstacles.where(
                    slice(latest_end.searchsorted(start), obstacles.start.searchsorted(end))
                )
                shares = (np.minimum(near.end, end) - np.maximum(near.start, start)) * near.weight * weight
                found = (shares > TINY) & (near.call != call)
                for other, share in zip(near.call[found].tolist(), shares[found].tolist(), strict=True):
                    seconds.setdefault(other, [0.0, 0.0])[part] += share
        return seconds

    @cached_property
    def _by_time(self) -> list[tuple[int, Intervals, Intervals, Array]]:
        """Waits by call, obstacles by their start, and the latest end among the obstacles up to each."""
        indexed = []
        for part, _, waits, obstacles, _ in self._obstructions:
            obstacles = obstacles.where(np.argsort(obstacles.start, kind="stable"))
            waits = waits.where(np.argsort(waits.call, kind="stable"))
            indexed.append((part, waits, obstacles, np.maximum.accumulate(obstacles.end)))
        return indexed


def _capped(beside: Obstruction, at_most: Array) -> Obstruction:
    """Calls that run side by side slow each other, but each by no more than it took beyond its own work."""
    others = overlap(beside.waits, beside.obstacles) - beside.own
    share = np.minimum(at_most[beside.waits.call] / others.clip(TINY), 1)
    keep = (others > np.sqrt(TINY)) & (share > 0)
    return beside._replace(
        waits=beside.waits._replace(weight=share).where(keep), own=(beside.own * share)[keep]
    )


def _waits_are_random(visits: Visits) -> bool:
    """Whether a call's wait has nothing to do with how long the calls before it still had to wait."""
    ahead = (np.maximum.accumulate(visits.first_token)[:-1] - visits.arrived[1:]).clip(0)
    waited = (visits.first_token - visits.arrived - visits.alone)[1:].clip(0)
    return len(ahead) > MIN_CALLS and _correlation(np.sqrt(ahead), np.sqrt(waited)) < _RANDOM_CORRELATION


def _correlation(these: Array, those: Array) -> float:
    """NaN, which is neither high nor low, if either does not vary."""
    varies = len(these) and min(these.std(), those.std()) > TINY
    return float(np.corrcoef(these, those)[0, 1] if varies else np.nan)
