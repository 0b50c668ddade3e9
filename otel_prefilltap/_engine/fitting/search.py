"""Search for the step cost and the settings with which a run best reproduces what the clients saw.

The mismatch of a run is the mean absolute log ratio of its times to the observed ones, over each call's TTFT,
its decode and its longest gap between tokens. A round of the search tries the likely values of each setting,
then moves the costs by Gauss-Newton steps. A limit is kept only if it clearly lowers the mismatch, so None
means that the traffic never showed one. Nothing is random.

Where usage is missing, a prompt's tokens are a guess from its bytes. Such calls come in size groups, and each
group's factor on that guess is fitted with the costs.
"""

from collections.abc import Collection
from copy import copy
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ..arrays import Array
from ..cost import StepCost
from ..run import Arrivals, RunTimes, run
from ..scheduler import SchedulerSettings
from .estimate import MIN_FLOOR, MIN_PER_TOKEN, SAME_STEP_SECONDS, decoding_load, first_token_times
from .observed import EngineCalls
from .regression import robust_fit

_COSTS = len(StepCost._fields)
_MIN_COST = StepCost(MIN_FLOOR, MIN_PER_TOKEN)
_MAX_COST = StepCost(*[np.inf] * _COSTS)._replace(delay_per_token=5e-6)  # or it could stand in for prefill
_MIN_FACTOR, _MAX_FACTOR = 0.3, 3.0  # from a prefix cache's savings to Chinese and digits
_BUDGETS = [2**power for power in range(7, 16)]  # engines' budgets are powers of two, from 128 to 32,768
_MAX_CHUNKS = 32  # to the mean prompt; no engine is set to less, and such runs are slow
FOUND_SETTINGS = (
    "token_budget",
    "slots",
    "chunk_cap",
    "kv_tokens",
    "low_priority",
    "prefill_first",
    "prefill_workers",
)
CLEAR_GAIN = 0.06  # of the mismatch, for a limit to be believed
_AHEAD_PRIOR = 0.01  # in light traffic it looks just like a longer delay, and GPU engines do it by default
# Added to both sides of a ratio. No run knows where in a step a call arrived, so short times count for less.
_PADDING_STEPS = 8
_GAP_PADDING_STEPS = 2  # a gap is one whole step, wherever the call arrived
_PROBE = 0.15  # the share by which a cost is changed to measure its effect; less is lost in that noise
_MAX_EFFECT = (
    0.6  # of a probe on a time; a call that just misses a step jumps, which says nothing of the slope
)
_MOVES = 4  # for each measurement of the effects
_FURTHER = 1.5  # than the effects suggest, since their noise makes each move fall short
_DAMPING = 1e-4  # keeps a cost that has no effect where it is
_FULL_BATCHES = (0.75, 0.95, 1)  # quantiles of the batch's size, one of which is the limit on slots
_LIMIT_STEP = 1.05  # between the sizes of the KV cache that are tried
_GUESS_STEP, _MAX_REFINEMENTS = 1.25, 3  # for limits in guessed tokens, which end within 6%


def resized(arrivals: Arrivals, size_group: Array, factors: Array) -> Arrivals:
    factor = np.append(factors, 1.0)[size_group]
    return arrivals._replace(prompt=arrivals.prompt * factor, cached=arrivals.cached * factor)


def paired_waits(times: RunTimes, calls: EngineCalls) -> tuple[Array, Array]:
    """In the run and as observed: each call's TTFT, then the rest of each call (all of it, with no TTFT)."""
    first_token = np.where(np.isnan(times.first_token), times.ended, times.first_token)
    unseen = np.isnan(calls.ttft)
    model = np.concatenate([first_token, times.ended - np.where(unseen, 0, first_token)])
    return model, np.concatenate([calls.ttft, calls.total - np.where(unseen, 0, calls.ttft)])


