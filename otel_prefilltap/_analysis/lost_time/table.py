"""The table of lost time: for each cause, part and call, its seconds. And which of them made a call slow."""

from collections import defaultdict

import numpy as np

from ..._engine.arrays import Array
from ..._providers import HOSTED
from ..causes import CAUSES, SHARED_API, SURELY_NOTICED_SECONDS
from ..engines.fleet import Fleet
from ..engines.table import NOTICED_SECONDS
from ..slo import is_missed
from ..store import Store
from .engine import EngineTime
from .provider import slow_periods
from .visits import AFTER, BEFORE

_AT_THE_SERVER = ("queue", "prefill", "unknown", "decode", "stalls")  # which an engine's calls divide anew

CUT_OFF = "the traces are cut off"

_CALLS = """
    SELECT tenant_id, counted AND NOT retried AS counted, failed AND NOT gave_up AS failed, buffered,
        missed_tokens > 0 AS has_missed, all_met IS NOT NULL AS is_judged,
        coalesce(app_total, 'nan') AS app_total, coalesce(output_tokens, chunks, 1) - 1 AS steps,
        coalesce(NOT ttft_met, false) AS late, coalesce(NOT tpot_met, false) AS slowed,
        coalesce(NOT total_met, false) AS long, pool_id, engine_id, start,
        dense_rank() OVER (ORDER BY service) AS service, coalesce(group_id, -1) AS group_id,
        coalesce(input_tokens, 0) AS input_tokens, {seconds}
    FROM served LEFT JOIN groups USING (row) ORDER BY row"""


class LostTime:
    """Arrays have a row for BEFORE and one for AFTER, and a column for each row of `calls`."""

    def __init__(self, store: Store, fleet: Fleet, *, is_cut_off: bool) -> None:
        self.store, self.fleet, self.tenants = store, fleet, store.tenants
        columns = (
            f"({cause.before})::FLOAT AS {name}_before, ({cause.after})::FLOAT AS {name}_after"
            for name, cause in CAUSES.items()
        )
        self.calls = calls = store.arrays(_CALLS.format(seconds=", ".join(columns)))
        self.tenant, self.counted, self.has_missed = calls["tenant_id"], calls["counted"], calls["has_missed"]
        nothing = np.zeros((2, store.distinct), np.float32)
        self.seconds: dict[str, Array] = defaultdict(nothing.copy, unknown=nothing.copy())
        for cause in CAUSES:
            if (seconds := np.array([calls.pop(f"{cause}_before"), calls.pop(f"{cause}_after")])).any():
                self.seconds[cause] = seconds
        self.engines: list[EngineTime] = []
        self.withheld: dict[str, str] = {}  # by a pool's name, why its time is not divided among its tenants
        for engine in fleet.engines:
            if is_cut_off or engine.route["software"] == HOSTED:
                self.withheld[engine.pool_name] = CUT_OFF if is_cut_off else SHARED_API
            elif engine.table:
                self.engines.append(time := EngineTime(engine, fleet.stalls))
                self._divide_anew(time, ~calls["buffered"][time.rows])
        for cause in list(self.seconds):
            if wholes := CAUSES[cause].part_of:
                wanted = self.seconds[cause]
                self.seconds[cause] = nothing.copy()
                for whole in wholes:
                    taken = np.minimum(wanted - self.seconds[cause], self.seconds[whole])
                    self.seconds[whole] -= taken
                    self.seconds[cause] += taken
        self.slow_factors: dict[int, float] = {}  # of the hosted engines that had a slow period
        for engine_id, part, rows, factor in slow_periods(store):
            self.slow_factors[engine_id] = max(factor, self.slow_factors.get(engine_id, 0))
            for cause in self.seconds.keys() & _AT_THE_SERVER:
                self.seconds["slowdown"][part, rows] += self.seconds[cause][part, rows] * (1 - 1 / factor)
                self.seconds[cause][part, rows] /= factor
        self._move_failures(calls["failed"], calls["app_total"])
        self._mark_slow()
        for time in self.engines:
            time.slow = self.slow[:, time.rows]

    def seconds_that_made_slow(self, cause: str) -> Array:
        """Each call's seconds that made it slow."""
        weights = self._own_weights if CAUSES[cause].is_own_work else self.slow
        return np.asarray((self.seconds[cause] * weights).sum(0))

    def pool(self, pool_id: int) -> list[EngineTime]:
        return [time for time in self.engines if time.engine.pool_id == pool_id]

    def _divide_anew(self, time: EngineTime, is_timed: Array) -> None:
        rows = time.rows[is_timed]
        for cause in self.seconds.keys() & _AT_THE_SERVER:
            self.seconds[cause][:, rows] = 0
        for cause, part, seconds in time.by_cause():
            if seconds.any():
                self.seconds[cause][part, rows] = seconds[..., is_timed]

    def _move_failures(self, failed: Array, totals: Array) -> None:
        """A call that failed loses its own work and its retries, and at least the time of a usual call."""
        if failed.any():
            wasted = np.zeros(failed.sum())
            for cause in [name for name in self.seconds if CAUSES[name].is_own_work or name == "retries"]:
                wasted += self.seconds[cause][:, failed].sum(0)
                self.seconds[cause][:, failed] = 0
            usual = np.nanmedian(totals) if np.isfinite(totals).any() else NOTICED_SECONDS
            self.seconds["errors"][BEFORE, failed] = np.maximum(wasted, usual)

    def _mark_slow(self) -> None:
        """Mark the parts of calls that missed a target or, with no SLO, lost more than their own work.

        Only in tenants that miss the SLO, since every tenant has a few such calls.
        """
        store = self.store
        calls = self.calls
        own, lost = np.zeros((2, 2, store.distinct), np.float32)
        for cause, seconds in self.seconds.items():
            (own if CAUSES[cause].is_own_work else lost)[:] += seconds
        missed = np.array([calls["late"], calls["slowed"], calls["long"]])
        judged = self.counted
        if store.options.slo_targets:
            slow = missed[:2] | missed[-1]
            judged = judged & (calls["is_judged"] | calls["failed"])
        else:
            noticed = np.clip(own[AFTER] / 2, NOTICED_SECONDS, SURELY_NOTICED_SECONDS)
            slow = (lost > [2 * own[BEFORE], own[AFTER]]) & (lost > noticed)
            for cause in self.seconds.keys() & {"slow_replica", "slowdown"}:
                slow |= self.seconds[cause] > 0
        slow = (slow | calls["failed"]) & self.counted
        good, judged = (np.bincount(self.tenant, marks) for marks in (judged & ~slow.any(0), judged))
        self.slow = slow & is_missed(good, judged, store.options.slo_share)[self.tenant]

        # Own work makes a call slow as far as it takes over half of a target that the call missed.
        half_targets = np.where(missed, store.targets[:, self.tenant], np.nan) / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = 1 - half_targets / [own[BEFORE], own[AFTER] / calls["steps"].clip(1), own.sum(0)]
        self._own_weights = np.nan_to_num(np.fmax(shares[:2], shares[-1]), neginf=0).clip(0) * self.slow
