"""When an engine was full: no slot was free, or the KV cache could not take the next prompt.

Neither limit is in the traces. The most that the engine held for any length of time stands in for it, and is
believed only if calls waited mainly at that level. So no queue is claimed unless waits follow load.
"""

import numpy as np

from ..._engine.arrays import TINY, Array, weighted_quantile
from ..intervals import Intervals, Stretches
from .visits import Visits

# An engine counts as full within this share of its limit. Clients see one call end a little after the next
# began, their hosts' clocks differ, and they do not know the cache's blocks.
_TOLERANCE = 0.25
_BRIEF_SHARE = 0.01  # of the busy time: levels that last no longer come from such errors
_MIN_SHARE_OF_WAITING = 0.1  # that no prefill explains, for a limit to be looked for


def when_full(
    visits: Visits, stretches: Stretches, queued: Intervals, behind_no_prompt: Array
) -> tuple[Array, Intervals]:
    """For each stretch, one over all that was held if the engine was full, and else 0. And the running calls,
    weighted by what each holds.

    `behind_no_prompt` is the share of each stretch that no prefill accounts for.
    """
    _, began, first_token, ended, *_ = stretches.places
    running = Intervals.of_calls(began, ended)
    waiting = stretches.total(queued) * stretches.seconds
    unexplained = waiting * behind_no_prompt
    if unexplained.sum() > _MIN_SHARE_OF_WAITING * waiting.sum():
        # Only the times of first tokens are certain, so only the streams that have one show the limit.
        decoding = Intervals.of_calls(first_token, ended)
        next_in_line = np.searchsorted(
            np.maximum.accumulate(visits.began)[:-1], stretches.edges[:-1], "right"
        )
        for size in np.ones(len(began)), visits.context:
            level = np.rint(stretches.total(decoding, size[decoding.call]))
            limit = max(1, weighted_quantile(level, stretches.seconds * (level > 0), 1 - _BRIEF_SHARE))
            running.weight = size[running.call]
            held = stretches.total(running, running.weight)
            full = (np.rint(held) > 0) & (held + size[next_in_line] >= (1 - _TOLERANCE) * limit + 1)
            if 2 * unexplained[full].sum() >= unexplained.sum():
                # Calls that the traces lack hold slots too.
                untraced = np.interp(stretches.edges[:-1], visits.at, visits.untraced) * running.weight.mean()
                return full / (held + untraced).clip(TINY), running
    return np.zeros(len(waiting)), running
