"""Try changes, more traffic and other numbers of replicas, and keep what is best for the SLO.

A change is better if more calls meet their SLO, and then if the tenants' TTFT p95 is lower. One that lets a
queue grow without end is no remedy, whoever waits in it, nor is one after which fewer calls meet the SLO.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .change import FLAGS, Change
from .deployment import Deployment, Outcome
from .prediction import smallest_kv_cache

MAX_REPLICAS, MIN_TRAFFIC, MAX_TRAFFIC = 64, 1 / 8, 16.0
_TAIL_WEIGHT = 0.05  # halving every tenant's TTFT p95 is worth 3.5 points of the share that meets the SLO
_MIN_GAIN = 0.01  # in that score: less is within the model's error
_COSTLY_HANDICAP = 0.02  # a change that takes hardware or a special scheduler must be this much better
_SUSPECTS = 2  # the tenants that bring the most work, which are tried under a limit and at low priority
_LIMITS = (1, 2, 4, 8, 16)  # calls at once on each replica
_CHUNKS = (64, 128, 256, 512, 1024, 2048, 4096)
_TRAFFIC_STEPS = 7  # of bisection, which ends within 4%


class Limit(NamedTuple):
    """The furthest value that meets the SLO, or None. They differ where the KV cache's size would decide."""

    likely: float | None
    cautious: float | None


def score(deployment: Deployment, outcome: Outcome) -> float:
    """Zero for no change."""
    if not deployment.keeps_up(outcome):
        return -np.inf
    before, after = deployment.unchanged.figures, outcome.figures
    share, share_before, share_now = (
        each.attainment().share or 0.0 for each in (after, before, deployment.observed)
    )
    if round(share, 2) < round(share_now, 2):
        return -np.inf
    return share - share_before - _TAIL_WEIGHT * float(np.log(after.tail_ratio(before)))


def best_changes(deployment: Deployment, suspects: list[int] | None = None) -> list[Change]:
    """Each kind of change at its best value, the best first. Those that would not help are left out."""
    ranked = []
    for values in _candidates(deployment, _heaviest(deployment) if suspects is None else suspects):
        scores = [score(deployment, deployment.run(change)) for change in values]
        handicap = _COSTLY_HANDICAP if any(each.replicas or each.fair for each in values) else 0.0
        if scores and max(scores) - handicap >= _MIN_GAIN:
            # Of the values that do about as well, the mildest, which comes last.
            at = max(at for at, each in enumerate(scores) if each >= max(scores) - _MIN_GAIN / 2)
            ranked.append((scores[at] - handicap, values[at]))
    return [change for _, change in sorted(ranked, key=lambda each: -each[0])]


def best_pair(deployment: Deployment, changes: list[Change]) -> Change | None:
    """The best change that needs no more hardware together with another, if that beats it."""
    if len(free := [change for change in changes if not change.replicas]) < 2:
        return None
    first, *others = free
    pairs = [replace(other, **first.given) for other in others if first.given.keys() != other.given.keys()]
    scored = [(score(deployment, deployment.run(pair)), pair) for pair in pairs]
    gain, pair = max(scored, key=lambda each: each[0], default=(-np.inf, None))
    return pair if gain >= score(deployment, deployment.run(first)) + _MIN_GAIN else None


def headroom(deployment: Deployment, meets: Callable[[Outcome], bool]) -> Limit:
    """The largest multiple of the traffic that meets the SLO."""

    def largest(passes: Callable[[Change], bool]) -> float | None:
        good, bad = (1.0, MAX_TRAFFIC) if passes(Change()) else (MIN_TRAFFIC, 1.0)
        if not passes(Change(traffic=good)):
            return None
        if passes(Change(traffic=bad)):
            return bad
        for _ in range(_TRAFFIC_STEPS):
            middle = (good * bad) ** 0.5
            good, bad = (middle, bad) if passes(Change(traffic=middle)) else (good, middle)
        return round(good, 2)

    return _both_ways(deployment, meets, largest)


def fewest_replicas(deployment: Deployment, meets: Callable[[Outcome], bool]) -> Limit:
    def fewest(passes: Callable[[Change], bool]) -> float | None:
        bad, good = 0, 1
        while not passes(Change(replicas=None if good == len(deployment.fits) else good)):
            if good >= MAX_REPLICAS:
                return None
            bad, good = good, 2 * good
        while good - bad > 1:
            middle = (good + bad) // 2
            change = Change(replicas=None if middle == len(deployment.fits) else middle)
            bad, good = (bad, middle) if passes(change) else (middle, good)
        return good

    return _both_ways(deployment, meets, fewest)


def _both_ways(
    deployment: Deployment,
    meets: Callable[[Outcome], bool],
    find: Callable[[Callable[[Change], bool]], float | None],
) -> Limit:
    in_doubt = False

    def likely(change: Change) -> bool:
        nonlocal in_doubt
        outcome = deployment.run(change)
        in_doubt |= meets(outcome) and smallest_kv_cache(deployment, outcome) is not None
        return meets(outcome)

    found, known_tokens = find(likely), round(deployment.unchanged.peak_kv_tokens)
    return Limit(
        found, find(lambda change: meets(deployment.run(change, known_tokens))) if in_doubt else found
    )


def _candidates(deployment: Deployment, suspects: list[int]) -> Iterator[list[Change]]:
    """A list for each kind of change that the engine allows, from the most drastic value to the mildest."""
    software, found, replicas = (
        deployment.software or "vllm",
        deployment.fits[0].settings,
        len(deployment.fits),
    )
    longest = float(np.max(deployment.calls.arrivals.prompt - deployment.calls.arrivals.cached))
    if software in FLAGS["chunk_cap"] and not deployment.full_kv_tokens:  # or calls would be preempted
        yield [Change(chunk_cap=size) for size in _CHUNKS if longest / 128 <= size < longest]
    if software in FLAGS["token_budget"]:
        budget = found.token_budget or 2 ** round(np.log2(2 * longest))
        sizes = (budget // 8, budget // 4, budget // 2, budget * 4, budget * 2)
        yield [Change(token_budget=size) for size in sizes if size >= max(_CHUNKS[1], found.slots or 0)]
    if found.slots:
        yield [Change(slots=found.slots * factor) for factor in (8, 4, 2)]
    several_tenants = np.count_nonzero(deployment.observed.calls) > 1
    for name in filter(None, (deployment.tenants[tenant] for tenant in suspects if several_tenants)):
        yield [Change(limits={name: calls * replicas}) for calls in _LIMITS]
        if software in FLAGS["low_priority"]:
            yield [Change(low_priority=(name,))]
    if several_tenants:
        yield [Change(fair=True)]
    if replicas > 1:
        yield [Change(replicas=replicas)]
    yield [Change(replicas=replicas + 1)]


def _heaviest(deployment: Deployment) -> list[int]:
    """By the work of their prompts, and by the time for which their replies hold a slot."""
    calls, cost = deployment.calls, deployment.fits[0].cost
    work = cost.prompt_work(calls.arrivals.prompt, calls.arrivals.cached)
    held = np.nan_to_num(calls.ended_at - calls.arrivals.at - np.nan_to_num(calls.ttft))
    shares = np.bincount(calls.arrivals.tenant, work / max(work.sum(), 1e-9) + held / max(held.sum(), 1e-9))
    return [int(tenant) for tenant in np.argsort(-shares)[:_SUSPECTS] if shares[tenant] > 0]
