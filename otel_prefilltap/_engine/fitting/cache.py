"""Guess how much of each prompt a prefix cache held, where the server does not say.

A call that found no other prompt ahead of it waited only for its own new tokens. Those that waited longest
for their size missed the cache, which gives the cost of a token, and so the others' new tokens. A call that
did wait behind others is taken to have its tenant's usual share, if its wait allows that many.
"""

import numpy as np

from ..arrays import Array, weighted_quantile
from .estimate import MIN_PER_TOKEN
from .observed import EngineCalls

_QUICKEST = 0.1  # the quantile of waits that stands for a prompt with nothing to compute
_MISSES = 0.75  # the quantile of time per token, weighted by time, that stands for a miss
_MAX_HIT_SHARE = 0.7  # a call that seems to have computed more of its prompt than this computed all of it


def guess_cached(calls: EngineCalls, unknown: Array) -> Array:
    """Each call's cached tokens: as they are, or a guess for those that are `unknown`."""
    arrivals, unhindered = calls.arrivals, (calls.ttft > 0) & calls.found_no_queue
    if not unhindered.any():
        return arrivals.cached
    work = (calls.ttft - np.quantile(calls.ttft[unhindered], _QUICKEST)).clip(0)
    rates = (work / arrivals.prompt)[unhindered]
    per_token = max(weighted_quantile(rates, work[unhindered], _MISSES), MIN_PER_TOKEN)

    new_share = np.fmin(work / per_token / arrivals.prompt, 1)
    new, whole = (np.bincount(arrivals.tenant, arrivals.prompt * unhindered * by) for by in (new_share, 1))
    usual = ((new + 1) / (whole + 1))[arrivals.tenant]
    new_share = np.where(unhindered, new_share, np.minimum(new_share, usual))
    return np.where(
        unknown & (new_share < _MAX_HIT_SHARE), (1 - new_share) * arrivals.prompt, arrivals.cached
    )
