"""The replicas of one address and model, with their traffic, ready to be run again after a change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from ..._engine.arrays import Array, positions_by_value, sum_until
from ..._engine.calls import joined
from ..._engine.cost import StepCost
from ..._engine.fitting.judge import EngineFit
from ..._engine.fitting.stretches import CARRIED, stretches_from
from ..._engine.run import run
from ..._engine.scheduler import SchedulerSettings
from ..engines.engine import Engine
from ..engines.table import CallTable
from .change import Change
from .figures import Figures

_STRETCH_CALLS = 1000  # long enough to hold whole bursts, and short enough for a sample to cover the day
# A queue that takes this share of the traffic's own length to drain, after the last arrival, only grows.
BACKLOG_SHARE = 0.2
_AMPLE_WORKERS = 32  # for prefill, so that a whole burst starts at once
_FULL_SHARE = 0.9  # of a KV cache: a long prompt no longer fits


class Outcome(NamedTuple):
    figures: Figures
    peak_kv_tokens: float  # of the calls under way on one replica
    backlogs: Array  # how long the victims' queue and the culprits' outlast the arrivals, as shares of those


@dataclass
class Deployment:
    calls: CallTable  # here, `route` is each call's replica, as a position in `fits`
    rest: Array  # by tenant, how many of its calls that are not scored met the SLO, and how many were judged
    fits: Sequence[EngineFit]
    rivals: Sequence[Sequence[EngineFit]]  # each could stand in for `fits`, with other settings
    has_pauses: bool  # the fits hold only without each tenant's slowest calls
    engines: Sequence[Engine]
    tenants: Sequence[str | None]  # by tenant id
    culprits: Sequence[int]  # the tenants that the report names; all others are their victims
    miss_reasons: dict[str | None, str]  # by tenant, those that lose most first
    targets: Array  # see `Figures.of`
    slo_share: float
    software: str | None
    max_calls: int  # to simulate in one run

    @property
    def settings(self) -> SchedulerSettings:
        """Replicas are taken to be set alike."""
        return self.fits[0].settings

    @cached_property
    def observed(self) -> Figures:
        return self._figures(self.calls, self.calls.ttft, self.calls.total)

    @cached_property
    def unchanged(self) -> Outcome:
        return self.run(Change())

    @cached_property
    def mismatch(self) -> float:
        """Between the percentiles of the unchanged run and those that were observed for the same calls."""
        sample = joined(self._stretches)
        return self.unchanged.figures.differs_from(self._figures(sample, sample.ttft, sample.total))

    @property
    def shortage(self) -> str:
        """For separate workers, a sentence on which kind makes more calls miss the SLO. Otherwise nothing."""
        if not self.settings.prefill_workers or not self.observed.missing(self.slo_share).any():
            return ""
        ample = self.run(Change(prefill_workers=_AMPLE_WORKERS)).figures
        gains = np.diff([each.met.sum() for each in (self.unchanged.figures, ample, self.alone())])
        kind = ("prefill", "decode")[gains.argmax()]
        return f"Prefill has workers of its own, and {kind} is short of capacity." if gains.max() > 0 else ""

    @property
    def sample_size(self) -> int:
        return int(np.sum(joined(self._stretches).row != CARRIED))

    @cached_property
    def hopeless(self) -> Array:
        """Whether each tenant would miss its SLO even on an idle engine."""
        return self.alone().missing(self.slo_share)

    def meets(self, outcome: Outcome) -> bool:
        """Whether every tenant but the hopeless is within its SLO."""
        return self.keeps_up(outcome) and not np.any(outcome.figures.missing(self.slo_share) & ~self.hopeless)

    def keeps_up(self, outcome: Outcome) -> bool:
        """A culprit that sends more than the engines can take has to wait, or to be refused."""
        return bool(outcome.backlogs[0] <= max(BACKLOG_SHARE, self.unchanged.backlogs[0]))

    @property
    def full_kv_tokens(self) -> int | None:
        """The size of the KV cache, if today's traffic fills it."""
        size = min(filter(None, (fit.settings.kv_tokens for fit in self.fits)), default=None)
        return size if size and self.unchanged.peak_kv_tokens > _FULL_SHARE * size else None

    def varied(self, speed: float = 1, cache_hits: float = 1, **settings: Any) -> "Deployment":
        """With engines that many times as fast, that share of the cache hits, or other settings."""

        def faster(cost: StepCost) -> StepCost:
            return StepCost(*(value / speed for value in cost))._replace(free_tokens=cost.free_tokens)

        fits = [
            replace(it, cost=faster(it.cost), settings=replace(it.settings, **settings)) for it in self.fits
        ]
        return replace(self, fits=fits, calls=replace(self.calls, cached=self.calls.cached * cache_hits))

    def run(self, change: Change) -> Outcome:
        served, runs, peak, backlog = [self.calls[:0]], [np.zeros((2, 0))], 0.0, np.zeros(2)
        for part in self._stretches:
            part = part[~np.isin(part.tenant, self._ids(change.without))]
            mended = part.missed * part.prompt * np.isin(part.tenant, self._ids(change.fix_cache))
            part.at = part.at / (change.traffic or 1)
            part.cached = np.minimum(part.cached + mended, part.prompt)
            replica = np.arange(len(part)) % change.replicas if change.replicas else part.route
            for number, own in positions_by_value(replica).items():
                calls = part[own]
                fit = self.fits[number % len(self.fits)]
                started, first_token, ended, _ = run(calls, fit.cost, self._settings(fit.settings, change))
                peak = max(peak, _peak_kv_tokens(calls, started, ended))
                is_culprit = np.isin(calls.tenant, self.culprits)
                last_starts = np.max(calls.at + np.nan_to_num(started) * [~is_culprit, is_culprit], 1)
                backlog = np.maximum(backlog, (last_starts - part.at[-1]) / max(np.ptp(part.at), 1.0))
                served.append(calls)
                runs.append(np.array([first_token, ended]))
        return Outcome(self._figures(joined(served), *np.hstack(runs)), peak, backlog)

    def cache_fix(self, tenant: str | None) -> Change:
        """A change to the router or the cache mends all the tenants that miss for that reason."""
        reason = self.miss_reasons[tenant]
        alike = tuple(each for each, why in self.miss_reasons.items() if why == reason)
        return Change(fix_cache=alike if reason in ("other_replica", "evicted") else (tenant,))

    def alone(self) -> Figures:
        """As if each call had an engine to itself."""
        sample = joined(self._stretches)
        fit = self.fits[0]
        ttft = fit.alone(sample)
        step = fit.cost.step(context=sample.context)
        return self._figures(sample, ttft, ttft + step * sample.steps)

    @cached_property
    def _stretches(self) -> list[CallTable]:
        """All the calls, or stretches spread evenly over them, each begun when the engines were emptiest."""
        count = len(self.calls)
        length = min(_STRETCH_CALLS, self.max_calls)
        starts = np.linspace(0, count, self.max_calls // length, endpoint=False, dtype=int)
        return [self.calls] if count <= self.max_calls else stretches_from(self.calls, starts, length)

    def _ids(self, names: Sequence[str | None]) -> list[int]:
        return [self.tenants.index(name) for name in names]

    def _settings(self, found: SchedulerSettings, change: Change) -> SchedulerSettings:
        replicas = change.replicas or len(self.fits)  # each is simulated apart, with its share of a limit
        limits = {self.tenants.index(name): ceil(calls / replicas) for name, calls in change.limits.items()}
        last = found.low_priority.union(self._ids(change.low_priority))
        return replace(change.applied_to(found), low_priority=last, tenant_limits=limits)

    def _figures(self, calls: CallTable, first_token: Array, ended: Array) -> Figures:
        """A call has only the figures that were observed of it, so that like is compared with like."""
        missed = calls.gave_up & np.isnan(first_token)
        ended = np.where(np.isnan(calls.total), np.nan, ended)
        first_token = np.where(np.isnan(calls.ttft) & ~calls.gave_up, np.nan, first_token)
        tpot = (ended - first_token) / np.where(calls.output > 1, calls.steps, np.nan)
        scored = calls.scored & (calls.row != CARRIED)
        seconds = np.where(missed, np.inf, [first_token + calls.outside, tpot, ended + calls.outside])
        figures = Figures.of(calls.tenant[scored], seconds[:, scored], self.targets)
        every_call = np.bincount(self.calls.tenant, self.calls.scored, len(self.tenants))
        met, judged = self.rest * np.where(every_call > 0, figures.calls / every_call.clip(1), 1)
        return figures._replace(met=figures.met + met, judged=figures.judged + judged)


def _peak_kv_tokens(calls: CallTable, started: Array, ended: Array) -> float:
    began_at = calls.at + started
    tokens = calls.context * np.isfinite(started)
    return float(
        np.max(sum_until(began_at, tokens, began_at) - sum_until(calls.at + ended, tokens, began_at))
    )
