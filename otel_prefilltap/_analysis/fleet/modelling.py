"""Find the simplest account of one route's calls that a fitted run reproduces.

That is one engine; or else one engine whose speed changed; or else several replicas. A more elaborate account
is kept only if its fits are trusted and clearly better. All fits draw on one allowance of calls, the busiest
routes first, so the time taken does not grow with the number of engines.
"""

from dataclasses import dataclass, field

import numpy as np

from ..._engine import (
    CARRIED,
    MAX_ERROR,
    MIN_CALLS,
    Array,
    EngineCalls,
    EngineFit,
    fit_engine,
    judge,
    resized,
    run,
    sample_stretches,
)
from ..._engine.cache import guess_cached
from .replicas import infer_replicas, seem_mixed
from .table import CallTable, Pauses, positions_by_value

_GOOD_ERROR = 0.1  # no other account is looked for
_CLEAR_GAIN = 0.6  # of the error, for another account to be kept
_MIN_SPEED_CHANGE = 1.3
_MAX_SIZE_GROUPS = 6  # each costs the fit a few runs
# The allowance counts the calls that fits run, at about half a millisecond each.
_MIN_ALLOWANCE, _MAX_ALLOWANCE = 1700, 7000
_MIN_FIT_CALLS, _MAX_FIT_CALLS = 200, 1500
_FIT_OVERHEAD = 80
_MAX_ASSIGNED_CALLS = 20_000
_SPEED_CALLS = 6000


@dataclass
class Modelled:
    table: CallTable  # with the sizes of prompts as the fit found them
    fit: EngineFit | None = None
    size_factors: dict[int, float] = field(default_factory=dict)  # by tenant
    mixed: bool = False
    earlier: "Modelled | None" = None  # before its speed changed
    slowed_by: float = 1.0

    @property
    def error(self) -> float:
        return self.fit.worst_error if self.fit else np.inf

    @property
    def trusted(self) -> bool:
        return self.fit is not None and self.fit.trusted


