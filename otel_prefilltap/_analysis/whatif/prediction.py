"""The effect of one change, with a range where the traces leave it open."""

from dataclasses import dataclass, replace

import numpy as np

from ..._engine import Array, StepCost
from ..._text import duration, percent
from ..statistics.groups import name_of
from .change import Change
from .deployment import Deployment, Outcome
from .figures import Figures

_GOOD_MATCH = 0.07  # about the accuracy that a prediction with no range should have
_FAR_OUTSIDE = 1.5  # times the largest batch that the traces showed
_NOTABLE_CACHE_SHARE = 0.1  # of the prompt tokens
_NOTABLE_RATIO = 1.2  # between two percentiles, for a sentence to mention it


@dataclass
class Prediction:
    change: Change
    figures: Figures
    bounds: tuple[Array, Array] | None  # below and above `figures.percentiles`, if those are in doubt
    doubts: list[str]


def predict(deployment: Deployment, change: Change) -> Prediction:
    outcome = deployment.run(change)
    estimates, doubts = [outcome.figures.percentiles], []
    if (kv_tokens := smallest_kv_cache(deployment, outcome)) is not None:
        estimates.append(deployment.run(change, kv_tokens).figures.percentiles)
        doubts.append(
            f"A replica would need {outcome.peak_kv_tokens / kv_tokens:.1f} times the KV cache seen in the "
            f"traces ({kv_tokens:,} tokens), so it may fill. The range goes from a cache that never fills to "
            "one that only just held today's calls. Give its real size with --current kv-tokens=N."
        )
    if change.chunk_cap and deployment.full_kv_tokens:
        estimates.append(deployment.run(change, deployment.full_kv_tokens // 2).figures.percentiles)
        doubts.append(
            "The KV cache is full, and chunks let more long prompts begin than it can hold, so the engine "
            "would preempt calls and compute them again. The range allows for losing half the cache to that."
        )
    arrivals, replicas = deployment.calls.arrivals, len(deployment.fits)
    if (
        change.replicas or 0
    ) > replicas and arrivals.cached.sum() > _NOTABLE_CACHE_SHARE * arrivals.prompt.sum():
        estimates.append(
            deployment.run(change, cache_hits=replicas / (change.replicas or 1)).figures.percentiles
        )
        doubts.append(
            "Prompts seem to hit the prefix cache. The range allows for fewer hits on more replicas."
        )
    if (error := max(deployment.mismatch, *(fit.worst_error for fit in deployment.fits))) > _GOOD_MATCH:
        # Near its capacity, an engine that is a little faster has far shorter waits.
        estimates += [
            _at_speed(deployment, speed).run(change).figures.percentiles
            for speed in (1 + error, 1 / (1 + error))
        ]
        doubts.append(
            f"The unchanged replay is up to {percent(error)} off, so the range allows for an engine that "
            "much faster or slower."
        )
    if not deployment.keeps_up(outcome):
        doubts.append("A queue would keep growing, so the waits depend on how long such traffic lasts.")
    if any(calls % (change.replicas or replicas) for calls in change.limits.values()):
        doubts.append("A limit is rounded up to the same number of calls on each replica.")
    bounds = (np.min(estimates, axis=0), np.max(estimates, axis=0)) if len(estimates) > 1 else None
    return Prediction(change, outcome.figures, bounds, doubts)


def _at_speed(deployment: Deployment, speed: float) -> Deployment:
    def faster(cost: StepCost) -> StepCost:
        return StepCost(*(value / speed for value in cost))._replace(free_tokens=cost.free_tokens)

    return replace(deployment, fits=[replace(fit, cost=faster(fit.cost)) for fit in deployment.fits])


def smallest_kv_cache(deployment: Deployment, outcome: Outcome) -> int | None:
    """The tokens that a replica is known to hold, if its limit is unknown and `outcome` needs far more."""
    seen = deployment.unchanged.peak_kv_tokens
    is_known = all(fit.settings.kv_tokens for fit in deployment.fits)
    return None if is_known or outcome.peak_kv_tokens <= _FAR_OUTSIDE * seen else round(seen)


def describe_effect(deployment: Deployment, prediction: Prediction) -> str:
    """The share that meets the SLO, the largest gain of a tenant, and the largest cost."""
    now, then = deployment.observed, prediction.figures
    parts = []
    if (before := now.attainment().share) is not None:
        parts.append(
            f"{percent(then.attainment().share)} of calls meet the SLO, against {percent(before)} now"
        )
    tails_now, tails = now.percentiles[:, 1::2], then.percentiles[:, 1::2]
    weights = np.nan_to_num(np.log(tails / tails_now))
    weights = np.where(np.abs(weights) > np.log(_NOTABLE_RATIO), weights * now.calls[:, None], 0)
    for sign, verb in ((-1, "falls"), (1, "rises")):
        # A tenant's first token comes before its time per token, if both moved this way.
        column = next((at for at in (0, 1) if (sign * weights[:, at]).max() > 0), None)
        if column is not None:
            tenant = int(np.argmax(sign * weights[:, column]))
            after = duration(tails[tenant, column])
            if prediction.bounds:
                low, high = (bound[tenant, 1 + 2 * column] for bound in prediction.bounds)
                if duration(low) != duration(high):
                    after = f"between {duration(low)} and {duration(high)}"
                verb = "goes" if low < tails_now[tenant, column] < high else verb
            owner = "" if deployment.tenants == [None] else f"{name_of(deployment.tenants[tenant])}'s "
            parts.append(
                f"{owner}{('TTFT', 'time per token')[column]} p95 {verb} "
                f"from {duration(tails_now[tenant, column])} to {after}"
            )
    return "; ".join(parts) or "little changes"
