"""Answer `prefilltap whatif`: from a source and a change to plain data. Times are in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._engine import Array
from ..._text import counted, listed
from ..._traces.calls import ReadSummary, SourceError
from ..._traces.source import Progress, Source
from ..diagnosis.notes import why_empty
from ..fleet import fit_fleet
from ..options import Options
from ..statistics.groups import name_of
from ..store import temporary_store
from .change import Change
from .deployment import Deployment, Outcome
from .figures import PERCENTILES, Figures
from .pools import CannotPredict, Pool, deploy, list_pools
from .prediction import Prediction, describe_effect, predict
from .search import best_changes, best_pair, fewest_replicas, headroom

DEFAULT_TTFT_SLO = 0.5  # the usual target for chat
_MAX_CALLS_TO_PREDICT, _MAX_CALLS_TO_SEARCH = 100_000, 6000  # a search takes about 60 runs
_MAX_CHANGES = 4
_SETTINGS = ("token_budget", "slots", "chunk_cap", "kv_tokens", "ahead")


class BadQuestion(Exception):
    """It names a tenant, model or server that the traces do not have."""


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    change: Change
    known: Mapping[str, Any] = field(default_factory=dict)  # see `deploy`
    model: str | None = None
    server: str | None = None


def ask(source: Source, question: WhatIf, options: Options, progress: Progress) -> dict[str, Any]:
    """Raises SourceError, BadQuestion or CannotPredict."""
    change, reading = question.change, ReadSummary()
    if not options.slo_targets:
        options = replace(options, ttft_slo=DEFAULT_TTFT_SLO)
    with temporary_store() as store:
        store.fill(source.read(reading, progress), options)
        if not store.counted:
            raise SourceError(why_empty(source, store, reading))
        if reading.cut_off:
            raise CannotPredict(f"A queue cannot be replayed from a part of its calls. {reading.cut_off[0]}")
        progress(1)
        fleet = fit_fleet(store)
        pools = list_pools(store, fleet)
        pool = _choose_pool(pools, question)
        max_calls = _MAX_CALLS_TO_PREDICT if change.given else _MAX_CALLS_TO_SEARCH
        deployment = deploy(store, fleet, pool, options, max_calls, question.known)
    _check_tenants(deployment, change)

    prediction = predict(deployment, change)
    answer = {
        "deployment": _describe(pool, deployment, question),
        "slo": {
            "targets": options.slo_for(None).targets,
            "tenants": {name: slo.targets for name, slo in options.tenant_slos.items()},
        },
        "match": {
            "percentiles": deployment.mismatch,
            "ttft": max(fit.error for fit in deployment.fits),
            "decode": max(fit.decode_error for fit in deployment.fits),
        },
        **_to_dict(deployment, prediction),
        "notes": [*reading.notes, *_notes(pools, pool, deployment)],
    }
    return answer if change.given else answer | _search(deployment, options.slo_share)


def _choose_pool(pools: list[Pool], question: WhatIf) -> Pool:
    for pool in pools:
        if question.model in (None, pool.model) and question.server in (None, pool.server):
            return pool
    raise BadQuestion(f"No call went to that --model and --server, only to {listed(e.name for e in pools)}.")


def _check_tenants(deployment: Deployment, change: Change) -> None:
    present = [deployment.tenants[tenant] for tenant in np.unique(deployment.calls.arrivals.tenant)]
    if unknown := [name for name in change.tenants if name not in present]:
        raise BadQuestion(
            f"The traces have no tenant {unknown[0]!r}. They have {listed(map(name_of, present), 10)}."
        )
    if set(present) <= set(change.without):
        raise BadQuestion("--without leaves no call.")


def _describe(pool: Pool, deployment: Deployment, question: WhatIf) -> dict[str, Any]:
    """A setting of None is a limit that the traffic never reached."""
    return {
        "server": pool.server,
        "model": pool.model,
        "engine": pool.software,
        "calls": len(deployment.calls.row),
        "simulated_calls": deployment.sample_size,
        "replicas": [
            {name: getattr(fit.settings, name) for name in _SETTINGS}
            | {"low_priority": [deployment.tenants[tenant] for tenant in sorted(fit.settings.low_priority)]}
            | {"step_cost": fit.cost._asdict()}
            for fit in deployment.fits
        ],
        "given": dict(question.known),
    }


def _notes(pools: list[Pool], pool: Pool, deployment: Deployment) -> list[str]:
    notes, modelled = [], len(deployment.calls.row)
    if others := [each.name for each in pools if each is not pool]:
        notes.append(f"The calls to {listed(others)} are left out. --model and --server choose those.")
    if missing := pool.call_count - modelled:
        notes.append(
            f"Left out {counted(missing, 'call')} that reached no engine, or whose replica is not known."
        )
    if deployment.sample_size < modelled:
        notes.append(f"Predicted from a sample: {deployment.sample_size:,} of {modelled:,} calls.")
    if any(engine.speed_change for engine in pool.engines):
        notes.append("The engine's speed changed, so only the calls since then are used.")
    if any(engine.tokens_estimated for engine in pool.engines):
        notes.append("Most calls have no usage, so sizes in tokens are estimates. Set include_usage.")
    return notes


def _search(deployment: Deployment, slo_share: float) -> dict[str, Any]:
    hopeless = deployment.alone().missing(slo_share)

    def meets(outcome: Outcome) -> bool:
        return deployment.keeps_up(outcome) and not np.any(outcome.figures.missing(slo_share) & ~hopeless)

    changes = best_changes(deployment)
    pair = best_pair(deployment, changes)
    can_meet = bool(np.any(~hopeless & (deployment.observed.judged > 0)))
    return {
        "best_changes": [_to_dict(deployment, predict(deployment, each)) for each in changes[:_MAX_CHANGES]],
        "best_pair": pair and _to_dict(deployment, predict(deployment, pair)),
        "headroom": headroom(deployment, meets)._asdict() if can_meet else None,
        "fewest_replicas": fewest_replicas(deployment, meets)._asdict() if can_meet else None,
        "missing_when_idle": [deployment.tenants[tenant] for tenant in np.flatnonzero(hopeless).tolist()],
    }


def _to_dict(deployment: Deployment, prediction: Prediction) -> dict[str, Any]:
    now, then = deployment.observed, prediction.figures
    bounds = dict(zip(("low", "high"), prediction.bounds or (), strict=False))
    percentiles_now, percentiles = now.percentiles, then.percentiles

    def figures(of: Figures, percentiles: Array, tenant: int) -> dict[str, Any] | None:
        return (
            _nested(percentiles[tenant]) | {"slo_met": of.attainment([tenant]).share}
            if of.calls[tenant]
            else None
        )

    return {
        "change": prediction.change.given,
        "description": prediction.change.describe(deployment.software),
        "effect": describe_effect(deployment, prediction),
        "slo_met": {"now": now.attainment().share, "predicted": then.attainment().share},
        "groups": [
            {
                "tenant": deployment.tenants[tenant],
                "calls": int(now.calls[tenant]),
                "now": figures(now, percentiles_now, tenant),
                "predicted": figures(then, percentiles, tenant),
                "range": {end: _nested(bound[tenant]) for end, bound in bounds.items()} or None,
            }
            for tenant in np.argsort(-now.calls, kind="stable")[: np.count_nonzero(now.calls)].tolist()
        ],
        "warnings": prediction.doubts,
    }


def _nested(percentiles: Array) -> dict[str, Any]:
    seconds = (None if np.isnan(each) else each for each in percentiles.tolist())
    return {name: {percentile: next(seconds) for percentile in PERCENTILES} for name in ("ttft", "tpot")}
