"""First estimates of the step cost, straight from observed times.

Whatever the scheduler does, a reply's decode lasts its own steps plus the work of the prompts that finished
meanwhile. And a call that had no other prompt to wait for got its first token after its own work and about
a step. Both are linear in the costs, so one regression gives them.
"""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array, sum_until
from ..calls import EngineCalls
from ..cost import StepCost
from .regression import robust_fit

SAME_STEP_SECONDS = 0.004  # tokens of one step reach their clients within this of each other
MIN_FLOOR, MIN_PER_TOKEN = 1e-4, 1e-8  # seconds; no engine is that quick, and neither may be zero
_ROUNDS = 3  # of dropping the third of the calls that waited longest for their size
_LEAST_SHARE = 0.1  # of calls, taken to have had the engine most nearly to themselves
_CONTEXT_SHARE = 8e-6  # a token's KV cache over the weights, in bytes, for a typical 8B model


def first_token_times(calls: EngineCalls) -> Array:
    """As observed, or else as if the reply had been decoded at the usual pace."""
    decode = (np.median(calls.paces) if calls.is_paced.any() else 0.0) * calls.steps.clip(0)
    guessed = np.nan_to_num(calls.total - decode).clip(0)
    return calls.at + np.where(np.isnan(calls.ttft), guessed, calls.ttft)


def decoding_load(calls: EngineCalls, first_at: Array, at: Array) -> tuple[Array, Array]:
    """How many calls were decoding at these times, and their tokens of context."""
    ended_at = np.maximum(calls.ended_at - SAME_STEP_SECONDS, first_at + MIN_FLOOR)
    origin = calls.at[0]
    rate = calls.output * np.isfinite(calls.total) / np.maximum(ended_at - first_at, SAME_STEP_SECONDS)
    values = np.column_stack([np.ones(len(calls)), calls.prompt - rate * (first_at - origin), rate])
    count, tokens, growth = (sum_until(first_at, values, at) - sum_until(ended_at, values, at)).T
    return count, tokens + growth * (at - origin)


def _least_hindered(calls: EngineCalls, first_at: Array) -> Array:
    """The calls whose wait overlapped the fewest other waits."""
    timed = calls.ttft > 0
    waiting = np.searchsorted(calls.at, first_at) - np.searchsorted(np.sort(first_at), calls.at)
    return np.asarray(timed & (waiting <= np.quantile(waiting[timed], _LEAST_SHARE)))


def _free_tokens(calls: EngineCalls, floor: float, per_token: float) -> float:
    """Compute is hidden for part of the time that the weights take to read, but never a usual prompt's."""
    return min(floor / max(per_token, MIN_PER_TOKEN), float(np.median(calls.new_tokens))) / 2


def estimate_alone(calls: EngineCalls) -> StepCost:
    """The cost by the quickest calls, with no assumption about which calls shared an engine."""
    timed = calls.ttft > 0
    features = (
        np.column_stack([np.ones(len(calls)), calls.new_tokens, calls.pairs])[timed] / calls.ttft[timed, None]
    )
    # Over a narrow range of sizes, attention alone would fit too. So it is bounded.
    upper = [np.inf, np.inf, np.median((calls.ttft / calls.prompt)[timed]) / calls.prompt.max()]
    for _ in range(_ROUNDS):
        delay, per_token, per_pair = found = robust_fit(features, upper=upper)
        features = features[features @ found >= np.quantile(features @ found, 1 / _ROUNDS)]
    floor = max(np.quantile(calls.paces, _LEAST_SHARE) if calls.is_paced.any() else 0, MIN_FLOOR)
    per_token, free_tokens = max(per_token, MIN_PER_TOKEN), _free_tokens(calls, floor, per_token)
    return StepCost(floor, per_token, per_pair, 0.0, floor * _CONTEXT_SHARE, free_tokens, delay)


def estimate_backlog(calls: EngineCalls, at_least: int) -> StepCost:
    """Where a queue never emptied, no call shows its own cost. But the engine then computed prompts as fast
    as it could, which the first tokens of so many calls in a row show.
    """
    first_at = first_token_times(calls)
    order = np.argsort(first_at)
    done = np.cumsum(calls.new_tokens.clip(1)[order])
    per_token = np.median(np.diff(first_at[order][::at_least]) / np.diff(done[::at_least]))
    return StepCost(_LEAST_SHARE * estimate_alone(calls).floor, (1 - _LEAST_SHARE) * per_token)


def estimate_cost(calls: EngineCalls, tenants: Sequence[int] = ()) -> tuple[StepCost, dict[int, float]]:
    """The cost, and for each of `tenants` the factor by which its prompts are larger than was guessed."""
    first_at, ended_at, steps = first_token_times(calls), calls.ended_at, calls.steps
    used = np.append(calls.is_paced, _least_hindered(calls, first_at))
    observed = np.append(calls.after_first, calls.ttft)[used]
    moments = first_at + np.array([[_LEAST_SHARE], [1 / 2], [1 - _LEAST_SHARE]]) * (ended_at - first_at)
    batch, context = np.mean([decoding_load(calls, first_at, at) for at in moments], axis=0)
    zero = np.zeros(len(calls))
    one = np.ones(len(calls))

    def regress(free_tokens: float, *groups: Array) -> Array:
        """Each group of calls has a cost a token of its own."""
        work = np.column_stack([calls.pairs, *(calls.new_tokens - free_tokens).clip(0) * groups])
        before, after = (sum_until(first_at, work, at + SAME_STEP_SECONDS) for at in (first_at, ended_at))
        in_decode = np.column_stack([steps, steps * batch, steps * context, zero, after - before])
        in_wait = np.column_stack([one, zero, zero, one, work])
        return robust_fit(np.concatenate([in_decode, in_wait])[used] / observed[:, None])

    floor, *_, per_token = regress(0.0, one)
    free_tokens = _free_tokens(calls, floor, per_token)
    groups = [calls.size_guessed & (calls.tenant == tenant) for tenant in tenants]
    floor, per_decode, per_context, delay, per_pair, per_token, *rates = regress(
        free_tokens, one - sum(groups), *groups
    )
    per_token = max(per_token or np.median(rates or 0), MIN_PER_TOKEN)
    cost = max(floor, MIN_FLOOR), per_token, per_pair, per_decode, per_context, free_tokens, delay
    return StepCost(*map(float, cost)), dict(zip(tenants, np.divide(rates, per_token), strict=True))
