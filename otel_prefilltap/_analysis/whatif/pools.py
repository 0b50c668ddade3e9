"""Make a pool of replicas ready for predictions, or say why none can be made. Only this decides that."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._engine.arrays import quantiles_by
from ..._engine.calls import joined
from ..._engine.fitting.fit import MAX_FIT_CALLS, MIN_CALLS, can_fit, fit_engine
from ..._engine.fitting.judge import HOPELESS_ERROR, judge
from ..._engine.fitting.rivals import fits_alike
from ..._engine.fitting.stretches import sample_stretches
from ..._errors import UserError
from ..._text import percent
from ..analysis import Analysis
from ..engines.engine import Engine
from ..engines.modelling import KNOWN_SETTINGS
from ..slo import USUAL_SHARE
from ..store import MIN_SEEN_SHARE
from .deployment import Deployment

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
    store = analysis.store
    pool = [engine for engine in analysis.fleet.engines if engine.pool_id == pool_id]
    name = pool[0].pool_name
    software = pool[0].route["software"]
    refusal = f"Cannot predict for {name}:"
    if why := analysis.lost.withheld.get(name):
        raise CannotPredict(" ".join([refusal, f"{why}.", *analysis.reading.cut_off[:1]]))
    if (seen := store.seen_share(pool[0].route["server_id"]) or 1) < MIN_SEEN_SHARE:
        raise CannotPredict(
            f"{refusal} the traces are a sample, with about {percent(seen)} of its calls, and a queue cannot "
            'be replayed without the rest. instrument(every_call="calls.jsonl") keeps every call.'
        )

    usual_calls = np.mean([len(engine.table) for engine in pool])
    engines = [engine for engine in pool if len(engine.table) >= _MAX_UNMODELLED_SHARE * usual_calls]
    own = [engine.fitted_calls for engine in engines]
    calls = joined(own)
    calls.route = np.repeat(np.arange(len(own)), [*map(len, own)])
    calls.size_guessed[:] = False  # the sizes are corrected already
    calls = calls[np.argsort(calls.at, kind="stable")]
    settings = {**KNOWN_SETTINGS.get(software, {}), **known}
    found = [engine.fit for engine in engines]
    if (count := settings.pop("replicas", len(found))) != len(found):
        calls.route = np.arange(len(calls)) % count
        found = found[:1] * count
    replicas = [Engine(calls[calls.route == number], fit) for number, fit in enumerate(found)]
    if known:
        replicas = [_refit(replica, settings) for replica in replicas]
    if needs_second_try := not all(replica.trusted for replica in replicas):
        why = _why_untrusted(pool, replicas)
        replicas = [_refit(_without_slowest(replica), settings, if_near=True) for replica in replicas]
        if not all(replica.trusted for replica in replicas):
            raise CannotPredict(f"{refusal} {why}")
    # Replicas are taken to be set alike, so the first one's rivals stand for them all.
    first, *others = [replica.fit for replica in replicas if replica.fit]
    best, *rivals = fits_alike(sample_stretches(replicas[0].table, MAX_FIT_CALLS), first, settings)
    store.add_table("scored", row=calls.row[calls.scored])
    deployment = Deployment(
        calls,
        rest=np.array([*store.arrays(_REST, pool_id=pool_id).values()]),
        fits=[best, *others],
        rivals=[[rival, *(replace(it, settings=rival.settings) for it in others)] for rival in rivals],
        has_pauses=needs_second_try,
        engines=engines,
        tenants=store.tenants,
        culprits=[it.tenant for it in analysis.troubles.all if it.engine and it.engine.engine in pool],
        miss_reasons={it["tenant"]: it["reason"] for it in analysis.troubles.misses},
        targets=store.targets,
        slo_share=store.options.slo_share,
        software=software,
        max_calls=max_calls,
    )
    if deployment.mismatch > HOPELESS_ERROR:
        raise CannotPredict(f"{refusal} the replay's percentiles are {percent(deployment.mismatch)} off.")
    return deployment


def _refit(replica: Engine, known: Mapping[str, Any], *, if_near: bool = False) -> Engine:
    """Its fit is one more starting point. With `if_near`, that must not be hopeless on these calls."""
    sample = sample_stretches(replica.table, MAX_FIT_CALLS)
    fit = replica.fit
    is_worth_it = not if_near or (fit and judge(sample, fit.cost, fit.settings).decode_error < HOPELESS_ERROR)
    return Engine(replica.table, fit_engine(sample, known, fit) if can_fit(sample) and is_worth_it else None)


def _without_slowest(replica: Engine) -> Engine:
    """Real engines pause now and then, as they start or collect garbage. No percentile that is predicted lies
    beyond a tenant's p95, so the model need not explain those calls. They stay, as load.
    """
    calls = replica.table
    tenant = calls.tenant
    timed = np.isfinite(calls.ttft)
    p95s = quantiles_by(tenant[timed], calls.ttft[timed], [USUAL_SHARE], tenant.max(initial=0) + 1)
    is_slowest = calls.ttft > p95s[tenant, 0]
    ttft, total, gap = np.where(is_slowest, np.nan, [calls.ttft, calls.total, calls.longest_gap])
    return Engine(replace(calls, ttft=ttft, total=total, longest_gap=gap), replica.fit)


def _why_untrusted(pool: list[Engine], replicas: list[Engine]) -> str:
    poor = [replica.fit for replica in replicas if replica.fit and not replica.trusted]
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
