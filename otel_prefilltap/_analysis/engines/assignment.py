"""Assign calls to replicas so that each call's decode time is explained.

A reply's decode lasts its own steps plus the work of the other calls on the same replica: each prompt that
was computed meanwhile, and a little for each reply decoded beside it. That is one equation for each call, in
which the only unknowns are who shared a replica with whom. Streams that paused together add direct evidence.

A beam search takes the calls in order of first token, and keeps the few assignments that fit best so far. An
equation that still lacks some calls counts against an assignment once no choice for them could satisfy it.
"""

from collections import defaultdict

import numpy as np

from ..._engine.arrays import Array, pairs_in_ranges, running_total
from ..._engine.calls import EngineCalls
from ..._engine.cost import StepCost
from ..._engine.fitting.estimate import SAME_STEP_SECONDS, first_token_times
from ..._engine.fitting.regression import robust_fit
from ..intervals import Intervals
from .table import CLEARLY_MORE, Stalls

_MIN_WINDOW, _MAX_WINDOW = 16, 128  # how many calls before and after one can bear on it
_OWN_NOISE, _OTHERS_NOISE = 0.004, 0.06  # shares of a call's own steps, and of the time beyond them
_SHARED_PAUSE = 3.0  # evidence for one replica, as a log likelihood
_SAME_TENANT = 0.1  # only breaks ties, which keeps the replicas' numbers steady across idle times


class Equations:
    """Inside, calls are in order of first token. A pair is a call `i` and a call `j` that could slow it."""

    def __init__(self, calls: EngineCalls, stalls: Stalls, cost: StepCost) -> None:
        first_at = first_token_times(calls)
        self._order = order = np.argsort(first_at, kind="stable")
        self._rank = np.argsort(order)
        calls = calls[order]
        first_at = first_at[order]
        ended_at = calls.ended_at
        position = np.arange(len(calls))
        self._steps = calls.output - 1.0
        self._decode = calls.after_first.astype(float)
        oldest = np.searchsorted(np.maximum.accumulate(ended_at + SAME_STEP_SECONDS), first_at)
        self._oldest = np.clip(oldest, position - _MAX_WINDOW, position - _MIN_WINDOW).clip(0)
        stop = np.searchsorted(first_at, ended_at + SAME_STEP_SECONDS)
        self._timed = calls.is_paced & (stop - position <= _MAX_WINDOW)

        self._i, self._j = i, j = pairs_in_ranges(self._oldest, np.where(self._timed, stop, self._oldest))
        meanwhile = first_at[j] - first_at[i]
        prompt_work = np.minimum(cost.prompt_work(calls)[j], meanwhile)
        beside = (np.minimum(ended_at[i], ended_at[j]) - np.maximum(first_at[i], first_at[j])).clip(0)
        per_step = cost.per_decode + cost.per_context * calls.prompt
        self._work = (
            prompt_work * (meanwhile > SAME_STEP_SECONDS)
            + beside / self._decode[i] * self._steps[i] * per_step[j]
        )
        self._links = _links(stalls.of(calls), calls.tenant, self._oldest)

    def solve(self, speed: Array, prior: Array, beam_width: int) -> tuple[float, Array]:
        """The best assignment's surprise (minus its log likelihood), and its replica for each call.

        `speed` is the replicas' floor, and their factor on the work of other calls. `prior` has a row for
        each call: the surprise of its being on each replica.
        """
        i, j, work, count = self._i, self._j, self._work, len(self._rank)
        floor, factor = speed
        prior = prior[self._order]
        excess = (self._decode - self._steps * floor) / factor
        noise = SAME_STEP_SECONDS + _OWN_NOISE * self._decode + _OTHERS_NOISE * excess.clip(0)
        bounds = np.searchsorted(i, np.arange(count + 1))
        done = running_total(work)
        to_come = done[bounds[i + 1]] - done[1:]
        later = np.flatnonzero(j >= i)
        later = later[np.argsort(j[later], kind="stable")]
        by_call = np.split(later, np.searchsorted(j[later], np.arange(1, count)))
        choices = prior.shape[1]
        keys = np.sqrt(np.arange(_MAX_WINDOW + 1) + np.pi)

        # For each assignment in the beam and each recent call: its replica, and the excess still unexplained.
        replicas, left, scores = np.zeros((1, 0), int), np.zeros((1, 0)), np.zeros(1)
        history = []
        for call, (oldest, pairs) in enumerate(zip(self._oldest.tolist(), by_call, strict=True)):
            parent, choice = np.divmod(np.arange(len(scores) * choices), choices)
            recent = slice(replicas.shape[1] - (call - oldest), None)
            replicas = np.column_stack([replicas[parent, recent], choice])
            left = np.column_stack([left[parent, recent], excess[call].repeat(len(choice))])
            scores = scores[parent] + prior[call, choice]
            shared = replicas == choice[:, None]
            if self._timed[call]:
                left[:, -1] -= shared[:, :-1] @ work[bounds[call] : bounds[call] + call - oldest]
            for other, weight in self._links[call]:
                scores += weight * ~shared[:, other - oldest]
            slowed = i[pairs] - oldest
            could = to_come[pairs]
            left[:, slowed] = missing = left[:, slowed] - shared[:, slowed] * work[pairs]
            surprise = np.log1p(((missing - missing.clip(0, could)) / noise[i[pairs]]) ** 2)
            complete = pairs == bounds[i[pairs] + 1] - 1
            kept = np.argsort(scores + surprise.sum(1), kind="stable")
            scores += surprise @ complete
            # Of assignments that agree on every call still under way, only the best can win.
            under_way = np.append(slowed[~complete], -1)
            fingerprints = replicas[:, under_way] @ keys[: len(under_way)]
            _, distinct = np.unique(fingerprints[kept], return_index=True)
            kept = kept[np.sort(distinct)[:beam_width]]
            replicas, left, scores = replicas[kept], left[kept], scores[kept]
            history.append(kept)

        replica = np.empty(count, int)
        beam = 0
        for call in reversed(range(count)):
            beam, replica[call] = divmod(history[call][beam], choices)
        return float(scores[0]), replica[self._rank]

    def fit_speed(self, replica: Array, speed: Array) -> Array:
        """The speed near this one that best explains the decode times, given each call's replica."""
        own = replica[self._order]
        others = np.bincount(self._i, self._work * (own[self._i] == own[self._j]), len(own))
        terms = np.column_stack([self._steps, others])[self._timed] / self._decode[self._timed, None]
        return robust_fit(terms, 1, speed / CLEARLY_MORE, speed * CLEARLY_MORE)


def _links(pauses: Intervals, tenant: Array, oldest: Array) -> dict[int, list[tuple[int, float]]]:
    """For each call, earlier ones that are likely to share its replica, and the weight of that evidence."""
    pauses = pauses[np.argsort(pauses.end, kind="stable")]
    links = defaultdict(list)
    pause = np.cumsum(np.abs(np.diff([pauses.start, pauses.end], prepend=0)).max(0) > 2 * SAME_STEP_SECONDS)
    for group, call, weight in (
        (pause, pauses.call, _SHARED_PAUSE),
        (tenant, np.arange(len(tenant)), _SAME_TENANT),
    ):
        order = np.lexsort((call, group))
        earlier = call[order][:-1]
        later = call[order][1:]
        linked = (np.diff(group[order]) == 0) & (later > earlier) & (earlier >= oldest[later])
        for one, other in sorted(set(zip(earlier[linked].tolist(), later[linked].tolist(), strict=True))):
            links[other].append((one, weight))
    return links
