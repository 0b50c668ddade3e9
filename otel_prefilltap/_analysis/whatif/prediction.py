"""The effect of one change, with a range where the traces leave it open."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from ..._engine.arrays import Array, largest_first
from ..._text import duration, listed, name_of, percent
from ..._types import Json
from ..engines.table import CLEARLY_MORE
from ..prompt_cache import REASONS
from ..slo import PERCENTILES
from .change import Change
from .deployment import BACKLOG_SHARE, Deployment, Outcome
from .figures import Figures

_GOOD_MATCH = 0.07  # about the accuracy that a prediction with no range should have
_NOTABLE_CACHE_SHARE = 0.1  # of the prompt tokens
_NOTABLE_RATIO = 1.2  # between two percentiles, for a sentence to mention it


def predict(deployment: Deployment, change: Change) -> Json:
    """As `--json` gives it."""
    outcome = deployment.run(change)
    doubts = _doubts(deployment, change, outcome)
    now = deployment.observed
    then = outcome.figures
    possible = [then, *(other.run(change).figures for others in doubts.values() for other in others)]
    estimates = np.array([each.percentiles for each in possible])
    bounds = {"low": estimates.min(0), "high": estimates.max(0)} if possible[1:] else {}
    fixes = {f": {REASONS[deployment.miss_reasons[tenant]].fix}" for tenant in change.fix_cache}

    def figures(of: Figures, tenant: int) -> Json | None:
        return (
            _nested(of.percentiles[tenant]) | {"slo_met": of.share_met(tenant)} if of.calls[tenant] else None
        )

    return {
        "change": change.given,
        "description": change.describe(deployment.software, deployment.settings)
        + (fixes.pop() if len(fixes) == 1 else ""),
        "effect": _describe_effect(deployment, possible),
        "slo_met": {"now": now.share_met(), "predicted": then.share_met()},
        "groups": [
            {
                "tenant": deployment.tenants[tenant],
                "calls": int(now.calls[tenant]),
                "now": figures(now, tenant),
                "predicted": figures(then, tenant),
                "range": {end: _nested(bound[tenant]) for end, bound in bounds.items()} or None,
            }
            for tenant in largest_first(now.calls)
        ],
        "warnings": list(doubts),
    }


def _doubts(deployment: Deployment, change: Change, outcome: Outcome) -> dict[str, list[Deployment]]:
    """Each warning, with the deployments that it makes as likely as this one."""
    doubts, calls, now_running = {}, deployment.calls, len(deployment.fits)
    replicas = change.replicas or now_running

    def warn(text: str, *others: Deployment) -> None:
        doubts[text] = list(others)

    if rivals := [replace(deployment, fits=fits) for fits in deployment.rivals]:
        warn("Other settings fit the traces about as well, and the range covers them all.", *rivals)
    if (size := smallest_kv_cache(deployment, outcome)) is not None:
        warn(
            f"A replica would need {outcome.peak_kv_tokens / size:.1f} times the KV cache seen in the "
            f"traces ({size:,} tokens), so it may fill. The range goes from a cache that never fills to "
            "one that only just held today's calls. Give its real size with --current kv-tokens=N.",
            deployment.varied(kv_tokens=size),
        )
    if (change.chunk_cap or change.low_priority) and (size := deployment.full_kv_tokens):
        warn(
            "The KV cache is full, so the engine would preempt calls and compute them again, which the model "
            "follows only roughly. The range is from half that cache to twice it.",
            *(deployment.varied(kv_tokens=each) for each in (size // 2, 2 * size)),
        )
    if replicas > now_running and calls.cached.sum() > _NOTABLE_CACHE_SHARE * calls.prompt.sum():
        warn(
            "Prompts seem to hit the prefix cache. The range allows for fewer hits on more replicas.",
            deployment.varied(cache_hits=now_running / replicas),
        )
    error = max(deployment.mismatch, *(fit.worst_error for fit in deployment.fits))
    if doubts or error > _GOOD_MATCH:
        # Nine errors in ten are within twice their mean. And near its capacity, an engine that is a little
        # faster has far shorter waits, so it is the speed that is varied.
        warn(
            f"The unchanged replay is {percent(error)} off, so the range allows for an engine that is faster "
            "or slower by twice that.",
            *(deployment.varied(speed=(1 + 2 * error) ** way) for way in (1, -1)),
        )
    if not deployment.keeps_up(outcome) or outcome.backlogs[1] > BACKLOG_SHARE:
        warn("A queue would keep growing, so the waits depend on how long such traffic lasts.")
    if any(limit % replicas for limit in change.limits.values()):
        warn("A limit is rounded up to the same number of calls on each replica.")
    return doubts


def _nested(percentiles: Array) -> Json:
    seconds = (None if np.isnan(each) else each for each in percentiles.tolist())
    return {name: {percentile: next(seconds) for percentile in PERCENTILES} for name in ("ttft", "tpot")}


def smallest_kv_cache(deployment: Deployment, outcome: Outcome) -> int | None:
    """The tokens that a replica is known to hold, if its limit is unknown and `outcome` needs far more."""
    seen = deployment.unchanged.peak_kv_tokens
    limits = [fit.settings.kv_tokens for fit in deployment.fits]
    if all(limits) or outcome.peak_kv_tokens <= CLEARLY_MORE * seen:
        return None
    return min([round(seen), *filter(None, limits)])  # replicas are taken to be set alike


def _span(words: Callable[[Any], str], values: list[Any]) -> str:
    low = words(min(values))
    high = words(max(values))
    return low if low == high else f"between {low} and {high}"


def _describe_effect(deployment: Deployment, possible: list[Figures]) -> str:
    """Who comes within the SLO, the share that meets it, and a tenant's largest gain and cost.

    The first of `possible` is the likeliest. What is said holds for them all.
    """
    now, then, parts = deployment.observed, possible[0], []
    still_missing = np.any([each.missing(deployment.slo_share) for each in possible], axis=0)
    cured = now.missing(deployment.slo_share) & ~still_missing & (then.judged > 0)
    if deployment.tenants[1:] and (names := [*map(name_of, compress(deployment.tenants, cured))]):
        parts.append(f"{listed(names)} {'comes' if len(names) == 1 else 'come'} within the SLO")
    if (before := now.share_met()) is not None:
        share = _span(percent, [each.share_met() or 0 for each in possible])
        parts.append(f"{share} of calls meet the SLO, against {percent(before)} now")
    # By tenant and figure; `tails` has those of each of `possible`.
    tails_now, *tails = (each.percentiles[:, 1::2] for each in (now, *possible))
    moves = np.nan_to_num(np.log(tails[0] / tails_now))
    moves *= (np.abs(moves) > np.log(_NOTABLE_RATIO)) * np.sqrt(now.calls[:, None])
    for weights, verb in (-moves, "falls"), (moves, "rises"):
        # A tenant's first token comes before its time per token, if both moved this way.
        for column in np.flatnonzero(weights.max(0) > 0)[:1]:
            tenant = int(weights[:, column].argmax())
            before, *after = (each[tenant, column] for each in (tails_now, *tails))
            owner = "" if deployment.tenants == [None] else f"{name_of(deployment.tenants[tenant])}'s "
            verb = "goes" if min(after) < before < max(after) else verb
            parts.append(
                f"{owner}{('TTFT', 'time per token')[column]} p95 {verb} "
                f"from {duration(before)} to {_span(duration, after)}"
            )
    return "; ".join(parts) or "little changes"
