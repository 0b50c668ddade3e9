"""Try changes, more traffic and other numbers of replicas, and keep what is best for the SLO.

A change is for the victims: every tenant but those that the report names. Each counts the same, however many
calls it sends. A change is better if it brings more of them within their SLO, then if more of their calls
meet it, and then if their TTFT p95 is lower by enough to notice.
Of values that do equally well, the mildest is given. One that lets their queue grow without end is no remedy.
"""

from bisect import bisect_left
from collections.abc import Iterator
from math import log
from typing import Any

import numpy as np

from ..._types import Json
from ..engines.table import NOTICED_SECONDS
from ..remedies import MIN_CHUNK_TOKENS
from .change import FLAGS, Change, likely_software
from .deployment import Deployment, Outcome
from .prediction import smallest_kv_cache

MAX_REPLICAS, MAX_TRAFFIC = 64, 16.0  # where a search gives up; nobody plans further from one measurement
MIN_TRAFFIC = 2 / MAX_TRAFFIC
_TRAFFIC_STEP = 1.03  # between the multiples that are tried, as the model is no more exact
_TAIL_WEIGHT = 0.05  # halving every victim's TTFT p95 is worth 3.5 points of the share that meets the SLO
_MIN_GAIN = 0.01  # in that score: less is within the model's error
# The values that are tried for each setting, from the most drastic to the mildest.
_CHUNK_FACTORS = (1, 2, 4, 8, 16)  # times the least: a small part of the longest prompt
_LEAST_CHUNK_SHARE = 1 / 64  # of the power of two above that prompt
_BUDGET_FACTORS = (1 / 8, 1 / 4, 1 / 2, 4, 2)  # times today's
_SLOT_FACTORS = (8, 4, 2)
_MOST_LIMITED_CALLS = 16  # or the slots, if there are more


def score(deployment: Deployment, outcome: Outcome) -> float:
    if not deployment.keeps_up(outcome):
        return -np.inf
    figures = outcome.figures
    victims = deployment.observed.calls > 0
    victims[list(deployment.culprits)] = False
    within = ~figures.missing(deployment.slo_share) + figures.met / figures.judged.clip(1)
    tails = np.log(np.fmax(figures.percentiles[:, 1], NOTICED_SECONDS))
    return float(np.mean(within - _TAIL_WEIGHT * tails, where=victims))


def best_changes(deployment: Deployment) -> list[Change]:
    """Each kind of change at its best value, the best first. Those that would not help are left out."""
    ranked = []
    unchanged = score(deployment, deployment.unchanged)
    for values in filter(None, _candidates(deployment)):
        gains = np.array([score(deployment, deployment.run(change)) - unchanged for change in values])
        # A change that takes hardware or a special scheduler must be clearly better than one that does not.
        gains -= 2 * _MIN_GAIN * bool(values[0].replicas or values[0].prefill_workers or values[0].fair)
        if gains.max() >= _MIN_GAIN:
            mildest = np.flatnonzero(gains >= gains.max() - _MIN_GAIN / 2)[-1]
            ranked.append((gains[mildest], values[mildest]))
    return [change for _, change in sorted(ranked, key=lambda each: -each[0])]


def headroom(deployment: Deployment) -> Json:
    """The largest multiple of the traffic that meets the SLO."""
    end = MAX_TRAFFIC if deployment.meets(deployment.unchanged) else MIN_TRAFFIC
    multiples = np.geomspace(1, end, round(abs(log(end, _TRAFFIC_STEP)))).round(2).tolist()
    return _first_to_meet(deployment, {each: Change(traffic=each) for each in sorted(multiples)[::-1]})


def fewest_replicas(deployment: Deployment) -> Json:
    changes = {count: Change(replicas=count) for count in range(1, MAX_REPLICAS + 1)}
    return _first_to_meet(deployment, changes | {len(deployment.fits): Change()})


def _first_to_meet(deployment: Deployment, changes: dict[Any, Change]) -> Json:
    """The `likely` and the `cautious` value, or None. They differ where the KV cache's size would decide.

    By bisection, so each of `changes` must be easier on the engines than the one before.
    """

    def first(engines: Deployment) -> Any:
        at = bisect_left([*changes.values()], True, key=lambda change: deployment.meets(engines.run(change)))
        return [*changes, None][at]

    likely = first(deployment)
    known_tokens = likely and smallest_kv_cache(deployment, deployment.run(changes[likely]))
    return {
        "likely": likely,
        "cautious": first(deployment.varied(kv_tokens=known_tokens)) if known_tokens else likely,
    }


def _candidates(deployment: Deployment) -> Iterator[list[Change]]:
    """A list for each kind of change that the engine allows, from the most drastic value to the mildest."""
    found, replicas, longest = deployment.settings, len(deployment.fits), deployment.calls.new_tokens.max()
    software = likely_software(deployment.software, found)
    above_longest = 2 ** round(np.log2(2 * max(longest, 1)))
    if software in FLAGS["chunk_cap"] and not deployment.full_kv_tokens:  # or calls would be preempted
        least = max(MIN_CHUNK_TOKENS, int(above_longest * _LEAST_CHUNK_SHARE))
        yield [Change(chunk_cap=least * factor) for factor in _CHUNK_FACTORS if least * factor < longest]
    if software in FLAGS["token_budget"]:
        sizes = (int((found.token_budget or above_longest) * factor) for factor in _BUDGET_FACTORS)
        least = max(2 * MIN_CHUNK_TOKENS, found.slots or 0)
        # Where prefill goes first, streams wait through all of a prompt's chunks, however small.
        mixed = found.prefill_first and software in FLAGS["mixed_chunk"]
        changes = [Change(token_budget=size, mixed_chunk=mixed) for size in sizes if size >= least]
        yield changes + [Change(mixed_chunk=True)] * mixed
    if found.prefill_workers:
        yield [Change(prefill_workers=found.prefill_workers + 1)]
    if found.slots:
        yield [Change(slots=found.slots * factor) for factor in _SLOT_FACTORS]
    # Only a tenant that is the cause is limited or put last.
    if culprits := [name for tenant in deployment.culprits if (name := deployment.tenants[tenant])]:
        powers = range(max(_MOST_LIMITED_CALLS, found.slots or 0).bit_length())
        yield [Change(limits=dict.fromkeys(culprits, replicas * 2**power)) for power in powers]
        if software in FLAGS["low_priority"]:
            yield [Change(low_priority=tuple(culprits))]
    if missing := tuple(deployment.miss_reasons):
        yield [Change(fix_cache=missing), deployment.cache_fix(missing[0])]
    if np.count_nonzero(deployment.observed.calls) > 1:
        yield [Change(fair=True)]
    if replicas > 1:
        yield [Change(replicas=replicas)]
    yield [Change(replicas=replicas + 1)]
