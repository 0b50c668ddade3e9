"""Which calls lost enough time on an engine for anyone to care.

With an SLO, these are the calls that missed it mainly through lost time, of the tenants that miss it. With
none, a call must have lost far more: a shared engine always costs its calls a little.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._engine import Array
from ..options import Options
from ..store import Store
from .contention import STALLED, Contention

MIN_SLOW_CALLS = 8  # fewer are an anecdote

# The share of its wait, or of its time after the first token, that a call must have lost.
_WITH_SLO_WAIT, _WITH_SLO_DECODE = 0.5, 0.25
_NO_SLO_WAIT, _NO_SLO_DECODE = 2 / 3, 0.5
# With no SLO, a delay is noticed if it is half of the reply's own duration, within these bounds.
_NOTICED_SHARE, NEVER_NOTICED_SECONDS, _ALWAYS_NOTICED_SECONDS = 0.5, 0.1, 1.0

_JUDGED = """
    WITH missing AS (
        SELECT tenant_id FROM judged GROUP BY tenant_id HAVING avg(all_met::INT) < $share - 1e-12)
    SELECT row, NOT coalesce(ttft_met, true) AS ttft, NOT coalesce(tpot_met, true) AS tpot,
        NOT coalesce(total_met, true) AS total,
        retry_elapsed + lag_before_first_token + pool_wait + network AS lead
    FROM judged JOIN missing USING (tenant_id) WHERE NOT all_met"""


@dataclass(frozen=True)
class SlowCalls:
    """Marks on one engine's calls: those slowed before their first token, and those slowed after it."""

    contention: Contention
    waited: Array
    stalled: Array

    @cached_property
    def either(self) -> Array:
        either: Array = self.waited | self.stalled
        return either

    @property
    def count(self) -> int:
        return int(self.either.sum())

    @cached_property
    def lost(self) -> Array:
        """Each call's lost seconds, in the parts that made it slow."""
        lost: Array = self.waited * self.contention.lost_waiting + self.stalled * self.contention.paused
        return lost

    @cached_property
    def caused(self) -> Array:
        """The seconds of `lost` that each call caused, and in a sample those that it stands for."""
        caused: Array = self.contention.caused(self.waited, self.stalled) * self.contention.visits.represents
        return caused

    def where(self, keep: Array) -> "SlowCalls":
        return replace(self, waited=self.waited & keep, stalled=self.stalled & keep)

    def behind(self, causes: Array | None) -> dict[str, Array]:
        """The seconds of `lost` that were spent behind the marked calls, or any, by the kind of wait."""
        suffered = self.contention.suffered if causes is None else self.contention.suffered_behind(causes)
        return {
            kind: seconds * (self.stalled if kind == STALLED else self.waited)
            for kind, seconds in suffered.items()
        }

    def saved_without(self, causes: Array) -> float:
        """A lower bound on the seconds of `lost` that would be saved without the marked calls.

        A call saves its time behind them. In a queue it also moves up as far as the call before it did, so
        the backlog that a burst leaves behind counts against the burst.
        """
        suffered = self.contention.suffered_behind(causes)
        stalled = suffered.pop(STALLED)
        in_line = ~self.contention.visits.is_whole
        direct, lost = sum(suffered.values(), np.zeros(len(stalled))), self.contention.lost_waiting
        saved, moved_up = [], 0.0
        for own, limit in zip(direct[in_line].tolist(), lost[in_line].tolist(), strict=True):
            moved_up = min(max(own, moved_up), limit)
            saved.append(moved_up)
        return float(np.dot(saved, self.waited[in_line]) + np.dot(stalled, self.stalled))


def find_slow_calls(
    store: Store, contentions: dict[int, Contention], options: Options
) -> dict[int, SlowCalls]:
    """By `engine_id`."""
    if not options.slo_targets:
        return {key: _noticeably_slow(each, 1 - options.slo_share) for key, each in contentions.items()}
    judged = store.arrays(_JUDGED, share=options.slo_share)
    rows, missed = judged.pop("row"), {}
    for name, column in judged.items():
        missed[name] = np.zeros(store.distinct, column.dtype)
        missed[name][rows] = column
    return {key: _missing_the_slo(each, missed) for key, each in contentions.items()}


def _missing_the_slo(contention: Contention, missed_by_row: dict[str, Array]) -> SlowCalls:
    visits, lost, paused = contention.visits, contention.lost_waiting, contention.paused
    missed = {name: column[visits.row] for name, column in missed_by_row.items()}
    wait, decode = missed["lead"] + visits.first_token - visits.arrived, visits.ended - visits.first_token
    overall = missed["total"] & (lost + paused > _WITH_SLO_DECODE * (wait + decode))
    waited = missed["ttft"] & (lost > _WITH_SLO_WAIT * wait)
    stalled = missed["tpot"] & (paused > _WITH_SLO_DECODE * decode)
    return SlowCalls(contention, waited | overall, stalled | overall)


def _noticeably_slow(contention: Contention, tolerated_share: float) -> SlowCalls:
    visits, lost, paused = contention.visits, contention.lost_waiting, contention.paused
    wait, decode = visits.first_token - visits.arrived, visits.ended - visits.first_token
    noticed = np.clip(_NOTICED_SHARE * (decode - paused), NEVER_NOTICED_SECONDS, _ALWAYS_NOTICED_SECONDS)
    waited = (lost > _NO_SLO_WAIT * wait) & (lost > noticed)
    stalled = (paused > _NO_SLO_DECODE * decode) & (paused > noticed)
    counted = visits.group >= 0
    slow_count, count = (
        np.bincount(visits.tenant, marks) for marks in ((waited | stalled) & counted, counted)
    )
    # One slow call is a large share of a small tenant's, so those are judged with the engine as a whole.
    is_slow = np.where(
        count * tolerated_share >= 1,
        slow_count > tolerated_share * count,
        slow_count.sum() > tolerated_share * count.sum(),
    )
    of_slow_tenant = is_slow[visits.tenant] & counted
    return SlowCalls(contention, waited & of_slow_tenant, (stalled | waited) & of_slow_tenant)
