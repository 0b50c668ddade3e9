"""Find each call's prefill: from the start of the first step that computed its prompt to its first token.

A run of the scheduler drifts from the real one, and a call that it puts one step off is wrong by a whole
step. So the steps are rebuilt around the observed first tokens, each of which marks the end of a step. The
calls whose first tokens came together form a group. Prompts are computed in order, so all but the group's
earliest call, its leader, began in its last step. If the leader was already waiting when the previous group's
last step was planned, it took what was left of that step's budget, which made that step a full one. The
fitted costs divide the time between two groups into steps, and give the length of a step that follows a quiet
time.

That fails where a cap on chunks lets prompts overtake each other, where first tokens come from another worker
than the prompts' own, or where many calls are not streamed. There the run is used, scaled to each observed
wait.
"""

import numpy as np

from ..arrays import TINY, Array
from ..calls import EngineCalls
from ..run import run
from .estimate import SAME_STEP_SECONDS, decoding_load, first_token_times
from .judge import EngineFit
from .stretches import CARRIED, stretch

_STRETCH_CALLS = 20_000  # split at a time, which bounds memory
_TOLERANCE = 0.15  # the share by which a real step may differ from its fitted cost
_MAX_UNSEEN_SHARE = 0.2  # of prompt tokens, in calls with no first token
_MAX_IDLE_DELAY = 0.005  # where calls never overlap, the fit cannot tell a longer delay from prefill
_MAX_IDLE_SLOWDOWN = 2  # a wait beyond this many times the fitted cost was for something unseen
_MAX_REORDERING = 0.2  # seconds by which tokenizing and the network may swap two arrivals
_NO_BUDGET = 1 / TINY


def split_waits(calls: EngineCalls, fit: EngineFit) -> Array:
    """Each call's prefill, or NaN where it has no first token or its wait was not for the engine."""
    prefills = []
    ended_at = calls.ended_at
    for start in range(0, len(calls), _STRETCH_CALLS):
        part = stretch(calls, start, min(start + _STRETCH_CALLS, len(calls)), ended_at)
        new_tokens = part.new_tokens * (part.row != CARRIED)
        unseen = new_tokens[np.isnan(part.ttft)].sum() > _MAX_UNSEEN_SHARE * new_tokens.sum()
        is_blurred = fit.settings.chunk_cap or fit.settings.prefill_workers
        found = _from_run(part, fit) if is_blurred or unseen else _from_first_tokens(part, fit)
        prefills.append(np.minimum(found, part.ttft)[part.row != CARRIED])
    return np.concatenate(prefills)


def _from_run(calls: EngineCalls, fit: EngineFit) -> Array:
    times = run(calls, fit.cost, fit.settings)
    return (1 - times.started / times.first_token) * calls.ttft


def _from_first_tokens(calls: EngineCalls, fit: EngineFit) -> Array:
    cost, settings, first_at = fit.cost, fit.settings, first_token_times(calls)
    order = np.argsort(first_at, kind="stable")
    order = order[np.isfinite(np.fmax(calls.ttft, calls.total))[order]]
    group = np.cumsum(np.diff(first_at[order], prepend=-np.inf) > SAME_STEP_SECONDS) - 1
    order = order[np.lexsort((calls.at[order], group))]
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    prefill = np.full(len(first_at), np.nan)
    if not len(starts):
        return prefill

    # From here on, each array has a value for each group.
    leader = order[starts]
    end = np.minimum.reduceat(first_at[order], starts)
    tokens = np.add.reduceat(calls.new_tokens.clip(1)[order], starts)
    pairs = np.add.reduceat(calls.pairs[order], starts)
    # Streams share a prompt's steps only where the two mix.
    batch, context = np.multiply(decoding_load(calls, first_at, end - SAME_STEP_SECONDS), settings.mixes)
    decode_step = cost.step(0, 0, batch, context)
    budget = ((settings.token_budget or _NO_BUDGET) - batch).clip(1)

    def step(size: Array) -> Array:
        return np.asarray(decode_step + cost.work(size, pairs * size / tokens))

    full = step(budget)
    full_steps = np.ceil(tokens / budget) - 1
    remainder = step(tokens - full_steps * budget)
    alone = full_steps * full + remainder
    reached_at = (calls.at + cost.delay_of(calls))[leader]
    gap = np.diff(end, prepend=-np.inf)
    available = np.minimum(gap, end - reached_at)
    was_waiting = reached_at < end - gap

    # Did the leader get a share of the previous group's last step? Either it was there in time, and nothing
    # kept it out, or its group finished too soon to have done without.
    step_before = np.where(was_waiting, _previous(np.minimum(gap, full)), decode_step)
    planned_at = end - full - settings.ahead * np.where(full_steps > 0, full, step_before)
    could_be_kept_out = settings.slots or settings.kv_tokens
    max_gap = alone if could_be_kept_out else alone + 2 * full
    in_time = (reached_at < _previous(planned_at)) & (gap < max_gap)
    too_soon = was_waiting & (gap < (1 - _TOLERANCE) * alone - decode_step)
    began_earlier = (in_time | too_soon) & (_previous(available / full) > 1 - _TOLERANCE)
    ends_full = np.append(began_earlier[1:], False)

    # The time of the group's own steps is the whole gap, if they followed the previous group's directly.
    expected = np.where(ends_full, (full_steps + 1) * full, alone)
    planned_next = reached_at < end - gap - settings.ahead * _previous(np.minimum(alone, full))
    followed = began_earlier | (planned_next & (gap < (1 + _TOLERANCE) * expected + decode_step))
    own_steps = np.where(followed, gap, available.clip(expected / 2, expected))
    # On an idle engine there was nothing to wait for, whatever the fitted cost says.
    idle = calls.found_idle[leader]
    waited = end - np.minimum(reached_at, calls.at[leader] + _MAX_IDLE_DELAY)
    own_steps = np.where(idle, np.minimum(waited, _MAX_IDLE_SLOWDOWN * expected).clip(own_steps), own_steps)
    last_step = np.select(
        [ends_full, began_earlier],
        [
            own_steps / np.round(own_steps / full).clip(1),
            own_steps - full * np.floor(own_steps / full - _TOLERANCE).clip(0, full_steps),
        ],
        own_steps * remainder / alone,
    )
    prefill[order] = last_step[group]
    prefill[leader] = own_steps + began_earlier * _previous(last_step)

    # No queue holds a call on an idle engine, or while later calls pass it. That was hidden reasoning, say.
    prefill[leader[idle & (waited > _MAX_IDLE_SLOWDOWN * expected + cost.delay)]] = np.nan
    if not settings.low_priority:
        prefill[calls.first_token_of_later(_MAX_REORDERING) < first_at - prefill] = np.nan
    return prefill


def _previous(values: Array) -> Array:
    return np.append(0, values[:-1])