class Search:
    """The best model so far. Its values are the fields of StepCost, then the size groups' factors."""

    def __init__(
        self,
        calls: EngineCalls,
        size_group: Array,
        cost: StepCost,
        factors: Array,
        settings: SchedulerSettings,
        fixed: Collection[str],
    ) -> None:
        self._calls, self._size_group, self._fixed = calls, size_group, fixed
        self._first_at = first_token_times(calls)
        # Many streams see one long step, which is still only one piece of evidence.
        repeated = np.abs(np.diff(calls.longest_gap, prepend=np.inf)) < SAME_STEP_SECONDS
        self._longest_gap = np.where(repeated, np.nan, calls.longest_gap)
        steps = np.repeat([_PADDING_STEPS, _PADDING_STEPS, _GAP_PADDING_STEPS], len(calls.row))
        self._padding = steps * cost.step(0, 0, 1, 0)
        self._lower = np.append(_MIN_COST, np.full(len(factors), _MIN_FACTOR))
        self._upper = np.append(_MAX_COST, np.full(len(factors), _MAX_FACTOR))
        self._values = np.append(cost, factors).clip(self._lower, self._upper)
        self.settings = settings
        self._residuals = self._run(self._values, settings)
        self._rounds = 0

    @property
    def cost(self) -> StepCost:
        return StepCost(*self._values[:_COSTS].tolist())

    @property
    def factors(self) -> Array:
        return self._values[_COSTS:]

    @property
    def arrivals(self) -> Arrivals:
        return resized(self._calls.arrivals, self._size_group, self.factors)

    @property
    def mismatch(self) -> float:
        return _mismatch(self._residuals)

    @property
    def penalised(self) -> float:
        return _penalised(self.settings, self._residuals)

    def improve(self) -> None:
        kv_tokens = self.choose_capacity()
        self.choose_steps()
        self.refine_capacity(kv_tokens)
        self.move_costs()
        self._rounds += 1

    def choose_ahead(self) -> None:
        """Try the other way, with the delay changed by the step that it adds or takes away."""
        cost = self.cost._replace(
            delay=self.cost.delay + self.cost.floor * (1 if self.settings.ahead else -1)
        )
        self._choose([{"ahead": not self.settings.ahead}], np.append(cost, self.factors).clip(self._lower))

    def choose_workers(self) -> None:
        """Try more prefill workers, each slower by as much, since a burst shows only their speed together."""
        found, cost = self.settings.prefill_workers, self.cost
        for count in sorted({found + 1, 2 * found}) if "prefill_workers" not in self._fixed else ():
            slower = cost._replace(
                per_token=cost.per_token * count / found, per_pair=cost.per_pair * count / found
            )
            other = copy(self)
            other._values, other.settings = (
                np.append(slower, self.factors),
                replace(self.settings, prefill_workers=count),
            )
            other._residuals = other._run(other._values, other.settings)
            other.move_costs()
            self._choose([{"prefill_workers": count}], other._values)

    def _run(self, values: Array, settings: SchedulerSettings) -> Array:
        arrivals = resized(self._calls.arrivals, self._size_group, values[_COSTS:])
        times = run(arrivals, StepCost(*values[:_COSTS].tolist()), settings)
        model, observed = paired_waits(times, self._calls)
        model, observed = np.append(model, times.longest_gap), np.append(observed, self._longest_gap)
        seen = observed >= 0
        ratios: Array = np.log((model.clip(0) + self._padding)[seen] / (observed + self._padding)[seen])
        return ratios

    def choose_capacity(self) -> list[int | None]:
        """What limits the calls that run at once. Returns the sizes of KV cache that it tried."""
        calls = self._calls._replace(arrivals=self.arrivals)
        batch, context = decoding_load(calls, self._first_at, self._first_at[~np.isnan(calls.ttft)])
        # A limit that was reached shows as the largest batch, give or take the timing of its ends.
        slots = [None, *(round(np.quantile(batch, share)) or 1 for share in _FULL_BATCHES)]
        kv_tokens = [None, *(round(context.max() * by) for by in _LIMIT_STEP ** np.arange(-2, 2))]
        self._choose(
            [{"slots": each, "kv_tokens": None} for each in slots]
            + [{"slots": None, "kv_tokens": each} for each in kv_tokens]
        )
        return kv_tokens

    def refine_capacity(self, kv_tokens: list[int | None]) -> None:
        if found := self.settings.slots:
            self._choose([{"slots": found + 1}, {"slots": max(found - 1, 1)}])
            self._choose([{"kv_tokens": each} for each in kv_tokens])
        self._refine("kv_tokens", np.sqrt(_LIMIT_STEP), 2)

    def choose_steps(self) -> None:
        """What goes into a step."""
        # A small budget and a cap on chunks both shorten steps, and both a cap and a low priority let calls
        # overtake, so they are tried side by side.
        arrivals = self.arrivals
        longest = (arrivals.prompt - arrivals.cached).max()
        budgets = [None, *self._near(self.settings.token_budget)]
        caps = [each for each in self._near(self.settings.chunk_cap) if each < longest]
        self._choose(
            [
                {"token_budget": budget, "chunk_cap": None, "low_priority": tenants}
                for budget, tenants in product(budgets, {frozenset(), self._overtaken()})
            ]
            + [{"token_budget": None, "chunk_cap": cap, "low_priority": frozenset()} for cap in caps]
        )
        if "prefill_first" not in self._fixed and not self.settings.prefill_workers:
            # Large mixed steps look much like it, so budgets go with it.
            other = {"prefill_first": not self.settings.prefill_first, "chunk_cap": None}
            self._choose([other | {"token_budget": each} for each in budgets[::2]])
        if cap := self.settings.chunk_cap:
            self._choose([{"token_budget": each} for each in _BUDGETS if each > cap])
        if (self._size_group >= 0).any():  # in guessed tokens, these are no round numbers either
            self._refine("token_budget", _GUESS_STEP, _MAX_REFINEMENTS)
            self._refine("chunk_cap", _GUESS_STEP, _MAX_REFINEMENTS)

    def _refine(self, name: str, by: float, times: int) -> None:
        """Try a limit that much lower and higher, and then ever closer."""
        for _ in range(times):
            if limit := getattr(self.settings, name):
                self._choose([{name: round(limit / by)}, {name: round(limit * by)}])
            by = np.sqrt(by)

    def _near(self, found: int | None) -> list[int]:
        """Every usual value in the first round, and later those that better costs could make the best."""
        found = found or self.settings.token_budget or _BUDGETS[-2]
        least = (self._calls.arrivals.prompt - self._calls.arrivals.cached).mean() / _MAX_CHUNKS
        return [
            each
            for each in _BUDGETS
            if each > least and (not self._rounds or abs(np.log2(each / found)) <= 2)
        ]

    def _overtaken(self) -> frozenset[int]:
        """The tenants for whom a later arrival mostly got its first token sooner."""
        calls, tenant = self._calls, self._calls.arrivals.tenant
        overtaken = calls.first_token_of_later(0) < calls.arrivals.at + calls.ttft - SAME_STEP_SECONDS
        return frozenset(np.flatnonzero(2 * np.bincount(tenant, overtaken) > np.bincount(tenant)).tolist())

    def _choose(self, changes: list[dict[str, Any]], values: Array | None = None) -> None:
        """Keep the best of these changes to the settings, if any is better. `values` come with them."""
        tried, values = (
            [(self.settings, self._residuals, self._values)],
            self._values if values is None else values,
        )
        for change in changes:
            free = {name: value for name, value in change.items() if name not in self._fixed}
            settings = replace(self.settings, **free)
            if all(settings != other for other, *_ in tried):
                tried.append((settings, self._run(values, settings), values))
        self.settings, self._residuals, self._values = min(tried, key=lambda each: _penalised(*each[:2]))

    def move_costs(self) -> None:
        probes = self._probes()
        effects = np.column_stack(
            [self._run(self._values + probe, self.settings) - self._residuals for probe in np.diag(probes)]
        )
        effects = effects.clip(-_PROBE, _MAX_EFFECT)
        reach = 1.0
        for _ in range(_MOVES):
            lower, upper = ((bound - self._values) / probes for bound in (self._lower, self._upper))
            move = robust_fit(effects, -self._residuals, lower, upper, damping=_DAMPING)
            values = (self._values + reach * move * probes).clip(self._lower, self._upper)
            residuals = self._run(values, self.settings)
            if _mismatch(residuals) < self.mismatch:
                self._values, self._residuals, reach = values, residuals, _FURTHER
            else:
                reach /= _FURTHER**2

    def _probes(self) -> Array:
        """For each value, a change that adds about _PROBE to the times that it bears on."""
        cost, prompt = self.cost, self.arrivals.prompt
        long_prompt = np.average(prompt, weights=prompt)
        loads = decoding_load(self._calls, self._first_at, self._first_at)
        batch, context = (max(each.mean(), 1) for each in loads)
        step = cost.step(0, 0, batch, context)
        per_token = cost.per_token + cost.per_pair * long_prompt / 2
        wait = step + cost.delay + per_token * np.median(prompt)
        units = StepCost(
            floor=step,
            per_token=per_token,
            per_pair=2 * per_token / long_prompt,
            per_decode=step / batch,
            per_context=step / context,
            free_tokens=wait / per_token,
            delay=wait,
            delay_per_token=min(per_token, _MAX_COST.delay_per_token / _PROBE),
            per_prefill=wait,
        )
        probes: Array = _PROBE * np.append(units, self.factors)
        return probes


def _mismatch(residuals: Array) -> float:
    return float(np.abs(residuals).mean())


def count_settings(settings: SchedulerSettings) -> int:
    return sum(bool(getattr(settings, name)) for name in FOUND_SETTINGS)


def _penalised(settings: SchedulerSettings, residuals: Array) -> float:
    return _mismatch(residuals) * (1 + CLEAR_GAIN * count_settings(settings) - _AHEAD_PRIOR * settings.ahead)
