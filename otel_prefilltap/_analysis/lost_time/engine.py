"""The time that calls lost on one engine, by cause and by tenant.

1. A second goes to the calls that were in the way (`contention.py`), and so to their tenants.
2. A tenant that stands out (`suspects.py`) also gets the backlog that its calls left behind.
3. A wait behind no traced call goes to a cause outside the traces only on evidence. The rest is unexplained.
4. On an engine that is slow in itself, all that is lost is lost to that.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ..._engine.arrays import TINY, Array, largest_first
from ..engines.engine import Engine
from ..engines.table import CLEARLY_MORE, Stalls
from .contention import PROMPTS, STALLS, Contention
from .suspects import MIN_HARM_SHARE, find_suspects, is_out_of_order
from .visits import AFTER, BEFORE, BOTH, Visits, visits_of

BEHIND_TENANTS = "no_cause"  # the cause of that time, until `findings` names one of the tenants
_MIN_PAUSED_SHARE = 0.1  # of the time in which calls waited behind nothing, to show that the engine was busy
# If the others keep this share of their wait without a suspect, it is on another replica.
_STILL_WAITING = 0.8


class EngineTime:
    """Seconds have a row for BEFORE and one for AFTER, and a column for each of the engine's calls.

    `_lost` is all that a call lost, `_seen` the part that was behind calls in the traces, and `explained` the
    part that is laid on tenants: more than was seen in a sample, and less in a backlog that is not theirs.
    """

    slow: Array  # marks the parts of its calls that were slow, once `LostTime` knows them

    def __init__(self, engine: Engine, stalls: Stalls) -> None:
        self.calls = calls = visits_of(engine)
        self.engine = engine
        self.rows = calls.row
        self.scale = float(calls.represents.mean())  # how many calls each stands for
        # The share of each prompt's work that the cache should have saved.
        self._missed = (calls.missed * calls.prompt / calls.new_tokens.clip(1)).clip(0, 1)
        self._find_suspects(stalls)

        # A prefill may take somewhat longer than its cost with nothing in its way.
        own_prefill = np.minimum(calls.first_token - calls.began, CLEARLY_MORE * calls.alone)
        self._lost = np.maximum(self._seen, [(calls.waited - own_prefill) * calls.is_streamed, calls.stalled])
        self._at_usual_speed = ~engine.slowness.calls if engine.slowness else True
        # Calls that came while the first of the traces still waited may have met a backlog from before them.
        self._is_early = np.logical_and.accumulate(calls.at <= np.roll(np.maximum.accumulate(calls.began), 1))
        self.explained = self._scaled(self._seen)
        self._add_backlogs()

    def by_cause(self) -> Iterator[tuple[str, Any, Array]]:
        """A cause, one part or BOTH, and each call's seconds. They add up to its time at the server."""
        calls = self.calls
        slowness = self.engine.slowness
        own = (np.array([calls.waited, calls.decode]) - self._lost).clip(0)
        if slowness:
            yield slowness.cause, BOTH, (self._lost + own * (1 - 1 / slowness.factor)) * slowness.calls
            own[:, slowness.calls] /= slowness.factor
        yield "prefill", BEFORE, own[BEFORE] * ~calls.is_unsplit
        yield "unknown", BEFORE, own[BEFORE] * calls.is_unsplit
        yield "decode", AFTER, own[AFTER]
        yield "cache_miss", BEFORE, (calls.alone - calls.alone.min()) * self._missed
        yield BEHIND_TENANTS, BOTH, self.explained * self._at_usual_speed
        rest = (self._lost - self.explained).clip(0) * self._at_usual_speed
        yield "stalls", AFTER, rest[AFTER]
        yield from self._behind_nothing(rest[BEFORE])

    def behind(self, tenant: int) -> Array:
        """The part of `explained` that is this tenant's."""
        if (seconds := self._of_suspect.get(tenant)) is None:
            seconds = self._directly_behind(tenant) * self._share_left
        return np.asarray(seconds * self._at_usual_speed)

    def behind_misses(self, tenant: int) -> Array:
        """The part of that which went to tokens that the tenant had sent before."""
        share = self.harm_by_misses.get(tenant)
        return self.behind(tenant) * share if share else 0 * self.explained

    def harm_to_others(self, tenant: int) -> Array:
        """What each of this tenant's calls cost the other tenants' slow calls, by kind of wait."""
        own = self.calls.tenant == tenant
        return np.asarray(self.contention.caused(self.slow & ~own) * own)

    def _directly_behind(self, tenant: int) -> Array:
        return self._scaled(self.contention.behind(self.calls.tenant == tenant))

    def _find_suspects(self, stalls: Stalls) -> None:
        """A suspect is on another replica if it is out of line with the others, who wait without it too."""
        calls = self.calls
        every = np.ones((2, len(self.calls)), bool)
        contend = partial(
            Contention, every_stall=stalls, is_sample=self.scale > 1, is_modelled=self.engine.trusted
        )
        self.contention = contend(calls)
        self._seen, caused = self.contention.behind(every[0]), self.contention.caused(every)
        self.harm = np.bincount(calls.tenant, caused.sum(0))  # by tenant
        by_misses = np.bincount(calls.tenant, caused[[PROMPTS, STALLS]].sum(0) * self._missed)
        self.harm_by_misses = {  # as a share of each tenant's harm, where it is of any weight
            tenant: by_misses[tenant] / self.harm[tenant]
            for tenant in largest_first(by_misses, MIN_HARM_SHARE * self.harm.sum())
        }
        self.suspects = find_suspects(calls, caused)
        for tenant in self.suspects:
            own = calls.tenant == tenant
            if (self.engine.replica is None or self.engine.is_inferred) and is_out_of_order(calls, own):
                apart = contend(_moved_apart(calls, own))
                seen = apart.behind(every[0])
                if seen[:, ~own].sum() > _STILL_WAITING * self._seen[:, ~own].sum():
                    self.contention = apart
                    self._seen = seen

    def _scaled(self, seen: Array) -> Array:
        """In a sample, most calls that were in the way are not seen, so one call's seconds say little. If a
        tenth of the calls are seen and these account for 3% of all the lost time, each call is taken to have
        lost 30% of its own to them. The suspects' calls are reckoned apart from the others'.
        """
        if self.scale <= 1:
            return seen
        is_suspect = np.isin(self.calls.tenant, [*self.suspects])
        scaled = np.empty_like(seen)
        for calls in is_suspect, ~is_suspect:
            whole = np.maximum(self._lost[:, calls].sum(1) / self.scale, self._seen[:, calls].sum(1))
            scaled[:, calls] = self._lost[:, calls] * (seen[:, calls].sum(1) / whole.clip(TINY))[:, None]
        return scaled

    def _add_backlogs(self) -> None:
        """Without a suspect, a call saves its time behind that suspect's calls. In a queue it also moves up
        as far as the call before it did. The other tenants' shares shrink by that much.

        What held calls up behind no traced call leaves a backlog too, which is not the fault of those in it.
        There is none if a model reproduces the waits from the traced calls alone.
        """
        in_line = np.flatnonzero(self.calls.is_streamed & (self.scale <= 1))
        direct = list(map(self._directly_behind, self.suspects))
        behind_nothing = (self._lost - self.explained).clip(0) * ~(self._is_early | self.engine.trusted)
        saved = np.array([*direct, behind_nothing])
        for waits in saved[:, BEFORE]:
            steps = zip(waits[in_line].tolist(), self._lost[BEFORE, in_line].tolist(), strict=True)
            moved_up = accumulate(steps, lambda before, call: min(max(call[0], before), call[1]), initial=0.0)
            waits[in_line] = list(moved_up)[1:]
        saved[-1] = (saved[-1] - behind_nothing).clip(0)
        saved *= (self.explained / saved.sum(0).clip(TINY)).clip(0, 1)  # where either would save a second
        self._of_suspect = dict(zip(self.suspects, saved, strict=False))
        left = self.explained - saved.sum(0)
        left_directly = self.explained - sum(direct)
        self._share_left = (left / left_directly.clip(TINY)).clip(0, 1)
        self.explained = (self.explained - saved[-1]).clip(0)

    def _behind_nothing(self, seconds: Array) -> Iterator[tuple[str, int, Array]]:
        calls, contention, stretches = self.calls, self.contention, self.contention.stretches
        is_waited_in = stretches.total(contention.queued[~self._is_early[contention.queued.call]]) > 0
        idle = is_waited_in * stretches.seconds * (1 - contention.busy)
        engine_was_busy = idle[contention.paused].sum() > _MIN_PAUSED_SHARE * idle.sum()
        # Each cause takes as much as it can of what the earlier ones leave.
        at_most = {
            # vLLM's figures leave out the wait for a step that is under way, which its streams feel too.
            "outside_engine": np.fmax(calls.waited - calls.reported, 0) * ~engine_was_busy,
            "sampled": seconds * ((self.scale > 1) | (calls.untraced > 0)),
            "unknown_replicas": seconds * (self.engine.mixed and contention.is_queue),
            "unseen_load": seconds * (~self._is_early & (engine_was_busy | calls.is_reported)),
            "unexplained": seconds,
        }
        for cause, most in at_most.items():
            yield cause, BEFORE, (taken := np.minimum(most, seconds))
            seconds = seconds - taken


def _moved_apart(calls: Visits, marked: Array) -> Visits:
    """The marked calls put after all the others, so that they meet only each other."""
    shift = marked * (calls.ended.max() - calls.at[0])
    return replace(
        calls, **{name: vars(calls)[name] + shift for name in ("at", "began", "first_token", "ended")}
    )
