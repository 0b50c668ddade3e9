"""Choose the deployment to predict for among a fleet's engines, or say why no prediction can be made."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._engine import MIN_CALLS, EngineCalls, EngineFit, fit_engine, joined, judge, sample_stretches
from ..._text import listed, percent
from ..diagnosis.advice import HOSTED
from ..fleet import Fleet, FleetEngine
from ..options import Options
from ..statistics.describe import seen_shares
from ..statistics.groups import name_of
from ..store import Store
from .deployment import Deployment

_MIN_SEEN_SHARE = 0.9  # calls still under way at a window's end leave small gaps, even with no sampling
_MAX_UNMODELLED_SHARE = 0.05  # of a pool's calls, such as those that ended before a replica was named
_REFIT_CALLS, _MAX_REFITS = 1500, 4  # each takes about a second
_CLOSE_ERROR = 0.05  # a fit within this is not redone


class CannotPredict(Exception):
    """The message says why, for the user."""


@dataclass
class Pool:
    """The engines behind one address that serve one model."""

    server: str
    model: str | None
    software: str | None
    engines: list[FleetEngine] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{name_of(self.model, 'model')} at {self.server}"

    @property
    def call_count(self) -> int:
        return sum(engine.call_count for engine in self.engines)


def list_pools(store: Store, fleet: Fleet) -> list[Pool]:
    """The busiest first, and hosted APIs last."""
    servers = store.rows("SELECT server, engine FROM servers ORDER BY server_id")
    members = defaultdict(list)
    for engine in sorted(fleet.engines, key=lambda engine: -engine.call_count):
        members[engine.pool_id].append(engine)
    pools = []
    for engines in members.values():
        server = servers[engines[0].server_ids[0]]
        pools.append(Pool(name_of(server["server"], "server"), engines[0].model, server["engine"], engines))
    return sorted(pools, key=lambda pool: (pool.software == HOSTED, -pool.call_count))


def deploy(
    store: Store,
    fleet: Fleet,
    pool: Pool,
    options: Options,
    max_calls: int,
    known: Mapping[str, Any] | None = None,
) -> Deployment:
    """Raises CannotPredict.

    With `known`, even if empty, a fit that is in doubt is redone on more calls than a report can afford.
    It holds what the user says of the engines: fields of `SchedulerSettings`, and "replicas".
    """
    if pool.software == HOSTED:
        raise CannotPredict(
            f"{pool.server} is a hosted API. Its provider runs the engines and shares them with callers that "
            "these traces cannot show, so the effect of a change cannot be predicted."
        )
    seen = seen_shares(store)[1].get(pool.engines[0].server_ids[0], 1.0)
    if seen < _MIN_SEEN_SHARE:
        raise CannotPredict(
            f"The traces are a sample, with about {percent(seen)} of the calls to {pool.server}, and a queue "
            'cannot be replayed without the rest. instrument(every_call="calls.jsonl") keeps every call.'
        )
    engines = [
        each
        for each in pool.engines
        if each.call_count > _MAX_UNMODELLED_SHARE * pool.call_count / len(pool.engines)
    ]
    calls, replica = _merged([fleet.calls(engine.engine_id) for engine in engines])
    fits = [engine.fit for engine in engines]
    if known:
        settings = {name: value for name, value in known.items() if name != "replicas"}
        if known.get("replicas", len(engines)) != len(engines):
            replica = np.arange(len(replica)) % known["replicas"]
        fits = [_refit(calls.where(replica == number), settings) for number in np.unique(replica)]
    elif known is not None and len(engines) <= _MAX_REFITS and not any(each.mixed for each in engines):
        fits = [fit and _improved(fit, calls.where(replica == number)) for number, fit in enumerate(fits)]
    trusted = [fit for fit in fits if fit and fit.trusted]
    if len(trusted) < len(fits):
        raise CannotPredict(_why_untrusted(pool, fits))

    rows = store.arrays(
        "SELECT (lag_before_first_token + pool_wait + network)::FLOAT AS outside, gave_up, "
        "in_window AND NOT running AS counted FROM calls ORDER BY rowid"
    )
    tenants = [row["tenant"] for row in store.rows("SELECT tenant FROM tenants ORDER BY tenant_id")]
    return Deployment(
        calls._replace(row=np.arange(len(replica))),
        replica,
        **{name: column[calls.row] for name, column in rows.items()},
        fits=trusted,
        tenants=tenants,
        targets=np.array([[slo.ttft, slo.tpot, slo.total] for slo in map(options.slo_for, tenants)], float),
        software=pool.software,
        max_calls=max_calls,
    )


def _merged(parts: list[EngineCalls]) -> tuple[EngineCalls, Any]:
    """In order of arrival, and the part that each call came from."""
    calls = joined(parts)
    order = np.argsort(calls.arrivals.at, kind="stable")
    return calls.where(order), np.repeat(np.arange(len(parts)), [len(part.row) for part in parts])[order]


def _refit(calls: EngineCalls, known: Mapping[str, Any]) -> EngineFit | None:
    sample = sample_stretches(calls, _REFIT_CALLS)
    if np.isfinite(sample.ttft).sum() < MIN_CALLS:
        return None
    return fit_engine(sample, known=known)[0]


def _improved(fit: EngineFit, calls: EngineCalls) -> EngineFit:
    def error(each: EngineFit) -> float:
        return max(each.worst_error, each.unexplained)

    if error(fit) <= _CLOSE_ERROR:
        return fit
    judged = judge(sample_stretches(calls, _REFIT_CALLS), fit.cost, fit.settings)
    # Slots and a full KV cache hold calls back alike, and a search that has settled on one stays with it.
    tries: list[dict[str, Any]] = [{}, {"kv_tokens": None}] if fit.settings.kv_tokens else [{}]
    return min(judged, *(_refit(calls, known) or judged for known in tries), key=error)


def _why_untrusted(pool: Pool, fits: list[EngineFit | None]) -> str:
    poor = [fit for fit in fits if fit and not fit.trusted]
    if not poor:
        return (
            f"Cannot predict for {pool.name}: it takes at least {MIN_CALLS} streamed calls that reached a "
            "first token, on each replica. With many servers, only the busiest are modelled."
        )
    fit = max(poor, key=lambda fit: max(fit.error, fit.decode_error))
    hosts = sorted({host for engine in pool.engines for host in engine.unaligned_hosts})
    causes = {
        "unnamed replicas (name them with instrument(replica_header=...))": any(
            e.mixed for e in pool.engines
        ),
        f"the clocks of {listed(map(name_of, hosts))}, which could not be checked": hosts,
        "other clients that are not traced, or a gateway that holds calls": fit.unexplained > fit.error / 2,
        "a setting that --current can correct": True,
    }
    return (
        f"Cannot predict for {pool.name}: the model does not reproduce the traces. Its TTFT is off by "
        f"{percent(max(fit.error, fit.unexplained))} and its decode by {percent(fit.decode_error)}. "
        f"The cause may be {'; or '.join(cause for cause, applies in causes.items() if applies)}."
    )
