"""Fit a model to an engine's calls, from several starting points."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import largest_first
from ..calls import EngineCalls
from ..cost import StepCost
from ..scheduler import SchedulerSettings
from .estimate import estimate_alone, estimate_backlog, estimate_cost
from .judge import CLOSE_ERROR, HOPELESS_ERROR, EngineFit
from .search import Search

MIN_CALLS = 20  # with a first token: fewer would fit any model
FEW_CALLS = 120  # up to this many, every starting point is tried
MAX_FIT_CALLS = 800  # a fit takes a few milliseconds for each, and more hardly make it better
_MAX_UNSIZED_SHARE = 0.2  # of calls, with neither tokens nor bytes; more leave the load unknown
_MAX_RESIZED_TENANTS = 6  # each costs the fit a few runs
_GPU_TOKENS_PER_FLOOR = 200  # about what one computes in the time that it takes to read the weights
_MOST_STREAMS = 0.8  # the others may have met a hiccup, or have gaps that are not known
_MAX_ROUNDS = 3  # later ones gain next to nothing
_WORTHWHILE_GAIN = 0.1  # stop when a round cuts the mismatch by less than this share


def can_fit(calls: EngineCalls) -> bool:
    return bool(np.sum(calls.ttft > 0) >= MIN_CALLS and np.mean(calls.prompt <= 1) <= _MAX_UNSIZED_SHARE)


def fit_engine(
    calls: EngineCalls, known: Mapping[str, Any] = {}, similar: EngineFit | None = None
) -> EngineFit:
    """The best model of calls that `can_fit`. It also corrects the largest tenants' guessed sizes.

    `known` holds settings that are not searched for, such as `ahead` (vLLM's async scheduling).
    `similar` is the fit of another replica, as one more starting point.
    """
    guessed = largest_first(np.bincount(calls.tenant, calls.prompt * calls.size_guessed))
    estimate, factors = estimate_cost(calls, guessed[:_MAX_RESIZED_TENANTS])
    alone = estimate_alone(calls)

    def search_from(cost: StepCost, **settings: Any) -> Search:
        return Search(calls, cost, SchedulerSettings(**{"ahead": True, **settings, **known}), known, factors)

    # Few calls leave many false optima, and are quick to run, so there every starting point is tried.
    try_all = len(calls) <= FEW_CALLS and not similar
    # The delay of an estimate includes the wait for the call's first step, which the simulation adds itself.
    searches = [
        search_from(cost._replace(delay=cost.delay - (ahead + 1 / 2) * cost.floor), ahead=ahead)
        for cost in (estimate, alone)
        for ahead in ([known["ahead"]] if "ahead" in known else [True, False] if try_all else [True])
    ]
    # Where prompts are short and alike, the estimates take a step's cost for its tokens'. A GPU's are cheap.
    usual = StepCost(estimate.floor, estimate.floor / _GPU_TOKENS_PER_FLOOR, delay=estimate.floor)
    first = search_from(usual, prefill_first=True)
    others = [first] if all(first.mismatch < search.mismatch for search in searches) else []
    if calls.found_no_queue.sum() * MIN_CALLS < len(calls):
        searches.append(search_from(estimate_backlog(calls, MIN_CALLS)))
    if similar:
        searches.append(search_from(similar.cost, **vars(similar.settings)))
    for search in sorted(searches, key=lambda search: search.mismatch):
        search.improve()
        # A run that is off by more than the times themselves is not of this kind of engine at all.
        if not (try_all or CLOSE_ERROR < search.fit.worst_error < 1):
            break
    best = min(searches, key=lambda search: search.mismatch)
    # Streams that hardly pause while calls wait may have other workers for prompts, or only small chunks.
    seldom_pause = np.mean(2 * calls.longest_gap < np.nanmedian(calls.ttft)) > _MOST_STREAMS
    if known.get("prefill_workers", seldom_pause):
        others.append(search_from(alone, ahead=False, slots=best.settings.slots, prefill_workers=1))
    for search in others:
        search.move_costs()  # or settings would be chosen to make up for costs that are far off
        search.improve()
    best = min([best, *others], key=lambda search: search.penalised)
    for _ in range(_MAX_ROUNDS if try_all or best.fit.worst_error < HOPELESS_ERROR else 0):
        before = best.mismatch
        if best.settings.prefill_workers:
            best.choose_workers()
        else:
            best.choose_ahead()
        best.improve()
        if best.mismatch > (1 - _WORTHWHILE_GAIN) * before:
            break
    return best.fit