class Modeller:
    def __init__(self, call_count: int, route_count: int) -> None:
        self._allowance = min(_MIN_ALLOWANCE + call_count // 5, _MAX_ALLOWANCE)
        self._assignable = _MAX_ASSIGNED_CALLS
        # A third is for the first fits, so that other accounts can be tried.
        self._fit_calls = int(
            np.clip(self._allowance // (3 * route_count or 1), _MIN_FIT_CALLS, _MAX_FIT_CALLS)
        )

    def engines(self, table: CallTable, pauses: Pauses, sibling: Modelled | None) -> list[Modelled]:
        """`sibling` is another replica of the same pool, whose model is tried once the allowance is spent."""
        whole = self._fit(table, self._fit_calls, sibling)
        if whole.fit is None:
            return [whole]
        if changed := self._change_of_speed(whole, table):
            return [changed]
        if whole.error <= _GOOD_ERROR:
            return [whole]
        if replicas := self._replicas(whole, table, pauses):
            return replicas
        if cached := self._unreported_cache(whole):
            return [cached]
        whole.mixed = not whole.trusted and seem_mixed(_sample(table, _SPEED_CALLS))
        return [whole]

    def _fit(self, table: CallTable, max_calls: int, sibling: Modelled | None = None) -> Modelled:
        sample = _sample(table, max_calls)
        if np.isfinite(sample.ttft).sum() < MIN_CALLS:
            return Modelled(table)
        if self._allowance > 0:
            self._allowance -= len(sample.row) + _FIT_OVERHEAD
            tenants, group = _size_groups(table)
            fit, factors = fit_engine(sample, np.where(sample.row == CARRIED, -1, group[sample.row]), similar=sibling.fit if sibling else None)
            size_factors = dict(zip(tenants, factors.tolist(), strict=False))
            return Modelled(_resize(table, size_factors), fit, size_factors)
        if sibling is None or sibling.fit is None:
            return Modelled(table)
        table = _resize(table, sibling.size_factors)
        fit = judge(_sample(table, max_calls), sibling.fit.cost, sibling.fit.settings)
        return Modelled(table, fit if fit.trusted else None, sibling.size_factors)

    def _change_of_speed(self, whole: Modelled, table: CallTable) -> Modelled | None:
        """A lasting step in how much longer replies took to decode than in the fitted run."""
        assert whole.fit is not None
        sample = _sample(whole.table, _SPEED_CALLS)
        times = run(sample.arrivals, whole.fit.cost, whole.fit.settings)
        observed, modelled = sample.total - sample.ttft, times.ended - times.first_token
        timed = (observed > 0) & (modelled > 0)
        slower = np.log(observed[timed] / modelled[timed])
        if len(slower) < 2 * MIN_CALLS:
            return None
        before = np.arange(1, len(slower))
        drift = np.abs(np.cumsum(slower - slower.mean()))[:-1] / np.sqrt(before * before[::-1])
        cut = MIN_CALLS + int(np.argmax(drift[MIN_CALLS - 1 : len(slower) - MIN_CALLS]))
        factor = float(np.exp(np.median(slower[cut:]) - np.median(slower[:cut])))
        if 1 / _MIN_SPEED_CHANGE < factor < _MIN_SPEED_CHANGE:
            return None
        position = sample.row[timed][cut]
        earlier, later = (
            self._fit(table.where(part), self._fit_calls) for part in np.s_[:position, position:]
        )
        if not (earlier.trusted and later.trusted):
            return None
        later.earlier, later.slowed_by = earlier, factor
        return later

    def _unreported_cache(self, whole: Modelled) -> Modelled | None:
        table = whole.table
        if not table.cache_unknown.any():
            return None
        arrivals = table.calls.arrivals._replace(cached=guess_cached(table.calls, table.cache_unknown))
        found = self._fit(table._replace(calls=table.calls._replace(arrivals=arrivals)), self._fit_calls)
        return found if found.trusted and found.error < _CLEAR_GAIN * whole.error else None

    def _replicas(self, whole: Modelled, table: CallTable, pauses: Pauses) -> list[Modelled]:
        """The calls that there is no time to assign stay together, as the last engine."""
        count = min(len(table.route), self._assignable)
        if self._allowance <= 0 or count < 2 * MIN_CALLS:
            return []
        start = int(np.clip(np.nanargmax(table.calls.ttft) - count // 2, 0, len(table.route) - count))
        positions = np.arange(start, start + count)
        self._assignable -= count
        self._allowance -= _MIN_FIT_CALLS * 2
        assigned = table.where(positions)
        parts = positions_by_value(infer_replicas(assigned.calls, pauses.of(positions))).values()
        if len(parts) == 1:
            return []
        max_calls = max(self._allowance // len(parts) - _FIT_OVERHEAD, _MIN_FIT_CALLS)
        self._allowance = max(self._allowance, len(parts) * (_MIN_FIT_CALLS + _FIT_OVERHEAD))
        replicas: list[Modelled] = []
        for part in parts:
            sibling = next((each for each in replicas if each.trusted), None)
            replicas.append(self._fit(assigned.where(part), min(max_calls, self._fit_calls), sibling))
        fitted = [each for each in replicas if each.fit]
        waits = [np.nansum(each.table.calls.ttft) for each in fitted]
        error = np.average([each.error for each in fitted], weights=waits) if fitted else np.inf
        if error > min(MAX_ERROR, _CLEAR_GAIN * whole.error):
            return []
        if count < len(table.route):
            replicas.append(
                Modelled(table.where(np.r_[:start, start + count : len(table.route)]), mixed=True)
            )
        return replicas


def _sample(table: CallTable, max_calls: int) -> EngineCalls:
    """Its `row` is a position in the table."""
    return sample_stretches(table.calls._replace(row=np.arange(len(table.route))), max_calls)


def _size_groups(table: CallTable) -> tuple[list[int], Array]:
    """The tenants with the most guessed tokens, and each call's place among them, or -1."""
    arrivals = table.calls.arrivals
    guessed = np.bincount(arrivals.tenant, arrivals.prompt * table.size_guessed)
    tenants = np.argsort(-guessed, kind="stable")[: min(_MAX_SIZE_GROUPS, np.count_nonzero(guessed))]
    place = np.full(len(guessed), -1)
    place[tenants] = np.arange(len(tenants))
    return tenants.tolist(), np.where(table.size_guessed, place[arrivals.tenant], -1)


def _resize(table: CallTable, size_factors: dict[int, float]) -> CallTable:
    if not size_factors:
        return table
    arrivals = table.calls.arrivals
    factors = np.ones(max(arrivals.tenant.max(), *size_factors) + 1)
    factors[list(size_factors)] = list(size_factors.values())
    arrivals = resized(arrivals, np.where(table.size_guessed, arrivals.tenant, -1), factors)
    return table._replace(calls=table.calls._replace(arrivals=arrivals))
