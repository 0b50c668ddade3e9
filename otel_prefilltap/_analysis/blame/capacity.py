"""When an engine was full: no slot was free, or the KV cache could not take the next prompt.

Neither limit is in the traces. The engine model's slots, or else the most that the engine ever held, stand
in for it, and are believed only if calls waited mainly at that level.
Waits at any other level point to load that the traces do not show.
"""

import numpy as np

from ..._engine import Array
from .calls import Visits
from .intervals import Intervals, Stretches

# Clients see one call end a little after the next began, and do not know the cache's blocks.
_SLOT_TOLERANCE, _CACHE_TOLERANCE = 0.05, 0.15
_NEAR_HIGHEST = 0.7
_BRIEF_SHARE = 0.002  # of the busy time: levels that last no longer come from such errors
_MIN_SHARE_WHEN_FULL = 0.5  # of the waiting that no prefill explains
_MIN_SHARE_OF_WAITING = 0.1  # for what no prefill explains to be more than noise


def when_full(
    visits: Visits, stretches: Stretches, waiting: Array, unexplained: Array, fitted_slots: int | None
) -> tuple[Array, Array]:
    """Whether the engine was full in each stretch, and how much of the limit each call holds.

    `waiting` is the seconds that calls spent queued in each stretch, and `unexplained` the part of it that
    no prefill accounts for.
    """
    running = Intervals.of_calls(visits.began, visits.ended)
    # Only the times of first tokens are certain, so only the streams that have one show the limit.
    decoding = Intervals.of_calls(visits.first_token, visits.ended)
    next_in_line = np.searchsorted(np.maximum.accumulate(visits.began), stretches.edges[:-1], "right")
    next_in_line = np.minimum(next_in_line, len(visits.row) - 1)

    slots = np.ones(len(visits.row))
    if unexplained.sum() > _MIN_SHARE_OF_WAITING * waiting.sum():
        limits = (slots, _SLOT_TOLERANCE, fitted_slots), (visits.context, _CACHE_TOLERANCE, None)
        for size, tolerance, fitted in limits:
            highest = _highest(stretches.total(decoding, size[decoding.call]), stretches.seconds)
            # A fit also finds few slots where calls that are not traced hold the rest.
            limit = fitted if fitted and _NEAR_HIGHEST * highest - 1 <= fitted < highest else highest
            held = stretches.total(running, size[running.call])
            full = (held > 0.5) & (held + size[next_in_line] > (1 - tolerance) * limit + 0.99)
            if unexplained[full].sum() >= _MIN_SHARE_WHEN_FULL * unexplained.sum():
                return full, size
    return np.zeros(len(waiting), bool), slots


def _highest(level: Array, seconds: Array) -> float:
    seconds_at = np.bincount(np.rint(level).astype(np.int64).clip(0), seconds)[1:]
    return float(1 + np.searchsorted(np.cumsum(seconds_at), (1 - _BRIEF_SHARE) * seconds_at.sum()))
