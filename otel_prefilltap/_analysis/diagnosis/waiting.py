"""Why calls lost time on one engine: a noisy tenant, a full server, or something that is not traced."""

import numpy as np

from ..._engine import Array
from ..._engine.fitting.fit import MAX_ERROR
from ..._text import counted, duration, listed, percent
from ..blame.contention import BEHIND_PREFILL, FOR_SLOT, SHARED_STEP, STALLED
from ..blame.ledger import Ledger
from ..blame.noisy import NoisyTenant, find_noisy_tenants, find_suspects, has_its_own_queue, likely_minimum
from ..blame.slow_calls import MIN_SLOW_CALLS, SlowCalls
from ..fleet import FleetEngine
from ..statistics.groups import name_of
from ..store import Store
from .advice import Remedy
from .cause import Cause

_MAJORITY, _NEARLY_ALL = 0.5, 0.85
_NOTABLE_SHARE = 0.25  # of the lost time, for a kind of wait to be named and given a remedy
_NOTABLE_RATIO = 2.0  # of a noisy tenant's calls to the others', for a difference to be mentioned
_MIN_CALLS_TO_CLEAR = 2 * MIN_SLOW_CALLS  # with fewer slow calls, a noisy tenant could hide among them

_HOST_COUNT = "SELECT count(DISTINCT host) FROM calls WHERE engine_id = $engine_id"
_LACKS_CALLS = "SELECT bool_or(calls_per_seen > 1) FROM calls WHERE engine_id = $engine_id"
_REPORTED = """
    SELECT rowid AS row, reported_queue + reported_prefill AS seconds FROM calls
    WHERE engine_id = $engine_id AND seconds IS NOT NULL ORDER BY rowid"""


