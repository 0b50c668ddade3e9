"""The slow calls' lost time, added up by cause. The largest is the verdict.

Time behind other calls is a tenant's only if it is named: it stands out, and the other tenants' slow calls on
that server would save over half of their lost time without the tenants that do. Otherwise the server is full.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..._engine.arrays import TINY, Array, positions_by_value
from ..._types import Fields
from ..causes import CAUSES
from ..lost_time.engine import BEHIND_TENANTS, EngineTime
from ..lost_time.suspects import FAR_MORE
from ..lost_time.table import LostTime
from ..prompt_cache import BY_TENANT
from .blame import BEHIND_NO_CALL

MIN_SLOW_CALLS = 5  # fewer are an anecdote
_SHARE_DIGITS = 4  # the table holds single floats, whose rounding would make all read as ">99%"
_MIN_SHARE = 0.2  # of the others' lost time, for each of several tenants that are named together


@dataclass(eq=False)
class Trouble:
    """One cause in one place, with the calls that lost time to it."""

    cause: str
    rows: Array
    seconds: Array  # for each of `rows`
    tenant: int = -1  # whose calls or cache misses are the cause
    # For a noisy tenant: where it stands out most, and its share of the others' time in queues and stalls.
    engine: EngineTime | None = None
    share: float = 0.0
    doubt: float = 1.0  # the factor by which `share` may be off, in a sample
    victims: int = 0  # the slow calls that `share` is of
    misses: Fields | None = None  # for a tenant's cache misses, its row of `prompt_cache.BY_TENANT`


class Troubles:
    def __init__(self, lost: LostTime) -> None:
        self.lost = lost
        pool_ids = lost.calls["pool_id"]
        self._seconds = defaultdict[str, Array](lambda: 0 * self._total)
        self._seconds |= {cause: lost.seconds_that_made_slow(cause) for cause in lost.seconds}
        self._total: Array = np.sum([*self._seconds.values()], axis=0)
        # A tenant's share is given of this, as in the tables of who waited for whom.
        self._waited = np.sum([self._seconds[cause] for cause in (BEHIND_TENANTS, *BEHIND_NO_CALL)], axis=0)
        self.all: list[Trouble] = []
        self.misses = lost.store.rows(BY_TENANT) if lost.has_missed.any() else []
        named_pools = self._add_cache_misses(pool_ids)
        for pool_id in {time.engine.pool_id for time in lost.engines}:
            if self._name_tenants(pool := lost.pool(pool_id)):
                named_pools.append(pool_id)
            else:
                self._explain_full(pool)
        for cause, seconds in self._seconds.items():
            rows = np.flatnonzero(seconds)
            per = CAUSES[cause].per
            places = positions_by_value(lost.calls[per][rows] if per else 0 * rows)
            self.all += [Trouble(cause, rows[at], seconds[rows[at]]) for at in places.values()]
            if CAUSES[cause].is_always_told and not places:
                rows = np.flatnonzero(lost.seconds[cause].sum(0) * lost.counted)
                self.all += [Trouble(cause, rows, seconds[rows])] * (len(rows) >= MIN_SLOW_CALLS)
        # A named tenant's heavy calls are slow in themselves too, which is no other trouble.
        is_named = np.isin(lost.tenant, [it.tenant for it in self.all if it.engine])
        self.all.sort(key=lambda it: -it.seconds @ ~(is_named[it.rows] & CAUSES[it.cause].is_own_work))

        # A trouble is worth telling if it is the largest for some tenant on some server.
        _, cell = np.unique(lost.tenant * len(self._total) + pool_ids, return_inverse=True)
        largest = self.largest_by(cell)[np.bincount(cell, lost.slow.any(0)) >= MIN_SLOW_CALLS]
        told = {0, *largest.tolist()}
        self.worth_telling = [
            trouble
            for number, trouble in enumerate(self.all)
            if (number in told or trouble.tenant >= 0 or CAUSES[trouble.cause].is_always_told)
            and not (trouble.cause == BEHIND_TENANTS and pool_ids[trouble.rows[0]] in named_pools)
        ]

    def largest_by(self, key: Array) -> Array:
        """For each value of `key` from 0, the place in `all` of its calls' largest trouble, or -1."""
        count = key.max() + 2  # the last is for calls whose key is -1
        sums = [np.bincount(key[trouble.rows] % count, trouble.seconds, count) for trouble in self.all]
        return np.asarray(np.argmax([np.zeros(count), *sums], axis=0)[:-1] - 1)

    def _add_cache_misses(self, pool_ids: Array) -> list[int]:
        """Each tenant's, with the time behind them. Return the pools in which that is most of the waiting."""
        lost, own, waited = self.lost, self._seconds["cache_miss"], self._seconds[BEHIND_TENANTS]
        del self._seconds["cache_miss"]
        before = np.bincount(pool_ids, waited)
        for misses in self.misses:
            tenant = misses["tenant_id"]
            is_own = lost.tenant == tenant
            seconds = own * is_own
            for time in lost.engines:
                behind = np.minimum((time.behind_misses(tenant) * time.slow).sum(0), waited[time.rows])
                seconds[time.rows] += behind
                waited[time.rows] -= behind
            rows = np.flatnonzero((seconds > 0) | (is_own & lost.has_missed & lost.counted))
            self.all.append(Trouble("cache_miss", rows, seconds[rows], tenant, misses=misses))
        return list(np.flatnonzero(2 * np.bincount(pool_ids, waited) < before))

    def _name_tenants(self, pool: list[EngineTime]) -> bool:
        rows = np.hstack([time.rows for time in pool])
        waited = self._seconds[BEHIND_TENANTS]
        suspects = {
            tenant: time
            for time in sorted(pool, key=lambda time: time.explained.sum())
            for tenant in time.suspects
            if 2 * time.harm_by_misses.get(tenant, 0) < 1
        }
        behind = {it: np.hstack([time.behind(it) * time.slow for time in pool]).sum(0) for it in suspects}
        total = self._total[rows]
        named = {}

        def share(tenant: int, is_victim: Array, total: Array = total) -> float:
            return float(behind[tenant] @ is_victim / max(total @ is_victim, TINY))

        # What a suspect suffers, mostly from itself, says nothing of the harm that it does.
        is_victim = total > 0
        for tenant in sorted(suspects, key=lambda tenant: -behind[tenant].sum()):
            others = is_victim & (self.lost.tenant[rows] != tenant)
            doubt = _doubt(pool, tenant)
            if others.sum() >= MIN_SLOW_CALLS and share(tenant, others) >= _MIN_SHARE * doubt:
                named[tenant] = doubt
                is_victim = others
        if 2 * sum(share(tenant, is_victim) for tenant in named) <= 1:
            return False
        for tenant, doubt in named.items():
            seconds = np.minimum(behind[tenant], waited[rows])
            waited[rows] -= seconds
            shown = round(share(tenant, is_victim, self._waited[rows]), _SHARE_DIGITS)
            felt = seconds > 0
            figures = suspects[tenant], shown, doubt, is_victim.sum()
            self.all.append(Trouble("noisy_tenant", rows[felt], seconds[felt], tenant, *figures))
        return True

    def _explain_full(self, pool: list[EngineTime]) -> None:
        """With no tenant to name, a replica may be overloaded, or a sample may hide the tenant."""
        slow_shares = [np.mean(self._total[time.rows] > 0) for time in pool]
        for time, slow_share in zip(pool, slow_shares, strict=True):
            if time.engine.busier_by and slow_share > FAR_MORE * min(slow_shares):
                self._move(time.rows, "overloaded_replica")
            elif (
                time.scale > 1
                and np.sum([*map(time.behind, time.suspects)]) > _MIN_SHARE * time.explained.sum()
            ):
                self._move(time.rows, "sampled")

    def _move(self, rows: Array, cause: str) -> None:
        self._seconds[cause][rows] += self._seconds[BEHIND_TENANTS][rows]
        self._seconds[BEHIND_TENANTS][rows] = 0


def _doubt(pool: list[EngineTime], tenant: int) -> float:
    """In a sample, each of a tenant's calls is an independent draw, and their squares add up to the variance
    of its harm. A sum of a few large terms errs by a factor, so two standard errors are taken on a log scale.
    """
    draws = np.hstack([0, *(time.harm_to_others(tenant).sum(0) for time in pool if time.scale > 1)])
    return float(np.exp(2 * np.linalg.norm(draws) / (draws.sum() or 1)))
