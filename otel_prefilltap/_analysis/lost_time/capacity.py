"""When an engine was full: no slot was free, or the KV cache could not take the next prompt.

Neither limit is in the traces. The most that the engine held for any length of time stands in for it, and is
believed only if calls waited mainly at that level. So no queue is claimed unless waits follow load.
"""

import numpy as np

from ..._engine import Array
from .intervals import Intervals, Stretches
from .visits import Visits

# An engine counts as full within this share of its limit. Clients see one call end a little after the next
# began, their hosts' clocks differ, and they do not know the cache's blocks.
_TOLERANCE = 0.25
_BRIEF_SHARE = 0.01  # of the busy time: levels that last no longer come from such errors
_MIN_SHARE_OF_WAITING = 0.1  # that no prefill explains, for a limit to be looked for


def when_full(
    visits: Visits, stretches: Stretches, waiting: Array, unexplained: Array
) -> tuple[Array, Array]:
    """Whether the engine was full in each stretch, and how much of the limit each call holds.

    `waiting` is the seconds that calls spent queued in each stretch, and `unexplained` the part of it that
    no prefill accounts for.
    """
    slots = np.ones(len(visits.arrived))
    if unexplained.sum() > _MIN_SHARE_OF_WAITING * waiting.sum():
        running = Intervals.of_calls(visits.began, visits.ended)
        # Only the times of first tokens are certain, so only the streams that have one show the limit.
        decoding = Intervals.of_calls(visits.first_token, visits.ended)
        next_in_line = np.searchsorted(
            np.maximum.accumulate(visits.began)[:-1], stretches.edges[:-1], "right"
        )
        for size in slots, visits.context:
            limit = _highest(stretches.total(decoding, size[decoding.call]), stretches.seconds)
            held = np.rint(stretches.total(running, size[running.call]))
            full = (held > 0) & (held + size[next_in_line] >= (1 - _TOLERANCE) * limit + 1)
            if 2 * unexplained[full].sum() >= unexplained.sum():
                return full, size
    return np.zeros(len(waiting), bool), slots


def _highest(level: Array, seconds: Array) -> float:
    seconds_at = np.bincount(np.rint(level).astype(np.int64).clip(0), seconds)[1:]
    return float(1 + np.searchsorted(np.cumsum(seconds_at), (1 - _BRIEF_SHARE) * seconds_at.sum()))
