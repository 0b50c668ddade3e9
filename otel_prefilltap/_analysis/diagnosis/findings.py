"""The verdict in words: who is slow, why, and what to change.

Causes come first (`waiting`, `replicas`, `client`), then failures, then where each group's time goes.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ... import _names as names
from ..._text import counted, listed, percent
from ..blame.ledger import Ledger
from ..blame.slow_calls import find_slow_calls
from ..fleet import Fleet, FleetEngine
from ..options import Options
from ..result import Finding
from ..statistics.groups import Group, name_of
from ..store import Store
from ..whatif.remedies import rank_remedies
from .advice import HOSTED, PREDICTABLE, Remedy, advise, chunk_tokens
from .bounds import FAILING_SHARE, bound_of
from .cause import Cause
from .client import lag_causes
from .replicas import compare_replicas, slowdown
from .waiting import EngineDiagnosis

# Most pressing first.
_HEADLINES = {
    "gave_up": "calls time out or are cancelled while they wait for a first token",
    "retries": "calls are refused at first, and lose their time in the SDK's retries",
    names.QUEUE: "calls wait in the server's queue before it starts on them (queue-bound)",
    "scheduling": "most calls start promptly, but the slowest wait long in the server's queue",
    "model_load": "calls wait for the model to load",
    "pool": "calls wait inside the app for a free connection (pool-bound)",
    names.NETWORK: "calls are slow to reach the server (network-bound)",
    names.PREFILL: "the server takes long to read the prompts (prefill-bound)",
    "stalls": "streams stall in the middle of the reply",
    "reader": "the app reads its streams more slowly than the server writes them",
    "buffered": "replies arrive all at once, so something is holding the streams back",
    names.DECODE: "most of the time goes to generating the reply (decode-bound)",
    "unknown": "the time goes to the server, but the traces do not show to which phase",
    "failing": "calls fail before they are answered",
    "client_lag": "the app's own process delays the calls",
    "within_slo": "within the SLO",
    "too_few": "too few calls for a diagnosis",
}
# A group that is slow in one of these ways needs the remedy for its cause, where one was found.
_SYMPTOMS = {"gave_up", names.QUEUE, "scheduling", "stalls", "client_lag"}
_OF_THE_HARDWARE = ("slow_replica", "slowdown")
_SHOWN_WITHIN_SLO = (*_OF_THE_HARDWARE, "client_lag")
_MAX_PREDICTED = 2  # causes whose remedies are tried on the engine model, which takes a moment
_REFUSALS = ("429", "503", "529")


@dataclass
class Diagnosis:
    store: Store
    fleet: Fleet
    ledger: Ledger
    options: Options

    def findings(self, overall: Group, groups: list[Group]) -> list[Finding]:
        """Most pressing first. Also gives each group its own diagnosis."""
        misses = [group.misses("all", self.options.slo_share) for group in groups]
        all_is_well = False in misses and True not in misses
        causes = self._engine_causes() + lag_causes(self.store, overall, groups, self.options)
        causes = [cause for cause in causes if not all_is_well or cause.kind in _SHOWN_WITHIN_SLO]
        causes.sort(key=lambda cause: (cause.kind != "noisy_tenant", -cause.slowed_calls))
        causes = _merged(causes)

        findings = [self._cause_finding(cause, predict=n < _MAX_PREDICTED) for n, cause in enumerate(causes)]
        if failing := [group for group in groups if _failed_share(group) >= FAILING_SHARE]:
            findings.append(self._errors(sorted(failing, key=lambda group: -group.errors)))
        findings += self._bound_findings(overall, groups, list(zip(causes, findings, strict=False)))
        if all_is_well and overall.bound_by == "within_slo":
            findings = [finding for finding in findings if finding.kind not in ("within_slo", "too_few")]
            findings.insert(0, _within_slo(overall, groups, is_only_finding=not findings))
            findings.sort(key=lambda finding: finding.kind != "errors")
        return findings

    def _engine_causes(self) -> list[Cause]:
        slow = find_slow_calls(self.store, self.ledger.contentions, self.options)
        engine_names = [self._name_of(engine) for engine in self.fleet.engines]
        replicas = {each[0]: each for each in compare_replicas(self.store, self.fleet, engine_names, slow)}
        causes = []
        for engine_id, slow_calls in slow.items():
            engine, name = self.fleet.engines[engine_id], engine_names[engine_id]
            _, is_slow, replica_cause = replicas.get(engine_id, (engine_id, False, None))
            # On a slow replica every long prompt is in the way, through no fault of its sender.
            found = (
                [] if is_slow else EngineDiagnosis(self.store, self.ledger, engine, name, slow_calls).causes()
            )
            if replica_cause and not any(cause.tenant_id is not None for cause in found):
                found = [replica_cause]
            causes += [*filter(None, [slowdown(engine, name)]), *found]
        return causes

    def _name_of(self, engine: FleetEngine) -> str:
        name = name_of(self._servers[engine.server_ids[0]]["server"], "server")
        if engine.server_ids[0] in self._servers_with_several_models:
            name = f"{name_of(engine.model, 'model')} at {name}"
        return name if engine.replica is None else f"replica {name_of(engine.replica)} of {name}"

    @cached_property
    def _servers(self) -> list[dict[str, Any]]:
        return self.store.rows("SELECT * FROM servers ORDER BY server_id")

    @cached_property
    def _servers_with_several_models(self) -> set[int]:
        models = defaultdict(set)
        for engine in self.fleet.engines:
            models[engine.server_ids[0]].add(engine.model)
        return {server_id for server_id, served in models.items() if len(served) > 1}

    @cached_property
    def _server_named(self) -> dict[str | None, dict[str, Any]]:
        return {server["server"]: server for server in self._servers}

    def _cause_finding(self, cause: Cause, *, predict: bool) -> Finding:
        changes = None
        if predict and cause.kind in ("noisy_tenant", "no_cause"):
            changes = rank_remedies(self.store, self.fleet, self.options, cause.tenant_id, cause.engine_id)
        if changes is None:
            changes = _advice(
                cause.remedies, self._servers[self.fleet.engines[cause.engine_id].server_ids[0]]
            )
        return Finding(
            kind=cause.kind,
            about=cause.about,
            headline=cause.headline,
            evidence=cause.evidence,
            changes=changes or [_last_resort(cause)],
            trace_ids=list(dict.fromkeys(map(self.store.trace_id, cause.rows))),
        )

    def _bound_findings(
        self, overall: Group, groups: list[Group], causes: list[tuple[Cause, Finding]]
    ) -> list[Finding]:
        """One for each kind of bound."""
        by_kind = defaultdict(list)
        for group_id, group in enumerate(groups):
            cause = next((each for each in causes if group_id in each[0].group_ids), None)
            finding = self._diagnose_group(group, cause)
            by_kind[finding.kind].append((group, finding))
        # Many small groups still say something when taken together.
        finding = self._diagnose_group(overall, next((each for each in causes if each[0].group_ids), None))
        undiagnosed = sum(group.requests for group, _ in by_kind["too_few"])
        if 2 * undiagnosed >= overall.requests and finding.kind != "too_few":
            by_kind[finding.kind] = [(overall, finding)]
        for kind in "client_lag", "failing":  # each has a finding of its own, with more to say
            by_kind.pop(kind, None)
        return [_together(by_kind[kind]) for kind in _HEADLINES if by_kind[kind]]

    def _diagnose_group(self, group: Group, cause: tuple[Cause, Finding] | None) -> Finding:
        bound = bound_of(group, self.options, lagged=cause is not None and cause[0].kind == "client_lag")
        finding = Finding(
            kind=bound.kind,
            about=[group.name],
            headline=f"{group.name}: {_HEADLINES[bound.kind]}.",
            evidence=" ".join(bound.evidence),
            changes=_advice(bound.remedies, self._server_named[group.slowest_server]),
            trace_ids=group.trace_ids[bound.examples] or group.trace_ids["total"],
        )
        if cause and finding.changes and (bound.kind in _SYMPTOMS or cause[0].kind in _OF_THE_HARDWARE):
            finding.changes = cause[1].changes
        group.bound_by, group.diagnosis = bound.kind, str(finding)
        return finding

    def _errors(self, groups: list[Group]) -> Finding:
        first, about = groups[0], [group.name for group in groups]
        least = percent(min(map(_failed_share, groups)))
        error = first.top_error or ""
        remedy: Remedy = "retries" if error in _REFUSALS else "errors"
        if "timeout" in error.lower():
            remedy = "timeouts"
        attempts = "attempt" if first.retried else "call"
        return Finding(
            kind="errors",
            about=about,
            headline=f"{listed(about)}: {least}{' or more' * (len(groups) > 1)} of the calls fail.",
            evidence=f"{first.errors:,} of {counted(first.requests, attempts)} of {first.name} failed, "
            f"most often with {'HTTP ' * error.isdigit()}{name_of(first.top_error, 'error type')}.",
            changes=_advice([remedy], self._server_named[first.slowest_server]) if not first.gave_up else [],
            trace_ids=first.trace_ids["failed"],
        )


def _together(diagnosed: list[tuple[Group, Finding]]) -> Finding:
    """Groups with the same bound, on the evidence of the one that waited longest."""
    ranked = sorted(diagnosed, key=lambda each: -(each[0].wait.p95 or 0) * each[0].requests)
    first, finding = ranked[0]
    if len(ranked) > 1:
        finding.about = [group.name for group, _ in ranked]
        finding.headline = f"{listed(finding.about)}: {_HEADLINES[finding.kind]}."
        finding.evidence = f"For {first.name}: {finding.evidence}"
    return finding


def _within_slo(overall: Group, groups: list[Group], *, is_only_finding: bool) -> Finding:
    slo = overall.slo["all"]
    met = f"{percent(slo.share)} of {counted(slo.judged, 'call')} met it."
    return Finding(
        kind="within_slo",
        about=[group.name for group in groups if group.slo["all"].judged],
        headline="Within the SLO. Nothing needs to change." if is_only_finding else "Within the SLO.",
        evidence=f"Every group of calls that can be judged is within the SLO. In all, {met}",
        trace_ids=overall.trace_ids["wait"],
    )


def _merged(causes: list[Cause]) -> list[Cause]:
    """The same cause on several engines is one finding, with the evidence of the first."""
    first: dict[tuple[str, str | None], Cause] = {}
    for cause in causes:
        is_named = cause.kind in ("noisy_tenant", *_SHOWN_WITHIN_SLO)
        kept = first.setdefault((cause.kind, cause.about[0] if is_named else None), cause)
        kept.group_ids |= cause.group_ids
        kept.about = list(dict.fromkeys(kept.about + cause.about[1:]))
    if any(cause.kind == "noisy_tenant" for cause in causes):
        # Its calls may be too few to show it as the cause on every replica that it uses.
        covered = set().union(*(cause.group_ids for cause in causes if cause.kind == "noisy_tenant"))
        return [
            cause
            for cause in first.values()
            if cause.kind not in ("no_cause", "sampled") or not cause.group_ids & covered
        ]
    return list(first.values())


def _last_resort(cause: Cause) -> str:
    if cause.tenant_id is not None:
        return f"Give {cause.about[0]} a replica of its own: no limit or setting is predicted to help."
    return "No setting is predicted to help. Run prefilltap whatif to see how many replicas you need."


def _failed_share(group: Group) -> float:
    """As the app saw it, so a retry that succeeded is no failure."""
    return group.app.errors / group.app.calls if group.app and group.app.calls else 0.0


def _advice(remedies: list[Remedy], server: dict[str, Any]) -> list[str]:
    chunk = chunk_tokens(server["long_prompt_tokens"], server["prefill_rate"])
    sentences = (
        f"General advice: {sentence}" if remedy in PREDICTABLE and server["engine"] != HOSTED else sentence
        for remedy in remedies
        for sentence in advise([remedy], server["engine"], chunk)
    )
    return list(dict.fromkeys(sentences))
