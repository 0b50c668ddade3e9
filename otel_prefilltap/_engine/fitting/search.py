"""Search for the step cost and the settings with which a run best reproduces what the clients saw.

The mismatch of a run is the mean absolute log ratio of its times to the observed ones, over each call's TTFT,
its decode and its longest gap between tokens. A round of the search tries the likely values of each setting,
then moves the costs by Gauss-Newton steps. A limit is kept only if it clearly lowers the mismatch, so None
means that the traffic never showed one. Nothing is random.

Where usage is missing, a prompt's tokens are a guess from its bytes. A tenant's factor on that guess is
fitted with the costs.
"""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ..arrays import Array, largest_first
from ..calls import EngineCalls
from ..cost import StepCost
from ..scheduler import SchedulerSettings
from .estimate import MIN_FLOOR, MIN_PER_TOKEN, SAME_STEP_SECONDS, decoding_load, first_token_times
from .judge import EngineFit, judge, paired_times
from .regression import robust_fit

_COSTS = len(StepCost._fields)
_MIN_COST = StepCost(MIN_FLOOR, MIN_PER_TOKEN)
_MAX_COST = StepCost(*[np.inf] * _COSTS)._replace(delay_per_token=5e-6)  # or it could stand in for prefill
_FACTOR_BOUNDS = [[0.3], [3.0]]  # from a prefix cache's savings to Chinese and digits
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
# A gap is one whole step, wherever the call arrived, so the last row of `paired_times` needs less.
_PADDING_STEPS = np.vstack([8, 8, 2])
_PROBE = 0.15  # the share by which a cost is changed to measure its effect; less is lost in that noise
# Of a probe on a time. A call that just misses a step jumps, which says nothing of the slope.
_MAX_EFFECT = 0.6
_MOVES = 4  # for each measurement of the effects
_FURTHER = 1.5  # than the effects suggest, since their noise makes each move fall short
_DAMPING = 1e-4  # keeps a cost that has no effect where it is
_FULL_BATCHES = (0.75, 0.95, 1)  # quantiles of the batch's size, one of which is the limit on slots
_LIMIT_STEP = 1.05  # between the sizes of the KV cache that are tried
_GUESS_STEP, _MAX_REFINEMENTS = 1.25, 3  # for limits in guessed tokens, which end within 6%


