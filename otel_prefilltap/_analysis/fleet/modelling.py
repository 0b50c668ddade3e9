"""Find the simplest explanation of one route's calls that a fitted run reproduces.

That is one engine. If it does not fit, it may be one engine whose speed changed, or several replicas, or a
prefix cache that the server does not report. Each of those is kept only if it fits clearly better. A slow
replica shows in the streams' paces, and needs no fit.

All fits draw on one allowance of calls, the busiest routes first, so that the time taken does not grow with
the number of engines.
"""

from dataclasses import dataclass, field

import numpy as np

from ..._engine import CARRIED, MAX_ERROR, MIN_CALLS, EngineFit, fit_engine, judge
from ..._engine.fitting.cache import guess_cached
from ..._engine.fitting.fit import FEW_CALLS
from ..._engine.fitting.speed import find_speed_change
from .paces import on_slow_replica
from .replicas import around_slowest, infer_replicas, seem_mixed
from .sizes import resize, size_groups
from .table import CallTable, Pauses, positions_by_value

_GOOD_ERROR = 0.1  # no other explanation is looked for
_CLEAR_GAIN = 0.6  # the share of the error to which another explanation must cut it
_MAX_UNSIZED_SHARE = 0.2  # of calls, with neither tokens nor bytes
_NEVER_AHEAD = ("llama.cpp", "ollama")  # their one loop plans a step and then runs it

# A fit takes about half a millisecond for each call. A larger input, which takes longer to read, gets more.
_MIN_ALLOWANCE, _MAX_ALLOWANCE, _ALLOWANCE_PER_CALL = 1300, 7000, 0.2
_MIN_FIT_CALLS, _MAX_FIT_CALLS = 200, 1500
_FIT_OVERHEAD, _INFERENCE_OVERHEAD = 80, 400  # in calls that take as long
_MAX_ASSIGNED_CALLS = 20_000  # to inferred replicas, at a tenth of a millisecond each
_CHECKED_CALLS = 6000  # for a check that takes one run


