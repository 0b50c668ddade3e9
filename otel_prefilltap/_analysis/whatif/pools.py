"""Make a pool of replicas ready for predictions, or say why none can be made. Only this decides that."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._engine import MIN_CALLS, EngineCalls, EngineFit, fit_engine, joined, judge, sample_stretches
from ..._engine.arrays import quantiles_by
from ..._engine.fitting.fit import MAX_FIT_CALLS, can_fit
from ..._engine.fitting.judge import HOPELESS_ERROR
from ..._engine.fitting.rivals import fits_alike
from ..._errors import UserError
from ..._providers import HOSTED
from ..._text import percent
from ..analysis import Analysis
from ..engines.engine import Engine
from ..engines.modelling import KNOWN_SETTINGS
from ..engines.table import CallTable
from ..slo import USUAL_SHARE
from .deployment import Deployment

_MIN_SEEN_SHARE = 0.9  # calls still under way at a window's end leave small gaps, even with no sampling
_MAX_UNMODELLED_SHARE = 0.05  # of a replica's calls, such as those that ended before a replica was named
# No change to the engine helps the calls that it never served, such as those that were refused.
_REST = """
    SELECT count(*) FILTER (all_met) AS met, count(all_met) AS judged
    FROM tenants LEFT JOIN (FROM served ANTI JOIN scored USING (row) WHERE pool_id = $pool_id)
    USING (tenant_id) GROUP BY tenant_id ORDER BY tenant_id"""


class CannotPredict(UserError):
    exit_code = 1


def deploy(analysis: Analysis, pool_id: int, max_calls: int, known: Mapping[str, Any] = {}) -> Deployment:
    """Raises CannotPredict. `known` is what the user says: fields of `SchedulerSettings`, and "replicas"."""
    store, pool = analysis.store, [engine for engine in analysis.fleet.engines if engine.pool_id == pool_id]
    name, software = pool[0].pool_name, pool[0].route["software"]
    if analysis.reading.cut_off:
        raise CannotPredict(
            f"A queue cannot be replayed from a part of its calls. {analysis.reading.cut_off[0]}"
        )
    if software == HOSTED:
        raise CannotPredict(
            f"{name} is a hosted API. Its provider runs the engines and shares them with callers that "
            "these traces cannot show, so the effect of a change cannot be predicted."
        )
    if (seen := store.seen_share(pool[0].route["server_id"]) or 1) < _MIN_SEEN_SHARE:
        raise CannotPredict(
            f"The traces are a sample, with about {percent(seen)} of the calls to {name}, and a queue "
            'cannot be replayed without the rest. instrument(every_call="calls.jsonl") keeps every call.'
        )
    usual_calls = np.mean([len(engine.table) for engine in pool])
    engines = [engine for engine in pool if len(engine.table) >= _MAX_UNMODELLED_SHARE * usual_calls]
    own, fits = [engine.fitted_calls for engine in engines], [engine.fit for engine in engines]
    calls = joined(own)
    calls.route = np.repeat(np.arange(len(own)), [*map(len, own)])
    calls.size_guessed[:] = False  # the sizes are corrected already
    calls = calls[np.argsort(calls.at, kind="stable")]
    settings = {**KNOWN_SETTINGS.get(software, {}), **known}
    if (replicas := settings.pop("replicas", len(fits))) != len(fits):
        calls.route, fits = np.arange(len(calls)) % replicas, fits[:1] * replicas
    own = [calls[calls.route == number] for number in range(replicas)]
    if known:
        fits = [_refit(each, settings, fit) for each, fit in zip(own, fits, strict=True)]
    has_pauses = any(fit and not fit.trusted for fit in fits)
    if has_pauses:
        own = list(map(_without_slowest, own))
        retried = [_refit(each, settings, fit, if_near=True) for each, fit in zip(own, fits, strict=True)]
        fits = retried if all(fit and fit.trusted for fit in retried) else fits
    trusted = [fit for fit in fits if fit and fit.trusted]
    if not trusted or len(trusted) < len(fits):
        raise CannotPredict(f"Cannot predict for {name}: {_why_untrusted(pool, fits)}")
    # Replicas are taken to be set alike, so the first one's rivals stand for them all.
    trusted[0], *rivals = fits_alike(sample_stretches(own[0], MAX_FIT_CALLS), trusted[0], settings)

    store.add_table("scored", row=calls.row[calls.scored])
    deployment = Deployment(
        calls,
        rest=np.array([*store.arrays(_REST, pool_id=pool_id).values()]),
        fits=trusted,
        rivals=[[rival, *(replace(it, settings=rival.settings) for it in trusted[1:])] for rival in rivals],
        has_pauses=has_pauses,
        engines=engines,
        tenants=store.tenants,
        culprits=[it.tenant for it in analysis.troubles.all if it.engine and it.engine.engine in pool],
        miss_reasons={tenant: misses["reason"] for tenant, misses in analysis.troubles.misses.items()},
        targets=store.targets,
        slo_share=analysis.options.slo_share,
        software=software,
        max_calls=max_calls,
    )
    if deployment.mismatch > HOPELESS_ERROR:
        raise CannotPredict(
            f"Cannot predict for {name}: the replay's percentiles are {percent(deployment.mismatch)} off."
        )
    return deployment


def _refit(
    calls: EngineCalls, known: Mapping[str, Any], fit: EngineFit | None, *, if_near: bool = False
) -> EngineFit | None:
    """`fit` is one more starting point. With `if_near`, it must not be hopeless on these calls."""
    sample = sample_stretches(calls, MAX_FIT_CALLS)
    if not can_fit(sample):
        return None
    if if_near and not (fit and judge(sample, fit.cost, fit.settings).decode_error < HOPELESS_ERROR):
        return None
    return fit_engine(sample, known, fit)


def _without_slowest(calls: CallTable) -> CallTable:
    """Real engines pause now and then, as they start or collect garbage. No percentile that is predicted lies
    beyond a tenant's p95, so the model need not explain those calls. They stay, as load.
    """
    tenant, timed = calls.tenant, np.isfinite(calls.ttft)
    p95s = quantiles_by(tenant[timed], calls.ttft[timed], [USUAL_SHARE], tenant.max() + 1)
    is_slowest = calls.ttft > p95s[tenant, 0]
    ttft, total, gap = np.where(is_slowest, np.nan, [calls.ttft, calls.total, calls.longest_gap])
    return replace(calls, ttft=ttft, total=total, longest_gap=gap)


def _why_untrusted(pool: list[Engine], fits: list[EngineFit | None]) -> str:
    poor = [fit for fit in fits if fit and not fit.trusted]
    if not poor:
        return (
            f"each replica needs at least {MIN_CALLS} streamed calls with a first token, "
            "and a known size for nearly all calls."
        )
    fit = max(poor, key=lambda fit: fit.worst_error)
    causes = {
        "unnamed replicas (name them with instrument(replica_header=...))": any(it.mixed for it in pool),
        "hosts whose clocks disagree": any(np.ptp(it.table.host) for it in pool if it.fit),
        "other clients that are not traced, or a gateway that holds calls": fit.unexplained > fit.error / 2,
        "a setting that --current can correct": True,
    }
    return (
        "the model does not reproduce the traces. Its TTFT is off by "
        f"{percent(max(fit.error, fit.unexplained))} and its decode by {percent(fit.decode_error)}. "
        f"The cause may be {'; or '.join(cause for cause, applies in causes.items() if applies)}."
    )