class Search:
    """The best model so far, and how its run differs from the calls.

    Its values are the fields of StepCost, then the factors on guessed sizes. Others are tried on copies.
    """

    def __init__(
        self,
        calls: EngineCalls,
        cost: StepCost,
        settings: SchedulerSettings,
        fixed: Collection[str],
        factors: Mapping[int, float] = {},
    ) -> None:
        # Many streams see one long step, which is still only one piece of evidence.
        repeated = np.abs(np.diff(calls.longest_gap, prepend=np.inf)) < SAME_STEP_SECONDS
        self._given = replace(calls, longest_gap=np.where(repeated, np.nan, calls.longest_gap))
        self._fixed, self._factors, self._rounds = fixed, factors, 0
        self._first_at = first_token_times(calls)
        self._padding = _PADDING_STEPS * cost.step()
        self._bounds = np.hstack([[_MIN_COST, _MAX_COST], np.tile(_FACTOR_BOUNDS, len(factors))])
        self._run(np.clip([*cost, *factors.values()], *self._bounds), settings)

    def _run(self, values: Array, settings: SchedulerSettings) -> None:
        self._values, self._cost, self.settings = values, StepCost(*values[:_COSTS].tolist()), settings
        self._factors = dict(zip(self._factors, values[_COSTS:], strict=True))
        self._calls = self._given.resized(self._factors)
        times = paired_times(self._calls, self._cost, settings)
        model, observed = (times.clip(0) + self._padding)[:, times[1] >= 0]
        self._residuals = np.log(model / observed)
        self.mismatch: float = abs(self._residuals).mean()
        self.penalised = self.mismatch * (
            1 + CLEAR_GAIN * count_settings(settings) - _AHEAD_PRIOR * settings.ahead
        )

    def _trial(self, values: Array, **changes: Any) -> "Search":
        other = copy(self)
        other._run(values, replace(self.settings, **changes))
        return other

    def _keep_best(self, *trials: "Search") -> None:
        best = min(self, *trials, key=lambda each: each.penalised)
        vars(self).update(vars(best))  # all that `_run` sets; the rest is the same in every copy

    def _values_with(self, **costs: float) -> Array:
        return np.append(self._cost._replace(**costs), self._values[_COSTS:])

    @property
    def fit(self) -> EngineFit:
        return judge(self._given, self._cost, self.settings, self._factors)

    def improve(self) -> None:
        kv_tokens = self.choose_capacity()
        self.choose_steps()
        self.refine_capacity(kv_tokens)
        self.move_costs()
        self._rounds += 1

    def choose_ahead(self) -> None:
        """Try the other way, with the delay changed by the step that it adds or takes away."""
        cost = self._cost
        ahead = self.settings.ahead
        delay = max(cost.delay + (cost.floor if ahead else -cost.floor), 0)
        if "ahead" not in self._fixed:
            self._keep_best(self._trial(self._values_with(delay=delay), ahead=not ahead))

    def choose_workers(self) -> None:
        """Try more prefill workers, each slower by as much, since a burst shows only their speed together."""
        found = self.settings.prefill_workers
        cost = self._cost
        for count in sorted({found + 1, 2 * found}) if "prefill_workers" not in self._fixed else ():
            by = count / found
            slower = self._values_with(per_token=cost.per_token * by, per_pair=cost.per_pair * by)
            other = self._trial(slower, prefill_workers=count)
            other.move_costs()
            self._keep_best(other)

    def choose_capacity(self) -> list[int | None]:
        """What limits the calls that run at once. Returns the sizes of KV cache that it tried."""
        batch, context = decoding_load(self._calls, self._first_at, self._first_at[self._given.ttft >= 0])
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
        longest = self._calls.new_tokens.max()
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
        if self._factors:  # in guessed tokens, these are no round numbers either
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
        least = self._given.new_tokens.mean() / _MAX_CHUNKS
        return [
            each
            for each in _BUDGETS
            if each > least and (not self._rounds or abs(np.log2(each / found)) <= 2)
        ]

    def _overtaken(self) -> frozenset[int]:
        """The tenants for whom a later arrival mostly got its first token sooner."""
        calls = self._given
        overtaken = calls.first_token_of_later(0) < calls.first_at - SAME_STEP_SECONDS
        return frozenset(largest_first(np.bincount(calls.tenant, overtaken - 1 / 2)))

    def _choose(self, changes: list[dict[str, Any]]) -> None:
        """Keep the best of these changes to the settings, if any is better."""
        tried = [self]
        for change in changes:
            free = {name: value for name, value in change.items() if name not in self._fixed}
            if replace(self.settings, **free) not in (each.settings for each in tried):
                tried.append(self._trial(self._values, **free))
        self._keep_best(*tried)

    def move_costs(self) -> None:
        probes = self._probes()
        reach = 1.0
        effects = np.column_stack(
            [self._trial(values)._residuals - self._residuals for values in self._values + np.diag(probes)]
        ).clip(-_PROBE, _MAX_EFFECT)
        for _ in range(_MOVES):
            lower, upper = (self._bounds - self._values) / probes
            move = robust_fit(effects, -self._residuals, lower, upper, damping=_DAMPING)
            moved = self._trial((self._values + reach * move * probes).clip(*self._bounds))
            reach = _FURTHER if moved.mismatch < self.mismatch else reach / _FURTHER**2
            self._keep_best(moved)

    def _probes(self) -> Array:
        """For each value, a change that adds about _PROBE to the times that it bears on."""
        cost = self._cost
        prompt = self._calls.prompt
        long_prompt = np.average(prompt, weights=prompt)
        loads = decoding_load(self._given, self._first_at, self._first_at)
        batch, context = (max(each.mean(), 1) for each in loads)
        step = cost.step(0, 0, batch, context)
        per_token = cost.per_token + cost.per_pair * long_prompt / 2
        wait = step + cost.delay + per_token * np.median(prompt)
        return _PROBE * self._values_with(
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


def count_settings(settings: SchedulerSettings) -> int:
    return sum(bool(getattr(settings, name)) for name in FOUND_SETTINGS)
