"""Find the step cost and the settings with which a run best reproduces what the clients saw.

The mismatch of a run is the mean absolute log ratio of its times to the observed ones, for each call's first
token and for its decode. From a first estimate, the search takes turns: it tries the likely values of each
setting, then moves the costs by Gauss-Newton steps. A limit is kept only if it clearly lowers the mismatch,
so None means that the traffic never showed one. The number of runs is fixed, and nothing is random.

Where usage is missing, a prompt's tokens are a guess from its bytes. Such calls come in size groups, and each
group's factor on that guess is fitted with the costs.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from .cost import Array, StepCost
from .estimate import MIN_FLOOR, MIN_PER_TOKEN, decoding_load, estimate_cost, first_token_times
from .observed import EngineCalls
from .regression import robust_fit
from .run import Arrivals, RunTimes, run
from .scheduler import SchedulerSettings

MIN_CALLS = 20  # with a first token: fewer would fit any model
MAX_ERROR = 0.2  # good fits of real engines are under half of this
_MAX_DELAY = 0.1  # no engine takes longer to take in a request, so more was spent somewhere else
_MAX_DELAY_PER_TOKEN = 5e-6  # tokenizing; with no bound it could stand in for prefill
_SIZE_FACTORS = (0.3, 3.0)  # from a prefix cache's savings to Chinese and digits
_CLEAR_GAIN = 0.03  # of the mismatch, for a limit to be believed
_TIMING_NOISE = 0.005  # added to both sides of a ratio, so that very short times do not dominate
_PROBE = 0.05  # the share by which a cost is changed to measure its effect
_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_COSTS = len(StepCost._fields)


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


def resized(arrivals: Arrivals, size_group: Array, factors: Array) -> Arrivals:
    """Group -1 holds the calls whose tokens were counted."""
    factor = np.append(factors, 1.0)[size_group]
    return arrivals._replace(prompt=arrivals.prompt * factor, cached=arrivals.cached * factor)


def judge(calls: EngineCalls, cost: StepCost, settings: SchedulerSettings) -> EngineFit:
    """How well this model reproduces these calls."""
    model, observed = _waits(run(calls.arrivals, cost, settings), calls)
    count = len(calls.row)
    missed = observed - model
    outside = max(0.0, cost.delay - _MAX_DELAY)

    def share(part: Array, whole: Array) -> float:
        return float(np.nansum(part) / max(np.nansum(whole), _TIMING_NOISE))

    return EngineFit(
        cost,
        settings,
        error=share(np.abs(missed[:count]), observed[:count]),
        decode_error=share(np.abs(missed[count:]), observed[count:]),
        unexplained=min(1.0, share(np.maximum(missed[:count] + outside, 0), observed[:count])),
    )


def fit_engine(calls: EngineCalls, size_group: Array | None = None) -> tuple[EngineFit, Array]:
    """The best model of these calls, of which MIN_CALLS have a first token, and each size group's factor."""
    size_group = np.full(len(calls.row), -1) if size_group is None else size_group
    cost, factors = estimate_cost(calls, size_group)
    # Scheduling ahead shifts every other value a little, so each way gets a search of its own.
    searches = [_Search(calls, size_group, cost, factors, ahead) for ahead in (False, True)]
    for search in searches:
        search.improve()
    search = min(searches, key=lambda search: search.mismatch)
    search.improve()
    cost, arrivals = search.unpack(search.values)
    return judge(calls._replace(arrivals=arrivals), cost, search.settings), search.values[_COSTS:]


def _waits(times: RunTimes, calls: EngineCalls) -> tuple[Array, Array]:
    """In the run and as observed: each call's TTFT, then the rest of each call (all of it, with no TTFT)."""
    first_token = np.where(np.isnan(times.first_token), times.ended, times.first_token)
    unseen = np.isnan(calls.ttft)
    model = np.concatenate([first_token, times.ended - np.where(unseen, 0, first_token)])
    return model, np.concatenate([calls.ttft, calls.total - np.where(unseen, 0, calls.ttft)])


