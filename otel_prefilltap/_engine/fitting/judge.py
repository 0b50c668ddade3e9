"""How well a model reproduces what the clients saw, and so how far it can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..calls import Arrivals, EngineCalls
from ..cost import StepCost
from ..run import run
from ..scheduler import SchedulerSettings

MAX_ERROR = 0.2  # fits of real engines are within 0.15, and hidden replicas or load give 0.3 or more
CLOSE_ERROR = 0.1  # a fit within this ends the search for a starting point, and for other explanations
HOPELESS_ERROR = 2 * MAX_ERROR  # neither more rounds nor more calls bring such a fit within MAX_ERROR
MAX_DELAY_SECONDS = 0.1  # no engine takes longer to accept a request, so more was spent elsewhere


@dataclass(frozen=True)
class EngineFit:
    cost: StepCost
    settings: SchedulerSettings
    size_factors: Mapping[int, float]  # see `EngineCalls.resized`
    error: float  # the sum of the run's errors in TTFT, over the sum of observed TTFTs
    decode_error: float  # the same for the time after the first token
    unexplained: float  # the share of the observed TTFT that the traced calls do not account for

    @property
    def worst_error(self) -> float:
        return max(self.error, self.decode_error)

    @property
    def trusted(self) -> bool:
        return max(self.worst_error, self.unexplained) <= MAX_ERROR

    def alone(self, calls: Arrivals) -> Array:
        return self.cost.alone(calls, self.settings.chunk_cap or self.settings.token_budget or np.inf)


def longest_alone(cost: StepCost, calls: Arrivals) -> Array:
    """No engine reads a prompt more slowly than it writes. A longer wait was a backlog, whatever fits."""
    return np.asarray(MAX_DELAY_SECONDS + (calls.prompt + 2) * cost.step())


def paired_times(calls: EngineCalls, cost: StepCost, settings: SchedulerSettings) -> Array:
    """In a run and as observed: each call's TTFT, its rest (all of it, with no TTFT) and its longest gap."""
    _, first_token, ended, longest_gap = run(calls, cost, settings)
    first_token = np.where(np.isnan(first_token), ended, first_token)
    model = [first_token, ended - first_token * np.isfinite(calls.ttft), longest_gap]
    return np.array([model, [calls.ttft, calls.total - np.nan_to_num(calls.ttft), calls.longest_gap]])


def judge(
    calls: EngineCalls, cost: StepCost, settings: SchedulerSettings, size_factors: Mapping[int, float] = {}
) -> EngineFit:
    model, observed = paired_times(calls := calls.resized(size_factors), cost, settings)
    # The simulation cannot know where in a step a call arrived, so half a step either way is no error.
    missed = observed - model
    half_step = cost.step() / 2
    wait, decode, _ = missed - missed.clip(-half_step, half_step)
    too_slow = cost.alone(calls) - longest_alone(cost, calls)
    outside_engine = too_slow.clip(max(0.0, cost.delay - MAX_DELAY_SECONDS))

    def share(part: Array, whole: Array) -> float:
        return float(np.nansum(part) / (np.nansum(whole) or 1))

    errors = share(abs(wait), observed[0]), share(abs(decode), observed[1])
    unexplained = min(1.0, share((wait + outside_engine).clip(0), observed[0]))
    return EngineFit(cost, settings, size_factors, *errors, unexplained)
