"""Run arrays of calls through the scheduler, on a simulated clock."""

from math import inf
from typing import NamedTuple

import numpy as np

from .cost import Array, StepCost
from .scheduler import Job, Scheduler, SchedulerSettings


class Arrivals(NamedTuple):
    """A call at each position, in any order."""

    at: Array  # seconds
    prompt: Array  # tokens, including those that are cached
    cached: Array
    output: Array  # tokens; 0 for embeddings
    tenant: Array  # integers
    priority: Array  # integers; lower goes first
    patience: Array  # seconds after `at` when the client hangs up, or infinity

    def where(self, keep: Array | slice) -> "Arrivals":
        return Arrivals(*(column[keep] for column in self))


class RunTimes(NamedTuple):
    """Seconds from each call's arrival. NaN for what a call that was cancelled did not reach."""

    started: Array  # the start of the first step that computed any of its prompt
    first_token: Array
    ended: Array


def run(calls: Arrivals, cost: StepCost, settings: SchedulerSettings) -> RunTimes:
    order = np.argsort(calls.at, kind="stable")
    calls = calls.where(order)
    fields = (calls.prompt, calls.output.astype(int), calls.cached, calls.tenant, calls.priority)
    jobs = list(map(Job, *(field.tolist() for field in fields)))
    arrivals, patience = calls.at.tolist(), calls.patience.tolist()
    scheduler = Scheduler(cost, settings)
    for job, at, seconds in zip(jobs, arrivals, patience, strict=True):
        scheduler.submit(job, at)
        if seconds < inf:
            scheduler.cancel(job, at + seconds)
    now = -inf
    while scheduler.busy:
        now = scheduler.step(now, jump=True)
    times = np.empty((3, len(jobs)))
    times[0, order] = [job.started_at for job in jobs] - calls.at
    times[1, order] = [job.first_token_at for job in jobs] - calls.at
    times[2, order] = [job.ended_at for job in jobs] - calls.at
    return RunTimes(*times)
