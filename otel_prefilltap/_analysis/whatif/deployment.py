"""The replicas of one address and model, with their traffic, ready to be run again after a change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from ..._engine import (
    CARRIED,
    Array,
    Arrivals,
    EngineCalls,
    EngineFit,
    RunTimes,
    SchedulerSettings,
    joined,
    run,
    stretch,
)
from .change import SETTINGS, Change
from .figures import CallTimes, Figures

_STRETCH_CALLS = 1000  # long enough to hold whole bursts, and short enough for a sample to cover the day
# A queue that takes this share of the traffic's own length to drain, after the last arrival, only grows.
_BACKLOG_SHARE = 0.2
_FULL_SHARE = 0.9  # of a KV cache: a long prompt no longer fits


class Outcome(NamedTuple):
    figures: Figures
    peak_kv_tokens: float  # of the calls under way on one replica
    backlog: float  # how long the queue outlasts the arrivals, as a share of their span


@dataclass
class Deployment:
    """Arrays have an entry for each of `calls`, whose `row` is that position."""

    calls: EngineCalls
    replica: Array  # a position in `fits`
    outside: Array  # seconds before the call reached the engine: pool wait, network and the client's lag
    counted: Array  # the rest are only load
    gave_up: Array
    fits: Sequence[EngineFit]
    tenants: Sequence[str | None]  # by tenant id
    targets: Array  # see `Figures.of`
    software: str | None
    max_calls: int  # to simulate in one run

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
    def sample_size(self) -> int:
        return sum(int(np.sum(part.row != CARRIED)) for part in self._stretches)

    def keeps_up(self, outcome: Outcome) -> bool:
        return outcome.backlog <= max(_BACKLOG_SHARE, self.unchanged.backlog)

    @property
    def full_kv_tokens(self) -> int | None:
        """The size of the KV cache, if today's traffic fills it."""
        size = min(filter(None, (fit.settings.kv_tokens for fit in self.fits)), default=None)
        return size if size and self.unchanged.peak_kv_tokens > _FULL_SHARE * size else None

    def run(self, change: Change, kv_tokens: int | None = None, cache_hits: float = 1.0) -> Outcome:
        """`kv_tokens` bounds the KV cache further. `cache_hits` is the share of them that remain."""
        parts, runs, peak, backlog = [], [], 0.0, 0.0
        for part in self._stretches:
            part = part.where(~np.isin(part.arrivals.tenant, self._ids(change.without)))
            arrivals = part.arrivals._replace(
                at=part.arrivals.at / (change.traffic or 1),
                cached=part.arrivals.cached * cache_hits,
            )
            times = RunTimes(*np.full((len(RunTimes._fields), len(part.row)), np.nan))
            replica = self._route(part, change.replicas)
            for number in np.unique(replica).tolist():
                fit, own = self.fits[number % len(self.fits)], replica == number
                settings = self._settings(fit.settings, change)
                settings = replace(
                    settings, kv_tokens=min(filter(None, (settings.kv_tokens, kv_tokens)), default=None)
                )
                for column, values in zip(times, run(arrivals.where(own), fit.cost, settings), strict=True):
                    column[own] = values
                peak = max(peak, _peak_kv_tokens(arrivals.where(own), times.started[own], times.ended[own]))
            if len(part.row) > 1:
                last_start = np.max(arrivals.at + np.nan_to_num(times.started))
                backlog = max(backlog, (last_start - arrivals.at[-1]) / max(np.ptp(arrivals.at), 1.0))
            parts.append(part)
            runs.append(times)
        times = RunTimes(*np.hstack(runs))
        return Outcome(self._figures(joined(parts), times.first_token, times.ended), peak, backlog)

    def alone(self) -> Figures:
        """As if each call had an engine to itself."""
        sample, cost = joined(self._stretches), self.fits[0].cost
        prompt, cached, output = sample.arrivals.prompt, sample.arrivals.cached, sample.arrivals.output
        ttft = cost.delay + cost.delay_per_token * prompt + cost.floor + cost.prompt_work(prompt, cached)
        step = cost.floor + cost.per_decode + cost.per_context * (prompt + output / 2)
        return self._figures(sample, ttft, ttft + step * (output - 1))

    @cached_property
    def _stretches(self) -> list[EngineCalls]:
        """All the calls, or stretches spread evenly over them, each begun when the engines were emptiest."""
        count, ended_at = len(self.calls.row), self.calls.ended_at
        if count <= self.max_calls:
            return [self.calls]
        under_way = np.arange(count) - np.searchsorted(np.sort(ended_at), self.calls.arrivals.at, "right")
        length = min(_STRETCH_CALLS, self.max_calls)
        edges = np.linspace(0, count, self.max_calls // length + 1, dtype=int)
        parts = []
        for earliest, end in pairwise(edges):
            latest = min(earliest + length, end - length)
            start = earliest + int(np.argmin(under_way[earliest : latest + 1]))
            if under_way[start] <= length:
                parts.append(stretch(self.calls, start, start + length, ended_at))
        # A backlog that only grows can be followed from its start alone.
        return (
            parts if 2 * len(parts) > len(edges) - 1 else [stretch(self.calls, 0, self.max_calls, ended_at)]
        )

    def _ids(self, names: Sequence[str]) -> list[int]:
        return [self.tenants.index(name) for name in names]

    def _route(self, part: EngineCalls, replicas: int | None) -> Array:
        in_turn = np.arange(len(part.row)) % (replicas or len(self.fits))
        return in_turn if replicas else np.where(part.row == CARRIED, in_turn, self.replica[part.row])

    def _settings(self, found: SchedulerSettings, change: Change) -> SchedulerSettings:
        replicas = change.replicas or len(self.fits)  # each is simulated apart, with its share of a limit
        limits = {self.tenants.index(name): ceil(calls / replicas) for name, calls in change.limits.items()}
        given = {name: getattr(change, name) or getattr(found, name) for name in SETTINGS}
        last = found.low_priority | set(self._ids(change.low_priority))
        return replace(
            found, **given, fair=change.fair or found.fair, low_priority=last, tenant_limits=limits
        )

    def _figures(self, calls: EngineCalls, first_token: Array, ended: Array) -> Figures:
        """A call has only the figures that were observed of it, so that like is compared with like."""
        outside, gave_up = self.outside[calls.row], self.gave_up[calls.row]
        missed = gave_up & np.isnan(first_token)
        ended = np.where(np.isnan(calls.total), np.nan, ended)
        first_token = np.where(np.isnan(calls.ttft) & ~gave_up, np.nan, first_token)
        tpot = (ended - first_token) / np.where(calls.arrivals.output > 1, calls.arrivals.output - 1, np.nan)
        scored = (calls.row != CARRIED) & self.counted[calls.row]
        seconds = (
            np.where(missed, np.inf, each)[scored] for each in (first_token + outside, tpot, ended + outside)
        )
        return Figures.of(CallTimes(calls.arrivals.tenant[scored], *seconds), self.targets)


def _peak_kv_tokens(arrivals: Arrivals, started: Array, ended: Array) -> float:
    """Counting each call at half of its reply."""
    ran = ~np.isnan(started)
    tokens = (arrivals.prompt + np.where(np.isfinite(arrivals.patience), 0, arrivals.output / 2))[ran]
    moments = np.concatenate([(arrivals.at + ended)[ran], (arrivals.at + started)[ran]])
    changes = np.concatenate([-tokens, tokens])[np.argsort(moments, kind="stable")]
    return float(changes.cumsum().max(initial=0))
