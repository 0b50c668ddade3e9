"""The verdict in words: who is slow, why, and what to change."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ... import _names as names
from ..._text import counted, duration, listed, percent
from ..blame.ledger import Ledger
from ..blame.noisy import NoisyTenant
from ..result import Finding, Group, Options, name_of
from .advice import Remedy, advise, chunk_tokens
from .bounds import FAILING_SHARE, Bound, bound_of, queue_remedies

_ServerRow = Mapping[str, Any]  # of the store's table

# Most pressing first.
_HEADLINES = {
    "gave_up": "calls give up while waiting",
    names.QUEUE: "queue-bound",
    "scheduling": "bound by scheduling, with a good median but a bad tail from queueing in bursts",
    "model_load": "waiting for the model to load",
    "pool": "pool-bound, waiting for a connection inside the app",
    names.NETWORK: "network-bound",
    names.PREFILL: "prefill-bound",
    "stalls": "decode-bound, with streams that stall",
    "reader": "bound by the app, which reads its streams slowly",
    "buffered": "replies arrive all at once, so their phases cannot be told apart",
    names.DECODE: "decode-bound",
    "unknown": "the split between queue and prefill is unknown, so neither can be named",
    "failing": "calls fail before they are answered",
    "within_slo": "within the SLO",
    "too_few": "too few calls for a diagnosis",
}


def diagnose(
    overall: Group,
    groups: list[Group],
    ledger: Ledger,
    servers: Sequence[_ServerRow],
    options: Options,
) -> list[Finding]:
    """The findings, most pressing first. Also gives each group its own diagnosis."""
    by_kind, server_named = defaultdict(list), {server["server"]: server for server in servers}
    for group in (overall, *groups):
        bound = bound_of(group, options)
        group.bound_by, group.diagnosis = bound.kind, str(_finding([group], bound, server_named))
        if group is not overall:
            by_kind[bound.kind].append((group, bound))
    # Many small groups still say something when taken together.
    undiagnosed = sum(group.requests for group in groups if group.bound_by == "too_few")
    if undiagnosed >= overall.requests / 2 and overall.bound_by != "too_few":
        by_kind[overall.bound_by] = [(overall, bound_of(overall, options))]

    findings = [_noisy(tenant, servers[tenant.server_id]) for tenant in ledger.noisy]
    if failing := [group for group in groups if group.errors >= FAILING_SHARE * group.requests]:
        findings.append(_errors(sorted(failing, key=lambda group: -group.errors)))
    for kind in filter(by_kind.__contains__, _HEADLINES):
        worst_first = sorted(by_kind[kind], key=lambda item: -(item[0].wait.p95 or 0) * item[0].requests)
        findings.append(_finding([group for group, _ in worst_first], worst_first[0][1], server_named))
    queueing = [group for kind in ("gave_up", names.QUEUE, "scheduling") for group, _ in by_kind[kind]]
    has_blame = queueing and all(group.waited for group in queueing)
    if has_blame and ledger.compared_tenants and not ledger.noisy:
        findings.append(_no_cause(overall))
    return findings


def _no_cause(overall: Group) -> Finding:
    evidence = "None both causes much of the others' waiting and sends heavier, more or burstier calls."
    if overall.split["unknown"] >= 0.25:
        evidence += f" But {percent(overall.split['unknown'])} of the calls have no split, and may hide one."
    return Finding(
        kind="no_cause", about=[], headline="No tenant stands out as the cause.", evidence=evidence
    )


def _finding(groups: list[Group], bound: Bound, server_named: Mapping[str | None, _ServerRow]) -> Finding:
    """The evidence is that of the first group."""
    first, evidence = groups[0], " ".join(bound.evidence)
    about = [group.name for group in groups]
    return Finding(
        kind=bound.kind,
        about=about,
        headline=f"{listed(about)}: {_HEADLINES[bound.kind]}.",
        evidence=f"For {first.name}: {evidence}" if len(groups) > 1 else evidence,
        changes=_advice(bound.remedies, server_named[first.slowest_server]),
        trace_ids=first.trace_ids[bound.examples] or first.trace_ids["total"],
    )


def _advice(remedies: list[Remedy], server: _ServerRow) -> list[str]:
    chunk = chunk_tokens(server["long_prompt_tokens"], server["prefill_rate"])
    return advise(remedies, server["engine"], chunk)


def _errors(groups: list[Group]) -> Finding:
    first, about = groups[0], [group.name for group in groups]
    least = percent(min(group.errors / group.requests for group in groups))
    return Finding(
        kind="errors",
        about=about,
        headline=f"{listed(about)}: {least}{' or more' * (len(groups) > 1)} of the calls fail.",
        evidence=f"{first.errors:,} of {counted(first.requests, 'call')} of {first.name} failed, "
        f"most often with {name_of(first.top_error, 'error type')}.",
        trace_ids=first.trace_ids["failed"],
    )


def _noisy(noisy: NoisyTenant, server: _ServerRow) -> Finding:
    cause, victims = name_of(noisy.tenant), [name_of(victim) for victim in noisy.victims]
    queued, stalled = noisy.waited.queued_behind_calls, noisy.waited.stalled_by_calls
    harms = []
    remedies: list[Remedy] = ["tenant_limits", "priority"]
    if queued >= stalled / 4:
        harms.append("queueing")
        remedies += queue_remedies(noisy.waited)
    if stalled >= queued / 4:
        harms.append("stalls")
        remedies += [] if "prefill_wait" in remedies else ["stalls"]
    lost = [
        f"{duration(time)} {how}" for how, time in (("queued", queued), ("stalled", stalled)) if time > 1e-3
    ]
    return Finding(
        kind="noisy_tenant",
        about=[cause, *victims],
        headline=f"{listed(victims)} {'is' if len(victims) == 1 else 'are'} slowed by {listed(harms)}, "
        f"caused by {cause}, a noisy tenant.",
        evidence=f"On {server['name']} the victims' calls spent {listed(lost)} behind {cause}'s, "
        f"{percent(noisy.share_of_waiting)} of their waiting. "
        f"{cause} differs by more than chance: {'; '.join(noisy.differences)}.",
        changes=_advice(remedies, server),
        trace_ids=noisy.trace_ids,
    )