class _Search:
    """`values` holds the fields of StepCost, then the size groups' factors."""

    def __init__(
        self, calls: EngineCalls, size_group: Array, cost: StepCost, factors: Array, ahead: bool
    ) -> None:
        self._calls, self._size_group = calls, size_group
        # The estimate's delay holds the wait for the next step.
        cost = cost._replace(delay=cost.delay - cost.floor * (0.5 + ahead))
        self._lower, self._upper = (
            np.concatenate([bound, np.full(len(factors), factor)])
            for bound, factor in zip(
                (StepCost(MIN_FLOOR, MIN_PER_TOKEN), [np.inf] * (_COSTS - 1) + [_MAX_DELAY_PER_TOKEN]),
                _SIZE_FACTORS,
                strict=True,
            )
        )
        self.values = np.concatenate([cost, factors]).clip(self._lower, self._upper)
        self.settings = SchedulerSettings(ahead=ahead)
        self._residuals = self._run(self.values, self.settings)

    def unpack(self, values: Array) -> tuple[StepCost, Arrivals]:
        arrivals = resized(self._calls.arrivals, self._size_group, values[_COSTS:])
        return StepCost(*values[:_COSTS].tolist()), arrivals

    def _run(self, values: Array, settings: SchedulerSettings) -> Array:
        cost, arrivals = self.unpack(values)
        model, observed = _waits(run(arrivals, cost, settings), self._calls)
        seen = observed >= 0
        ratios: Array = np.log((model[seen].clip(0) + _TIMING_NOISE) / (observed[seen] + _TIMING_NOISE))
        return ratios

    @property
    def mismatch(self) -> float:
        return _mismatch(self._residuals)

    def improve(self) -> None:
        self._choose_settings()
        self._move_costs()

    def _choose_settings(self) -> None:
        calls = self._calls._replace(arrivals=self.unpack(self.values)[1])
        first_at = first_token_times(calls)
        batch, context = decoding_load(calls, first_at, first_at[~np.isnan(calls.ttft)])
        longest = (calls.arrivals.prompt - calls.arrivals.cached).max()
        # A limit that was reached shows as the largest batch, give or take the timing of its ends.
        slots = [None, *(round(np.quantile(batch, q)) or 1 for q in (0.75, 0.95, 1))]
        kv_tokens = [None, *(round(context.max() * by) for by in (0.95, 1, 1.05))]
        self._choose(
            [{"slots": each} for each in slots] + [{"kv_tokens": each, "slots": None} for each in kv_tokens]
        )
        # A cap on one prompt's chunk and a small budget both shorten steps, so they are tried side by side.
        self._choose(
            [{"token_budget": each, "chunk_cap": None} for each in (None, *_BUDGETS)]
            + [{"token_budget": None, "chunk_cap": each} for each in _BUDGETS if each < longest]
        )
        if cap := self.settings.chunk_cap:
            self._choose([{"token_budget": each} for each in _BUDGETS if each > cap])
        self._choose([{"kv_tokens": each} for each in kv_tokens])
        if (self._size_group >= 0).any():  # in guessed tokens, a limit is no round number
            for name, by in product(("token_budget", "chunk_cap"), (1.25, 1.1, 1.04)):
                if limit := getattr(self.settings, name):
                    self._choose([{name: round(limit / by)}, {name: round(limit * by)}])

    def _choose(self, changes: list[dict[str, Any]]) -> None:
        tried = [(self.settings, self._residuals)]
        for change in changes:
            settings = replace(self.settings, **change)
            if all(settings != other for other, _ in tried):
                tried.append((settings, self._run(self.values, settings)))
        self.settings, self._residuals = min(
            tried, key=lambda each: _mismatch(each[1]) * (1 + _CLEAR_GAIN * _count_limits(each[0]))
        )

    def _move_costs(self) -> None:
        probes = self._probes()
        effects = np.column_stack(
            [self._run(self.values + probe, self.settings) - self._residuals for probe in np.diag(probes)]
        )
        # A call that just misses a step jumps. That says nothing about the slope.
        effects = effects.clip(-_PROBE, 4 * _PROBE)
        reach = 1.0
        for _ in range(4):
            lower, upper = ((bound - self.values) / probes for bound in (self._lower, self._upper))
            move = robust_fit(effects, -self._residuals, lower, upper, damping=1e-4)
            values = (self.values + reach * move * probes).clip(self._lower, self._upper)
            residuals = self._run(values, self.settings)
            if _mismatch(residuals) < _mismatch(self._residuals):
                self.values, self._residuals, reach = values, residuals, 1.5
            else:
                reach /= 2.5

    def _probes(self) -> Array:
        """For each value, a change that adds about _PROBE to the steps that it bears on."""
        cost, arrivals = self.unpack(self.values)
        long_prompt = np.average(arrivals.prompt, weights=arrivals.prompt)
        first_at = first_token_times(self._calls)
        batch, context = (max(each.mean(), 1) for each in decoding_load(self._calls, first_at, first_at))
        step = cost.step(0, 0, batch, context)
        per_token = cost.per_token + cost.per_pair * long_prompt / 2
        wait = step + cost.delay + per_token * np.median(arrivals.prompt)
        units = step, per_token, 2 * per_token / long_prompt, step / batch, step / context
        others = wait / per_token, wait, min(per_token, _MAX_DELAY_PER_TOKEN / _PROBE)
        probes: Array = _PROBE * np.concatenate([units, others, self.values[_COSTS:]])
        return probes


def _mismatch(residuals: Array) -> float:
    return float(np.abs(residuals).mean())


def _count_limits(settings: SchedulerSettings) -> int:
    return sum(map(bool, (settings.token_budget, settings.slots, settings.chunk_cap, settings.kv_tokens)))
