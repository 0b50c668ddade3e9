"""Find the simplest explanation of one route's calls that a fitted run reproduces.

That is one engine. If it does not fit, it may be one engine with a slow period, or several replicas, or a
prefix cache that the server does not report. Each of those is kept only if it fits clearly better. A slow
replica shows in the streams' paces, and needs no fit.

All fits draw on one allowance of calls, so that the time taken does not grow with the number of engines.
"""

from dataclasses import replace

import numpy as np

from ..._engine.arrays import positions_by_value
from ..._engine.fitting.fit import MAX_FIT_CALLS, can_fit, fit_engine
from ..._engine.fitting.judge import CLOSE_ERROR, HOPELESS_ERROR, MAX_ERROR, EngineFit, judge
from ..._engine.fitting.stretches import sample_stretches
from .engine import Engine
from .paces import find_slow_period, on_slow_replica
from .replicas import around_slowest, has_one_queue, infer_replicas, seem_mixed
from .table import CallTable, Route, Stalls

_BETTER_ERROR_SHARE = 0.6  # another explanation must cut the error to this share
_ONE_LOOP = {"ahead": False, "prefill_first": False, "prefill_workers": 0}  # it plans a step and then runs it
KNOWN_SETTINGS: dict[str | None, dict[str, int]] = {
    "llama.cpp": _ONE_LOOP,
    "ollama": _ONE_LOOP,
    "vllm": {"prefill_first": False},
}
_FIRST_FIT_CALLS = MAX_FIT_CALLS // 2  # a fit that is neither close nor hopeless on these is redone on more
_ALLOWANCE = 8000  # calls, at a few milliseconds each
_MAX_ASSIGNED_CALLS = 20_000  # to inferred replicas, at a tenth of a millisecond each
_CHECKED_CALLS = 6000  # for a check that takes one run


class Modeller:
    def __init__(self, stalls: Stalls) -> None:
        self._stalls = stalls
        self._allowance = _ALLOWANCE
        self._known: dict[str, int] = {}  # settings of the route being modelled
        self._siblings: dict[str | None, EngineFit | None] = {}  # for each model, a trusted starting point

    def engines(self, table: CallTable, route: Route) -> list[Engine]:
        self._known = KNOWN_SETTINGS.get(route["software"], {})
        whole = self._fit(table, self._siblings.get(route["model"]))
        if whole.trusted:
            self._siblings.setdefault(route["model"], whole.fit)
        if whole.error > CLOSE_ERROR and (by_pace := self._by_pace(table)):
            return by_pace
        if whole.fit and (changed := self._with_slow_period(table)):
            return [changed]
        if whole.fit is None or whole.error <= CLOSE_ERROR:
            return [whole]
        max_error = min(MAX_ERROR, _BETTER_ERROR_SHARE * whole.error)
        return self._as_replicas(table, max_error) or self._with_cache(whole.table, max_error) or [whole]

    def as_one(self, table: CallTable, found: list[Engine]) -> Engine | None:
        """One engine for a route's calls and some others, if it fits clearly better than what was `found`."""
        if (error := min(engine.error for engine in found)) <= CLOSE_ERROR:
            return None
        both = self._fit(table)
        return both if both.trusted and both.error <= _BETTER_ERROR_SHARE * error else None

    def _fit(self, table: CallTable, similar: EngineFit | None = None) -> Engine:
        fit = self._fit_sample(sample_stretches(table, _FIRST_FIT_CALLS), similar)
        if fit and CLOSE_ERROR / 2 < fit.worst_error < HOPELESS_ERROR and len(table) > _FIRST_FIT_CALLS:
            fit = self._fit_sample(sample_stretches(table, MAX_FIT_CALLS), fit)
        if not fit:
            return Engine(table)
        mixed = not (fit.trusted or has_one_queue(table)) and seem_mixed(
            sample_stretches(table, _CHECKED_CALLS)
        )
        return Engine(table.resized(fit.size_factors), fit, mixed)

    def _fit_sample(self, sample: CallTable, similar: EngineFit | None) -> EngineFit | None:
        """Once the allowance is spent, only the similar model is tried, as it is."""
        if not can_fit(sample):
            return None
        if self._allowance <= 0:
            return similar and judge(sample, similar.cost, similar.settings, similar.size_factors)
        self._allowance -= max(len(sample), _FIRST_FIT_CALLS)
        return fit_engine(sample, self._known, similar)

    def _with_slow_period(self, table: CallTable) -> Engine | None:
        """That period and the other times must each have a model, which does not fit the other."""
        if not (slowness := find_slow_period(table)):
            return None
        is_slow = slowness.calls
        usual = self._fit(table[~is_slow])
        slow = self._fit(table[is_slow])
        for one, other in (usual, slow), (slow, usual):
            # Where few calls queued, a model cannot have taken a backlog for a cost, so it need only match.
            is_calm = one.error <= MAX_ERROR and 2 * one.table.found_no_queue.mean() > 1
            if not (one.fit and (one.trusted or is_calm)):
                return None
            others = sample_stretches(other.table, _FIRST_FIT_CALLS)
            if judge(others, one.fit.cost, one.fit.settings).worst_error <= MAX_ERROR:
                return None
        latest, covered = (slow, is_slow) if is_slow[-1] else (usual, ~is_slow)
        assert latest.fit
        return replace(
            latest, table=table.resized(latest.fit.size_factors), covered=covered, slowness=slowness
        )

    def _with_cache(self, table: CallTable, max_error: float) -> list[Engine]:
        if not table.unreported_hits.any():
            return []
        found = self._fit(replace(table, cached=table.cached + table.unreported_hits * table.prompt))
        return [found] if found.trusted and found.error <= max_error else []

    def _by_pace(self, table: CallTable) -> list[Engine]:
        """The quick replicas, and then the slow one."""
        # Streams that met a burst on any of the replicas are slow too, but they are not one engine's.
        if (is_slow := on_slow_replica(table)) is None or (slow := self._fit(table[is_slow])).mixed:
            return []
        quick = self._fit(table[~is_slow])
        several = quick.mixed and self._as_replicas(table[~is_slow], MAX_ERROR)
        return [replace(each, is_certain=True) for each in (*(several or [quick]), slow)]

    def _as_replicas(self, table: CallTable, max_error: float) -> list[Engine]:
        """A few calls are tried first. Those that there is no time for stay together, as the last engine."""
        if self._allowance <= 0 or has_one_queue(table):
            return []
        self._allowance -= _FIRST_FIT_CALLS
        for count in sorted({min(len(table), most) for most in (MAX_FIT_CALLS, _MAX_ASSIGNED_CALLS)}):
            is_assigned, replicas, errors = around_slowest(table, count), list[Engine](), 0.0
            assigned = table[is_assigned]
            parts = positions_by_value(infer_replicas(assigned, self._stalls)).values()
            if len(parts) == 1:
                return []
            for part in parts:
                found = self._fit(assigned[part], next((it.fit for it in replicas if it.trusted), None))
                replicas.append(found)
                error = max(found.error, found.fit.unexplained) if found.fit else HOPELESS_ERROR
                errors += min(error, HOPELESS_ERROR) * np.nansum(found.table.ttft)
                if errors > max_error * np.nansum(assigned.ttft):
                    return []
        return replicas if is_assigned.all() else [*replicas, Engine(table[~is_assigned], mixed=True)]