@dataclass
class Modelled:
    table: CallTable  # with the sizes of prompts as the fit found them
    fit: EngineFit | None = None
    size_factors: dict[int, float] = field(default_factory=dict)  # by tenant
    mixed: bool = False
    told_by_pace: bool = False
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
        self._allowance = min(_MIN_ALLOWANCE + round(_ALLOWANCE_PER_CALL * call_count), _MAX_ALLOWANCE)
        self._known: dict[str, bool] = {}  # settings of the route being modelled
        self._assignable = _MAX_ASSIGNED_CALLS
        share = self._allowance // (route_count + 2)  # which leaves some for other explanations
        self._fit_calls = min(max(share, _MIN_FIT_CALLS), _MAX_FIT_CALLS)

    def engines(
        self, table: CallTable, pauses: Pauses, software: str | None, sibling: Modelled | None
    ) -> list[Modelled]:
        """`sibling` is another engine that serves the same model."""
        self._known = {"ahead": False} if software in _NEVER_AHEAD else {}
        whole = self._fit(table, self._fit_calls, sibling)
        if whole.error > _GOOD_ERROR and (by_pace := self._by_pace(table, pauses)):
            return by_pace
        if whole.fit is None:
            return [whole]
        if changed := self._with_speed_change(whole.fit, whole.table, table):
            return [changed]
        if whole.error <= _GOOD_ERROR:
            return [whole]
        max_error = min(MAX_ERROR, _CLEAR_GAIN * whole.error)
        if found := self._as_replicas(table, pauses, max_error) or self._with_cache(whole.table, max_error):
            return found
        whole.mixed = not whole.trusted and seem_mixed(table.sample(_CHECKED_CALLS))
        return [whole]

    def together(self, table: CallTable, unexplained: Modelled) -> Modelled | None:
        """One engine for these calls of two routes, if that explains what one route's own calls did not."""
        self._allowance, self._known = max(self._allowance, 1), {}
        found = self._fit(table, self._fit_calls)
        return found if found.trusted and found.error <= _CLEAR_GAIN * unexplained.error else None

    def _fit(self, table: CallTable, max_calls: int, sibling: Modelled | None = None) -> Modelled:
        """Once the allowance is spent, only the sibling's model is tried, as it is."""
        sample, similar = table.sample(max_calls), sibling.fit if sibling else None
        if (sample.ttft > 0).sum() < MIN_CALLS or np.mean(sample.arrivals.prompt <= 1) > _MAX_UNSIZED_SHARE:
            return Modelled(table)
        if self._allowance > 0:
            self._allowance -= max(len(sample.row), FEW_CALLS) + _FIT_OVERHEAD
            tenants, group = size_groups(table)
            group = np.where(sample.row == CARRIED, -1, group[sample.row])
            fit, factors = fit_engine(sample, group, self._known, similar)
            size_factors = dict(zip(tenants, factors.tolist(), strict=False))
            return Modelled(resize(table, size_factors), fit, size_factors)
        if sibling is None or similar is None:
            return Modelled(table)
        table = resize(table, sibling.size_factors)
        fit = judge(table.sample(max_calls), similar.cost, similar.settings)
        return Modelled(table, fit if fit.trusted else None, sibling.size_factors)

    def _with_speed_change(self, fit: EngineFit, fitted: CallTable, table: CallTable) -> Modelled | None:
        if self._allowance <= 0 or not (change := find_speed_change(fitted.sample(_CHECKED_CALLS), fit)):
            return None
        position, factor = change
        earlier = self._fit(table.where(slice(position)), self._fit_calls)
        if not earlier.trusted:
            return None
        later = self._fit(table.where(slice(position, None)), self._fit_calls)
        later.earlier, later.slowed_by = earlier, factor
        return later if later.trusted else None

    def _with_cache(self, table: CallTable, max_error: float) -> list[Modelled]:
        if not table.cache_unknown.any():
            return []
        arrivals = table.calls.arrivals._replace(cached=guess_cached(table.calls, table.cache_unknown))
        found = self._fit(table.with_arrivals(arrivals), self._fit_calls)
        return [found] if found.trusted and found.error <= max_error else []

    def _by_pace(self, table: CallTable, pauses: Pauses) -> list[Modelled]:
        """The quick replicas, and then the slow one."""
        if (is_slow := on_slow_replica(table)) is None:
            return []
        # Streams that met a burst on any of the replicas are slow too, but they are not one engine's.
        if (slow := self._fit_part(table.where(is_slow))).mixed:
            return []
        positions = np.flatnonzero(~is_slow)
        quick = self._fit_part(table.where(positions))
        several = quick.mixed and self._as_replicas(table.where(positions), pauses.of(positions), MAX_ERROR)
        engines = [*(several or [quick]), slow]
        for engine in engines:
            engine.told_by_pace = True
        return engines

    def _fit_part(self, table: CallTable) -> Modelled:
        part = self._fit(table, self._fit_calls)
        part.mixed = part.fit is not None and not part.trusted and seem_mixed(table.sample(_CHECKED_CALLS))
        return part

    def _as_replicas(self, table: CallTable, pauses: Pauses, max_error: float) -> list[Modelled]:
        """The calls that there is no time to assign stay together, as the last engine."""
        if self._allowance <= 0 or self._assignable < 2 * MIN_CALLS:
            return []
        positions = around_slowest(table.calls, self._assignable)
        assigned = table.where(positions)
        parts = positions_by_value(infer_replicas(assigned.calls, pauses.of(positions))).values()
        self._allowance -= _INFERENCE_OVERHEAD
        if len(parts) == 1:
            return []
        self._assignable -= len(positions)
        self._allowance = max(self._allowance, _MIN_FIT_CALLS + _FIT_OVERHEAD + 1)  # for two fits at least
        max_calls = min(max(self._allowance // len(parts) - _FIT_OVERHEAD, _MIN_FIT_CALLS), self._fit_calls)
        replicas: list[Modelled] = []
        for part in parts:
            sibling = next((each for each in replicas if each.trusted), None)
            replicas.append(self._fit(assigned.where(part), max_calls, sibling))
        # A replica with no fit counts as a poor one.
        errors = [each.error if each.fit else 2 * MAX_ERROR for each in replicas]
        if np.average(errors, weights=[np.nansum(each.table.calls.ttft) for each in replicas]) > max_error:
            return []
        rest = np.delete(np.arange(len(table.route)), positions)
        return [*replicas, Modelled(table.where(rest), mixed=True)] if len(rest) else replicas
