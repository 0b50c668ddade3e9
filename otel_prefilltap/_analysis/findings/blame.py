"""Who waited for whom: the table of lost time, added up by victim and by cause."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..._engine.arrays import Array, largest_first
from ..lost_time.engine import BEHIND_TENANTS
from ..lost_time.table import LostTime
from ..result import Blame, Delay

_NOTICEABLE_SECONDS = 1e-4  # less is rounding
OTHER_TENANTS, UNEXPLAINED = -1, -2  # in place of a `tenant_id`
_CAUSES_PER_VICTIM = 10  # nobody reads further
_MAX_PASSES, _PASSED_CALLS = 100, 2 * 10**6  # each tenant's share takes a pass over the calls
BEHIND_NO_CALL = {"unexplained", "unseen_load", "outside_engine", "sampled", "unknown_replicas", "stalls"}
_largest = partial(largest_first, least=_NOTICEABLE_SECONDS)


def unexplained_seconds(lost: LostTime, rows: Array) -> Array:
    """The time for which these calls were queued or stalled behind no traced call."""
    parts = (lost.seconds[cause][:, rows] for cause in lost.seconds.keys() & BEHIND_NO_CALL)
    return sum(parts, np.zeros((2, len(rows))))


def delays(lost: LostTime) -> Iterator[tuple[Array, int, Array]]:
    """An engine's rows, whom they waited for, and their seconds before the first token and after it.

    Where calls are slow, only what made them slow counts, so that a tenant's share is the one in the verdict.
    """
    felt = lost.slow if lost.slow.any() else np.tile(lost.counted, (2, 1))
    passes = np.clip(_PASSED_CALLS // len(lost.tenant), _CAUSES_PER_VICTIM, _MAX_PASSES)
    for time in lost.engines:
        rows = time.rows
        yield rows, UNEXPLAINED, unexplained_seconds(lost, rows) * felt[:, rows]
        unnamed = lost.seconds[BEHIND_TENANTS][:, rows]
        for tenant in _largest(time.harm)[:passes]:
            seconds = np.minimum(time.behind(tenant), unnamed)
            unnamed = unnamed - seconds
            yield rows, tenant, seconds * felt[:, rows]
        yield rows, OTHER_TENANTS, unnamed * felt[:, rows]


def add_up(lost: LostTime) -> tuple[list[Blame], list[Delay], list[Delay]]:
    """Each victim's largest causes; its time behind the other tenants; and its time behind no traced call."""
    tenants = lost.tenants
    pairs = []
    by_cause = defaultdict[int, Array](lambda: np.zeros((2, len(tenants))))
    for rows, cause, seconds in delays(lost):
        by_cause[cause] += [np.bincount(lost.tenant[rows], part, len(tenants)) for part in seconds]
    unexplained = by_cause[UNEXPLAINED].sum(0)
    others = np.sum([*by_cause.values()], axis=(0, 1)) - unexplained
    causes = [cause for cause in by_cause if cause >= 0]
    for victim, behind in enumerate(np.transpose([by_cause[cause].sum(0) for cause in causes])):
        for at in _largest(behind)[:_CAUSES_PER_VICTIM]:
            queued, stalled = by_cause[causes[at]][:, victim].tolist()
            pairs.append(Blame(tenants[victim], queued + stalled, tenants[causes[at]], queued, stalled))
            others[victim] -= behind[at]

    def listed(seconds: Array) -> list[Delay]:
        return [Delay(tenants[victim], float(seconds[victim])) for victim in _largest(seconds)]

    return sorted(pairs, key=lambda pair: -pair.seconds), listed(others), listed(unexplained)
