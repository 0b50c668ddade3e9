"""Fit a model to an engine's calls, and say how far it can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array
from .cost import StepCost
from .estimate import estimate_alone, estimate_cost
from .observed import EngineCalls
from .run import run
from .scheduler import SchedulerSettings
from .search import Search, paired_waits

MIN_CALLS = 20  # with a first token: fewer would fit any model
MAX_ERROR = 0.2  # fits of real engines are within 0.15, and hidden replicas or load give 0.3 or more
_MAX_DELAY = 0.1  # no engine takes longer to take in a request, so more was spent somewhere else
_CLOSE_ERROR = 0.06  # no other starting point is tried
_MAX_ROUNDS = 3
_WORTHWHILE_GAIN = 0.05  # of the mismatch, for another round to follow


@dataclass(frozen=True)
class EngineFit:
    cost: StepCost
    settings: SchedulerSettings
    error: float  # the sum of the run's errors in TTFT, over the sum of observed TTFTs
    decode_error: float  # the same for the time after the first token
    unexplained: float  # the share of the observed TTFT that the traced calls do not account for

    @property
    def trusted(self) -> bool:
        return max(self.error, self.decode_error, self.unexplained) <= MAX_ERROR


def judge(calls: EngineCalls, cost: StepCost, settings: SchedulerSettings) -> EngineFit:
    """How well this model reproduces these calls."""
    model, observed = paired_waits(run(calls.arrivals, cost, settings), calls)
    count = len(calls.row)
    missed = observed - model
    outside = max(0.0, cost.delay - _MAX_DELAY)

    def share(part: Array, whole: Array) -> float:
        return float(np.nansum(part) / (np.nansum(whole) or 1))

    return EngineFit(
        cost,
        settings,
        error=share(np.abs(missed[:count]), observed[:count]),
        decode_error=share(np.abs(missed[count:]), observed[count:]),
        unexplained=min(1.0, share(np.maximum(missed[:count] + outside, 0), observed[:count])),
    )


def fit_engine(
    calls: EngineCalls, size_group: Array | None = None, known: Mapping[str, Any] = {}
) -> tuple[EngineFit, Array]:
    """The best model of these calls, of which MIN_CALLS have a first token, and each size group's factor.

    `size_group` is -1 for a call whose tokens were counted. `known` holds settings that are not searched for.
    """
    size_group = np.full(len(calls.row), -1) if size_group is None else size_group

    def begin(cost: StepCost, ahead: bool) -> Search:
        search = Search(
            calls, size_group, cost, factors, SchedulerSettings(**{"ahead": ahead, **known}), known
        )
        search.improve()
        return search

    def result(search: Search) -> EngineFit:
        return judge(calls._replace(arrivals=search.arrivals), search.cost, search.settings)

    # Scheduling ahead shifts every other value a little, so each way gets a search of its own.
    cost, factors = estimate_cost(calls, size_group)
    best = min((begin(cost, ahead) for ahead in (False, True)), key=lambda search: search.mismatch)
    if result(best).error > _CLOSE_ERROR:
        best = min(
            best, begin(estimate_alone(calls), best.settings.ahead), key=lambda search: search.mismatch
        )
    for _ in range(_MAX_ROUNDS):
        before = best.mismatch
        best.improve()
        if best.mismatch > (1 - _WORTHWHILE_GAIN) * before:
            break
    return result(best), best.factors
