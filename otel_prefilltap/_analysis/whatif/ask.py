"""Answer `prefilltap whatif`: from a source and a change to plain data. Times are in seconds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from ..._engine.fitting.judge import EngineFit
from ..._engine.fitting.search import FOUND_SETTINGS
from ..._errors import UserError, check_tenants
from ..._text import counted, listed, name_of
from ..._traces.source import Progress, Source
from ..._types import Json
from ..analysis import Analysis, analysed
from ..options import Options
from .change import FLAGS, Change, likely_software
from .deployment import Deployment
from .pools import deploy
from .prediction import predict
from .search import best_changes, fewest_replicas, headroom

DEFAULT_TTFT_SLO = 0.5  # the usual target for chat
_MAX_CALLS_TO_PREDICT, _MAX_CALLS_TO_SEARCH = 100_000, 6000  # a search takes about 60 runs
_MAX_CHANGES = 4  # that a search lists
_POOLS = """
    SELECT server, model, count(*) AS calls, min(rowid) AS row FROM calls
    GROUP BY ALL ORDER BY any_value(is_hosted), calls DESC, server, model"""


def ask(
    source: Source,
    options: Options,
    progress: Progress,
    change: Change,
    known: Mapping[str, Any],
    model: str | None,
    server: str | None,
) -> Json:
    """`known` is as for `deploy`. Raises UserError, which is CannotPredict if the question was sound."""
    if not options.slo_targets:
        options = replace(options, ttft_slo=DEFAULT_TTFT_SLO)
    with analysed(source, options, progress) as analysis:
        pool_id = _choose_pool(analysis, model, server)
        deployment = deploy(
            analysis, pool_id, _MAX_CALLS_TO_PREDICT if change.given else _MAX_CALLS_TO_SEARCH, known
        )
        notes = [*analysis.reading.notes, *_notes(analysis, deployment)]
    _check_tenants(deployment, change)
    _check_settings(deployment, change)
    answer = {
        "deployment": _describe(deployment, model) | {"given": known},
        "slo": {
            "targets": options.slo_for(None).targets,
            "tenants": {name: slo.targets for name, slo in options.tenant_slos.items()},
        },
        "match": {
            "percentiles": deployment.mismatch,
            "ttft": max(fit.error for fit in deployment.fits),
            "decode": max(fit.decode_error for fit in deployment.fits),
        },
        **predict(deployment, change),
        "notes": notes,
    }
    return answer if change.given else answer | _search(deployment)


def _choose_pool(analysis: Analysis, model: str | None, server: str | None) -> int:
    """The busiest that the question allows. Only its engines are fitted."""
    pools = analysis.store.rows(_POOLS)
    allowed = [pool for pool in pools if model in (None, pool["model"]) and server in (None, pool["server"])]
    if not allowed:
        names = listed(
            f"{name_of(it['model'], 'model')} at {name_of(it['server'], 'server')}" for it in pools
        )
        raise UserError(f"No call went to that --model and --server, only to {names}.")
    # The busiest model at its address is fitted first, since this one may be an adapter on that engine.
    chosen = allowed[0]
    busiest = next(pool for pool in pools if pool["server"] == chosen["server"])
    order = {chosen["model"]: 1, busiest["model"]: 2}
    analysis.interest = lambda route: order.get(route["model"], 0) * (route["server"] == chosen["server"])
    return int(analysis.lost.calls["pool_id"][chosen["row"]])


def _check_tenants(deployment: Deployment, change: Change) -> None:
    present = [deployment.tenants[tenant] for tenant in np.unique(deployment.calls.tenant)]
    check_tenants(present, change.without, *change.limits, *change.low_priority, *change.fix_cache)
    if healthy := [name for name in change.fix_cache if name not in deployment.miss_reasons]:
        raise UserError(f"--fix-cache changes nothing: the traces show no cache misses of {healthy[0]!r}.")


def _check_settings(deployment: Deployment, change: Change) -> None:
    found = deployment.settings
    possible = (deployment.fits, *deployment.rivals)
    if change.mixed_chunk and not any(fits[0].settings.prefill_first for fits in possible):
        raise UserError("--enable-mixed-chunk changes nothing: this engine already decodes beside prompts.")
    if change.prefill_workers and not found.prefill_workers:
        raise UserError("--prefill-workers changes nothing: this engine has no workers for prefill alone.")
    if change.chunk_cap and likely_software(deployment.software, found) not in FLAGS["chunk_cap"]:
        engine = deployment.software or "An engine that puts prefill first, as this one does,"
        raise UserError(f"{engine} has no --long-prefill-token-threshold. Give no change to see what it has.")


def _describe(deployment: Deployment, model: str | None) -> Json:
    """A setting of None is a limit that the traffic never reached."""

    def describe(fit: EngineFit) -> Json:
        last = [deployment.tenants[tenant] for tenant in sorted(fit.settings.low_priority)]
        settings = {name: getattr(fit.settings, name) for name in (*FOUND_SETTINGS, "ahead")}
        return settings | {"low_priority": last, "step_cost": fit.cost._asdict()}

    return {
        "server": name_of(deployment.engines[0].route["server"], "server"),
        "model": model or deployment.engines[0].route["model"],
        "engine": deployment.software,
        "calls": len(deployment.calls),
        "simulated_calls": deployment.sample_size,
        "replicas": [describe(fit) for fit in deployment.fits],
        "alternatives": [describe(fits[0]) for fits in deployment.rivals],
    }


def _notes(analysis: Analysis, deployment: Deployment) -> Iterator[str]:
    modelled = len(deployment.calls)
    pool_id = deployment.engines[0].pool_id
    if others := dict.fromkeys(each.pool_name for each in analysis.fleet.engines if each.pool_id != pool_id):
        yield f"The calls to {listed(others)} are left out. --model and --server choose those."
    if missing := np.sum(analysis.lost.calls["pool_id"] == pool_id) - modelled:
        yield f"Left out {counted(missing, 'call')} that reached no engine, or whose replica is not known."
    if deployment.sample_size < modelled:
        yield f"Predicted from a sample: {deployment.sample_size:,} of {modelled:,} calls."
    if any(isinstance(engine.covered, np.ndarray) for engine in deployment.engines):
        yield "The engine's speed changed, so only the calls at its latest speed are used."
    if any(engine.tokens_estimated for engine in deployment.engines):
        yield "Most calls have no usage, so sizes in tokens are estimates. Set include_usage."
    if deployment.has_pauses:
        yield (
            "The slowest 5% of calls waited longer than the model explains, as when an engine pauses. "
            "They are left out of the check, and such waits are not predicted."
        )
    if shortage := deployment.shortage:
        yield shortage


def _search(deployment: Deployment) -> Json:
    can_meet = np.any(~deployment.hopeless & (deployment.observed.judged > 0))
    return {
        "best_changes": [predict(deployment, each) for each in best_changes(deployment)[:_MAX_CHANGES]],
        "headroom": headroom(deployment) if can_meet else None,
        "fewest_replicas": fewest_replicas(deployment) if can_meet else None,
        "missing_when_idle": list(compress(deployment.tenants, deployment.hopeless)),
    }
