"""Who waited for whom, added up over the engines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..._engine import Array
from ..fleet import Fleet
from ..result import Blame, Remainder
from ..statistics.groups import Waited, name_of
from ..store import Store
from .calls import read_visits
from .contention import BEHIND_PREFILL, FOR_SLOT, SHARED_STEP, STALLED, Contention

_MIN_SECONDS = 1e-4  # less is rounding
_CAUSES_PER_VICTIM = 10
# Each cause costs one pass over its engine's calls, so large inputs name only the largest causes.
_PASS_BUDGET_CALLS, _MIN_CAUSES, _MAX_CAUSES = 20_000_000, 20, 100
# Calls still running at the end of a window leave small gaps even when nothing is sampled.
_MIN_SEEN_SHARE = 0.9


class Delay(NamedTuple):
    row: int  # of the call that was in the way
    seconds: float
    stalled: float  # the part of `seconds` after the first token


class Delays(NamedTuple):
    by_call: list[Delay]  # by the time before the first token, largest first
    unexplained: float
    alone: float | None = None  # the call's prefill with nothing in the way
    withheld: str | None = None  # why nobody can be named


class Ledger:
    """Every second that a counted call lost is in `pairs`, `other_causes` or `unexplained`.

    Engines in `withheld`, which gives the reason by `engine_id`, are left out.
    """

    OTHER_TENANTS = -1

    def __init__(self, store: Store, fleet: Fleet, withheld: Mapping[int, str]) -> None:
        self.tenants = [row["tenant"] for row in store.rows("SELECT tenant FROM tenants ORDER BY tenant_id")]
        self.contentions: dict[int, Contention] = {}  # by engine_id
        self.sampled: set[int] = set()  # engines of whose calls the traces hold only some
        self.by_group: dict[int, Waited] = defaultdict(Waited)
        self._withheld = withheld
        self._max_causes = min(max(_PASS_BUDGET_CALLS // store.distinct, _MIN_CAUSES), _MAX_CAUSES)
        self._engine_of_row = store.arrays("SELECT engine_id FROM calls ORDER BY rowid")["engine_id"]
        self._position_of_row = np.full(store.distinct, -1, np.int32)
        self._pairs: dict[tuple[int, int], Blame] = {}
        self._unnamed, self._unexplained = np.zeros((2, len(self.tenants)))

        servers = [row["server"] for row in store.rows("SELECT server FROM servers ORDER BY server_id")]
        self.server_names = [name_of(servers[engine.server_ids[0]], "server") for engine in fleet.engines]
        for engine_id, visits, stalls in read_visits(store, fleet.origin_us):
            if engine_id in withheld:
                continue
            if visits.represents.mean() * _MIN_SEEN_SHARE > 1:
                self.sampled.add(engine_id)
            fit = fleet.engines[engine_id].fit
            slots = fit.settings.slots if fit and fit.trusted else None
            contention = Contention(visits, stalls, sampled=engine_id in self.sampled, slots=slots)
            self.contentions[engine_id] = contention
            self._position_of_row[visits.row] = np.arange(len(visits.row))
            self._add_totals(contention, by_group=engine_id not in self.sampled)
            self._add_causes(contention, self.server_names[engine_id])

        self.pairs = sorted(self._pairs.values(), key=lambda pair: -pair.seconds)
        self.other_causes = self._remainders(self._unnamed)
        self.unexplained = self._remainders(self._unexplained)

    def delayed_by(self, row: int) -> Delays:
        """The calls that were in the way of this row of `calls`."""
        engine_id, position = int(self._engine_of_row[row]), int(self._position_of_row[row])
        if position < 0:
            return Delays([], 0.0, withheld=self._withheld.get(engine_id))
        contention = self.contentions[engine_id]
        visits = contention.visits
        by_call = [
            Delay(int(visits.row[other]), waited + stalled, stalled)
            for other, (waited, stalled) in sorted(
                contention.in_the_way_of(position).items(), key=lambda item: item[1], reverse=True
            )
        ]
        lost = contention.lost_waiting[position] + visits.stalled[position]
        unexplained = max(float(lost) - sum(delay.seconds for delay in by_call), 0)
        return Delays(by_call, unexplained, float(visits.alone[position]))

    def delays_by_cause(self) -> Iterator[tuple[int | None, Array, Array]]:
        """A `tenant_id`, or None for unexplained time; the rows that it delayed; and each one's seconds."""
        for contention in self.contentions.values():
            rows, unnamed = contention.visits.row, _total(contention.suffered)
            yield None, *_noticeable(rows, contention.lost_waiting + contention.visits.stalled - unnamed)
            for cause, suffered in self._by_cause(contention):
                unnamed = unnamed - _total(suffered)
                yield cause, *_noticeable(rows, _total(suffered))
            yield self.OTHER_TENANTS, *_noticeable(rows, unnamed)

    def _by_cause(self, contention: Contention) -> Iterator[tuple[int, dict[str, Array]]]:
        """The largest causes, and what each call suffered behind them."""
        tenant, counted = contention.visits.tenant, contention.visits.group >= 0
        harm = np.bincount(tenant, contention.caused(counted, counted))
        for cause in _largest(harm)[: self._max_causes].tolist():
            yield cause, contention.suffered_behind(tenant == cause)

    def _by_tenant(self, contention: Contention, seconds: Array) -> Array:
        visits = contention.visits
        return np.bincount(visits.tenant, seconds * (visits.group >= 0), len(self.tenants))

    def _add_totals(self, contention: Contention, *, by_group: bool) -> None:
        visits, suffered = contention.visits, contention.suffered
        behind_whole = contention.suffered_behind(visits.is_whole)
        queued = suffered[FOR_SLOT] + suffered[BEHIND_PREFILL]
        parts = {
            "for_slot": suffered[FOR_SLOT] - behind_whole[FOR_SLOT],
            "behind_prefill": suffered[BEHIND_PREFILL] + suffered[SHARED_STEP],
            "behind_unsplit": behind_whole[FOR_SLOT],
            "queued_unexplained": (contention.queued - queued).clip(0),
            "stalled_by_calls": suffered[STALLED],
            "stalled_unexplained": (visits.stalled - suffered[STALLED]).clip(0),
        }
        self._unexplained += self._by_tenant(contention, parts["queued_unexplained"])
        self._unexplained += self._by_tenant(contention, parts["stalled_unexplained"])
        self._unnamed += self._by_tenant(contention, _total(suffered))
        if not by_group:  # most of what a sample's calls waited for is missing
            return
        group_ids, group = np.unique(visits.group, return_inverse=True)
        for name, seconds in parts.items():
            for group_id, total in zip(group_ids.tolist(), np.bincount(group, seconds).tolist(), strict=True):
                if group_id >= 0:
                    waited = self.by_group[group_id]
                    setattr(waited, name, getattr(waited, name) + total)

    def _add_causes(self, contention: Contention, server: str) -> None:
        causes, seconds, stalled = [], [], []
        for cause, suffered in self._by_cause(contention):
            causes.append(cause)
            seconds.append(self._by_tenant(contention, _total(suffered)))
            stalled.append(self._by_tenant(contention, suffered[STALLED]))
        by_victim = np.transpose(seconds)
        for victim in np.flatnonzero(by_victim.sum(-1)).tolist():
            for column in _largest(by_victim[victim])[:_CAUSES_PER_VICTIM].tolist():
                cause, lost = causes[column], float(by_victim[victim, column])
                pair = self._pairs.setdefault(
                    (victim, cause), Blame(self.tenants[victim], self.tenants[cause])
                )
                pair.servers[server] = pair.servers.get(server, 0) + lost
                pair.seconds += lost
                pair.stalled += float(stalled[column][victim])
                pair.queued = pair.seconds - pair.stalled
                self._unnamed[victim] -= lost

    def _remainders(self, seconds: Array) -> list[Remainder]:
        return [Remainder(self.tenants[tenant], float(seconds[tenant])) for tenant in _largest(seconds)]


def _total(parts: Mapping[str, Array]) -> Array:
    first, *rest = parts.values()
    return sum(rest, first)


def _largest(seconds: Array) -> Array:
    """The positions of those that are more than rounding, largest first."""
    return np.argsort(-seconds, kind="stable")[: np.sum(seconds > _MIN_SECONDS)]


def _noticeable(rows: Array, seconds: Array) -> tuple[Array, Array]:
    keep = seconds > _MIN_SECONDS
    return rows[keep], seconds[keep]