class EngineDiagnosis:
    def __init__(self, store: Store, ledger: Ledger, engine: FleetEngine, name: str, slow: SlowCalls) -> None:
        self._store, self._ledger, self._engine, self._name = store, ledger, engine, name
        self._slow, self._visits = slow, slow.contention.visits
        self._sampled = engine.engine_id in ledger.sampled

    def causes(self) -> list[Cause]:
        slow = self._slow
        if slow.count < MIN_SLOW_CALLS:
            return []
        suspects = find_suspects(slow, len(self._ledger.contentions))
        is_mixed = self._may_be_several_replicas(suspects)
        if noisy := find_noisy_tenants(slow, suspects, self._doubts(is_mixed)):
            return [self._noisy(tenant) for tenant in noisy]

        # A stall that nothing explains is more often a proxy's or a parser's than the sign of other load.
        waited = slow.where(slow.waited)
        unexplained = self._unexplained(waited) if waited.count >= MIN_SLOW_CALLS else 0.0
        is_unexplained = unexplained > (_NEARLY_ALL if self._model_explains_waits() else _MAJORITY)
        if is_unexplained and (cause := self._outside_engine(waited)):
            return [cause]
        explained = slow.caused.sum() / slow.lost.sum() if slow.count >= _MIN_CALLS_TO_CLEAR else 0.0
        if self._sampled:
            if explained > _NEARLY_ALL and not suspects:  # scaled up, the calls seen leave nothing to find
                return [self._full(suspects)]
            return [self._too_small_a_sample()] if waited.count >= MIN_SLOW_CALLS else []
        if is_unexplained and self._store.value(_LACKS_CALLS, engine_id=self._engine.engine_id):
            return [self._unfinished()]
        if is_unexplained:
            return [self._unseen_load(waited, unexplained)]
        if is_mixed and suspects and not self._full_without(suspects):
            return [self._mixed()]
        return [self._full(suspects)] if explained > _MAJORITY else []

    def _doubts(self, is_mixed: bool) -> int:
        """A sample hides the other calls. Unless it names the replica, it also hides who shared one."""
        is_named = self._engine.replica is not None and not self._engine.replica_inferred
        return self._sampled + (is_mixed or (self._sampled and not is_named))

    def _unexplained(self, slow: SlowCalls) -> float:
        """The share of their waiting that no traced call accounts for, in the ledger or the engine model."""
        explained = sum(seconds.sum() for kind, seconds in slow.behind(None).items() if kind != STALLED)
        share = float(1 - explained / slow.contention.lost_waiting[slow.waited].sum())
        return max(share, self._engine.fit.unexplained) if self._engine.fit else share

    def _model_explains_waits(self) -> bool:
        """A fit can mimic untraced calls with a limit on slots that the traced calls do not show."""
        fit = self._engine.fit
        return bool(fit and fit.trusted and (not fit.settings.slots or self._slow.contention.is_ever_full))

    def _may_be_several_replicas(self, suspects: list[int]) -> bool:
        """Not if the traces name the replica, or if a model of one queue reproduces the waits."""
        engine = self._engine
        if (engine.replica and not engine.replica_inferred) or (engine.fit and engine.fit.error <= MAX_ERROR):
            return False
        return engine.mixed or any(has_its_own_queue(self._visits, suspect) for suspect in suspects)

    def _full_without(self, suspects: list[int]) -> bool:
        """Whether the suspects queue apart, and the others' own calls account for most of what they lose."""
        others = ~np.isin(self._visits.tenant, suspects)
        slow = self._slow.where(others)
        return slow.caused[others].sum() > _MAJORITY * slow.lost.sum() > 0 and all(
            has_its_own_queue(self._visits, suspect) for suspect in suspects
        )

    def _noisy(self, noisy: NoisyTenant) -> Cause:
        own, slow = self._visits.tenant == noisy.tenant_id, noisy.slow
        behind = slow.behind(own)
        behind_it = np.sum(list(behind.values()), axis=0)
        name, victims = name_of(self._ledger.tenants[noisy.tenant_id]), self._tenants_by(behind_it)
        stalled = behind[STALLED].sum() / behind_it.sum()
        harms = ["queueing"] * int(stalled < 1 - _NOTABLE_SHARE) + ["stalls"] * int(stalled > _NOTABLE_SHARE)
        culprit = (
            f"{name}, a noisy tenant" if self._ledger.tenants[noisy.tenant_id] else "calls with no tenant"
        )
        share = percent(noisy.share)
        if self._sampled:
            low, high = likely_minimum(noisy.share, noisy.margin), min(noisy.share + noisy.margin, 1)
            share = f"about {share} (from this sample, likely {percent(low)} to {percent(high)})"
        cause = self._cause(
            "noisy_tenant",
            slow,
            f"{listed(victims)} {'is' if len(victims) == 1 else 'are'} slowed by {listed(harms)}, "
            f"caused by {culprit}.",
            f"{name} sends {percent(noisy.call_share)} of the calls on {self._name}, but causes {share} of "
            f"the delay in {counted(slow.count, 'slow call')} of other tenants. "
            f"{self._difference(own)}".rstrip(),
            ["tenant_limits", "priority", *_remedies(behind)],
        )
        cause.group_ids |= set(self._visits.group[own].tolist())
        cause.about, cause.tenant_id = [name, *victims], noisy.tenant_id
        cause.rows = self._rows(slow.caused * own, 1) + self._rows(behind_it, 2)
        return cause

    def _difference(self, own: Array) -> str:
        """What makes its calls harmful, for the reader. The verdict does not depend on it."""
        visits = self._visits
        running = visits.ended - visits.began - visits.stalled
        ours, theirs = visits.prompt[own].mean(), visits.prompt[~own].mean()
        if ours >= _NOTABLE_RATIO * theirs > 0:
            if self._engine.tokens_estimated:
                return f"Its prompts are about {ours / theirs:.0f} times as long as theirs."
            return f"Its prompts average {ours:,.0f} tokens; the others' average {theirs:,.0f}."
        ours, theirs = running[own].mean(), running[~own].mean()
        if ours >= _NOTABLE_RATIO * theirs:
            return f"Its calls run for {duration(ours)} on average; the others' run for {duration(theirs)}."
        gaps = np.diff(visits.arrived[own])
        is_bursty = len(gaps) and _NOTABLE_RATIO * np.median(gaps) < _MAJORITY * gaps.mean()
        return "Its calls come in bursts." if is_bursty else ""

    def _full(self, suspects: list[int]) -> Cause:
        slow, behind, tenant = self._slow, self._slow.behind(None), self._visits.tenant
        worst = np.bincount(tenant, slow.lost).argmax()
        headline = "No single tenant is the cause. The server is full."
        why = "No tenant delays the others far beyond its share of the calls."
        if len(self._ledger.tenants) == 1:
            headline, why = "The server is full.", ""
        elif slow.where(tenant != worst).count < MIN_SLOW_CALLS and (
            slow.caused[tenant == worst].sum() > _MAJORITY * slow.caused.sum()
        ):
            headline = (
                f"{name_of(self._ledger.tenants[worst])} waits behind its own calls, which fill the server."
            )
            why = "They hardly slow any other tenant."
        elif suspects:
            why = "Some calls are heavier than others, but no tenant clearly causes most of the delay."
        if self._sampled:
            why = "In this sample, no tenant delays the others far beyond its share of the calls."
        mostly = "for a free slot" if _remedies(behind)[0] == "slots" else "behind other calls' prompts"
        return self._cause(
            "no_cause",
            slow,
            headline,
            f"On {self._name}, {counted(slow.count, 'slow call')} {self._typical_loss(slow)}, mostly "
            f"{mostly}. {why}".rstrip(),
            sorted(["replica", *_remedies(behind)], key=lambda remedy: remedy != "slots"),
        )

    def _unseen_load(self, slow: SlowCalls, unexplained: float) -> Cause:
        cause = self._cause(
            "unseen_load",
            slow,
            f"{self._name} is busy with work that these traces do not show.",
            f"{counted(slow.count, 'slow call')} {self._typical_loss(slow)}, and for {percent(unexplained)} "
            "of "
            "that time no traced call was in the way, so no tenant is blamed.",
            ["unseen"],
        )
        if self._store.value(_HOST_COUNT, engine_id=self._engine.engine_id) > 1:
            cause.evidence += " Hosts whose clocks disagree would look the same."
            cause.remedies.append("clocks")
        if self._engine.replica is None or self._engine.replica_inferred:
            cause.remedies.append("name_replicas")
        return cause

    def _outside_engine(self, slow: SlowCalls) -> Cause | None:
        visits = self._visits
        reported = self._store.arrays(_REPORTED, engine_id=self._engine.engine_id)
        timed = slow.waited & np.isin(visits.row, reported["row"])
        if timed.sum() < _MAJORITY * slow.count:
            return None
        inside = reported["seconds"][np.searchsorted(reported["row"], visits.row[timed])]
        waited = (visits.first_token - visits.arrived)[timed]
        # vLLM's figures leave out the wait for a step that is under way, which the running streams feel too.
        if (
            inside.sum() > _NOTABLE_SHARE * waited.sum()
            or slow.contention.paused.sum() > _MAJORITY * waited.sum()
        ):
            return None
        return self._cause(
            "outside_engine",
            slow,
            f"Calls to {self._name} are delayed outside the engine, before they reach its queue.",
            f"{counted(slow.count, 'slow call')} typically waited {duration(np.median(waited))} for a first "
            f"token, of which the engine reports {duration(np.median(inside))}. No other call explains the "
            "rest.",
            ["gateway"],
        )

    def _too_small_a_sample(self) -> Cause:
        seen = percent(1 / self._visits.represents.mean())
        return self._cause(
            "sampled",
            self._slow,
            f"Calls wait on {self._name}, but too few were sampled to tell who causes it.",
            f"{counted(self._slow.count, 'slow call')} {self._typical_loss(self._slow)}. The traces hold "
            "about "
            f"{seen} of the calls, and among those no tenant stands out by more than chance.",
            ["every_call"],
        )

    def _unfinished(self) -> Cause:
        return self._cause(
            "sampled",
            self._slow,
            f"Calls wait on {self._name}, but the traces lack some calls, so no tenant is blamed.",
            "Gaps in the calls' numbers show that some are unfinished, or were not exported.",
            ["every_call"],
        )

    def _mixed(self) -> Cause:
        return self._cause(
            "unknown_replicas",
            self._slow,
            f"Calls wait on {self._name}, which seems to be several replicas, so no tenant is blamed.",
            "The traces do not say which replica served each call, so they cannot show who shared one.",
            ["name_replicas"],
        )

    def _cause(
        self, kind: str, slow: SlowCalls, headline: str, evidence: str, remedies: list[Remedy]
    ) -> Cause:
        return Cause(
            kind=kind,
            about=[self._name, *self._tenants_by(slow.lost)],
            headline=headline,
            evidence=evidence,
            remedies=remedies,
            engine_id=self._engine.engine_id,
            slowed_calls=slow.count,
            group_ids=set(np.unique(self._visits.group[slow.either]).tolist()),
            rows=self._rows(slow.lost, 3),
        )

    def _tenants_by(self, seconds: Array) -> list[str]:
        totals = np.bincount(self._visits.tenant, seconds)
        return [name_of(self._ledger.tenants[each]) for each in np.argsort(-totals)[: np.sum(totals > 0)]]

    def _rows(self, seconds: Array, count: int) -> list[int]:
        rows: list[int] = self._visits.row[np.argsort(-seconds, kind="stable")[:count]].tolist()
        return rows

    def _typical_loss(self, slow: SlowCalls) -> str:
        return f"typically lost {duration(float(np.median(slow.lost[slow.either])))} waiting"


def _remedies(behind: dict[str, Array]) -> list[Remedy]:
    """For each kind of wait that matters, the largest first."""
    seconds: dict[Remedy, float] = {
        "slots": behind[FOR_SLOT].sum(),
        "prefill_wait": behind[BEHIND_PREFILL].sum() + behind[SHARED_STEP].sum(),
        "stalls": behind[STALLED].sum(),
    }
    remedies = [name for name in seconds if seconds[name] >= _NOTABLE_SHARE * sum(seconds.values())]
    if "prefill_wait" in remedies and "stalls" in remedies:  # one setting mends both
        remedies.remove("stalls")
    return sorted(remedies, key=seconds.__getitem__, reverse=True)
