"""Run arrays of calls through the scheduler, on a simulated clock."""

from math import inf
from typing import NamedTuple

import numpy as np

from .arrays import Array
from .calls import Arrivals
from .cost import StepCost
from .scheduler import Scheduler, SchedulerSettings
from .waiting import Job

_MIN_SHARED_SHARE = 0.05  # of calls, with the same number of cached tokens


class RunTimes(NamedTuple):
    """Seconds from each call's arrival. NaN for what a call that was cancelled did not reach."""

    started: Array  # the start of the first step that computed any of its prompt
    first_token: Array
    ended: Array
    longest_gap: Array  # between two of its tokens


def run(calls: Arrivals, cost: StepCost, settings: SchedulerSettings) -> RunTimes:
    fields = (
        calls.prompt,
        calls.output.astype(int),
        calls.cached,
        calls.tenant,
        _shared_tokens(calls.cached),
    )
    jobs = list(map(Job, *(field.tolist() for field in fields)))
    scheduler = Scheduler(cost, settings)
    for job, at, seconds in zip(jobs, calls.at.tolist(), calls.patience.tolist(), strict=True):
        scheduler.submit(job, at)
        if seconds < inf:
            scheduler.cancel(job, at + seconds)
    # For each step that gave tokens: its end, and the streams' gap, with any steps of only prompts before it.
    steps = [(now := calls.at.min(initial=0).item(), 0.0)]
    while scheduler.busy:
        began = now
        now = scheduler.step(now, jump=True)
        if not scheduler.is_pausing:
            steps.append((now, now - scheduler.last_step_at + began - steps[-1][0]))
    ends, gaps = np.array([*steps, (inf, 0), (inf, 0)]).T
    moments = np.array([(job.started_at, job.first_token_at, job.ended_at) for job in jobs]).T
    first, stop = np.searchsorted(ends[:-2], moments[1:], "right")
    # A stream that began within a pause felt only the rest of it.
    longest = np.fmax(
        (gaps[first] - (moments[1] - ends[first - 1]).clip(0)) * (stop > first),
        np.maximum.reduceat(gaps, np.ravel([first + 1, stop], "F"))[::2] * (stop > first + 1),
    )
    return RunTimes._make([*moments - calls.at, longest])


def _shared_tokens(cached: Array) -> Array:
    """A cached prefix of a common length is a system prompt. Any other is the call's own history."""
    _, length, counts = np.unique(cached, return_inverse=True, return_counts=True)
    return np.where(counts[length] > max(1, _MIN_SHARED_SHARE * len(cached)), cached, 0)
