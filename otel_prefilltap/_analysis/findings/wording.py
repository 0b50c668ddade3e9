"""A trouble as a finding, in the sentences of its row in `causes.py`."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from ..._engine import Array
from ..._engine.arrays import weighted_quantile
from ..._text import counted, duration, listed, moment, name_of, percent
from ..causes import CAUSES, FACTS, KINDS
from ..engines import Engine, Fleet
from ..lost_time.engine import TENANTS
from ..options import Options
from ..remedies import advise, chunk_tokens
from ..result import Finding
from ..store import Store
from .crowding import EXAMPLES, explain_full, name_culprit
from .troubles import Trouble, Troubles

_STRAY_SHARE = 0.01  # of a trouble's time at each end, which does not count when we say when it was
_QUIET_SHARE = 0.1  # of the traffic's time must lie before a trouble, or after, for it to have begun or ended
_TOO_MANY_REQUESTS = "429"
_REFUSALS = (_TOO_MANY_REQUESTS, "503", "529")
_GAVE_UP = "Of the slow calls, {gave_up} gave up before a first token."
_FACTS = f"""
    SELECT {", ".join(f"{sql} AS {name}" for name, (sql, _) in FACTS.items())}, mode(service) AS service,
        mode(engine_id) AS engine_id, bool_or(streamed) AS is_streamed,
        count(input_tokens) > 0 AS has_usage, count(DISTINCT host) AS hosts
    FROM served JOIN wanted USING (row)"""
_TRACE_IDS = "SELECT row, trace_id FROM served JOIN wanted USING (row)"


def finding_of(trouble: Trouble, store: Store, fleet: Fleet, troubles: Troubles, options: Options) -> Finding:
    cause, lost, rows = CAUSES[trouble.cause], troubles.lost, trouble.rows
    [facts] = store.select(_FACTS, rows)
    engine, tenant = fleet.engines[facts["engine_id"]], lost.tenant[rows]
    in_pool = lost.counted & (troubles.places["pool_id"] == engine.pool_id)
    felt = trouble.seconds * (tenant != (trouble.culprit[1].tenant if trouble.culprit else -1))
    by_tenant = np.bincount(tenant, felt)
    slowed = [name_of(lost.tenants[each]) for each in np.argsort(-by_tenant)[: np.count_nonzero(by_tenant)]]
    is_slowed = np.isin(lost.tenant, tenant) & lost.counted

    places = {"pool_id": engine.pool_name, "engine_id": engine.name, "service": facts["service"]}
    whom = name_of(places.get(cause.per or ""), "service name")
    words = {name: write(facts[name]) for name, (_, write) in FACTS.items() if facts[name]} | {
        "whom": whom,
        "slowed": listed(slowed),
        "share": percent(len(rows) / max(is_slowed.sum(), 1)),
        "factor": f"{engine.slowness.factor if engine.slowness else engine.busier_by or 1:.1f}",
    }
    calls = counted(len(rows), "slow call" if lost.slow[:, rows].any() else "call")
    typical = duration(weighted_quantile(trouble.seconds, np.sqrt(trouble.seconds), 1 / 2))
    kind = KINDS.get(trouble.cause, trouble.cause)
    finding = Finding(
        kind=kind,
        about=[name_of(engine.replica) if kind == "slow_replica" else whom] * bool(cause.per) + slowed,
        headline=re.sub("^replica", "Replica", cause.headline.format(**words)),
        evidence=f"{calls} typically {'spent' if cause.is_own_work else 'lost'} {typical} {cause.where}."
        if cause.where
        else f"{counted(len(rows), 'call')} failed.",
        seconds=float(trouble.seconds.sum()),
    )
    examples, remedies = rows[np.argsort(-felt)[:EXAMPLES]].tolist(), _applicable(cause.remedies, facts)
    if trouble.culprit:
        more, worst = name_culprit(finding, trouble, *trouble.culprit, lost)
        examples, remedies = [worst, *examples[:-1]], remedies + more
    elif trouble.cause == TENANTS:
        remedies = explain_full(finding, lost.pools[engine.pool_id], lost) + remedies
    elif _is_limit_at_work(trouble, facts, troubles, is_slowed, in_pool) or (
        trouble.cause == "pool" and set(slowed) <= set(options.limited)
    ):
        finding.headline = (
            f"A limit holds back {listed(slowed)}, as it is meant to. The other tenants are well."
        )
        remedies = []
    for sentence in re.findall(r"[^ ][^.]*\.", f"{cause.detail} {_GAVE_UP}"):
        with suppress(KeyError):
            finding.evidence += f" {sentence.format(**words)}"

    _date(
        finding, troubles.places["start"][rows], np.sqrt(trouble.seconds), troubles.places["start"][in_pool]
    )
    finding.changes = advise(remedies, store.servers[engine.server_id]["software"], _chunk(engine))
    trace_ids = {each["row"]: each["trace_id"] for each in store.select(_TRACE_IDS, examples)}
    finding.trace_ids = list(dict.fromkeys(trace_ids[row] for row in examples))
    return finding


def _is_limit_at_work(
    trouble: Trouble, facts: dict[str, Any], troubles: Troubles, is_slowed: Array, in_pool: Array
) -> bool:
    """Whether only tenants that send more than any other are refused, and the others are within bounds."""
    lost, others = troubles.lost, in_pool & ~is_slowed
    if trouble.cause not in ("errors", "retries") or facts["error"] != _TOO_MANY_REQUESTS or not others.any():
        return False
    calls = np.bincount(lost.tenant)[lost.tenant]
    return bool(calls[others].max() < calls[is_slowed].min() and not lost.slow[:, others].any())


def _applicable(remedies: str, facts: dict[str, Any]) -> list[str]:
    if remedies == "errors":
        error = facts["error"] or ""
        return ["retries" if error in _REFUSALS else "timeouts" if "timeout" in error.lower() else "errors"]
    needless = {"stream": facts["is_streamed"], "usage": facts["has_usage"], "clocks": facts["hosts"] < 2}
    return [remedy for remedy in remedies.split() if not needless.get(remedy)]


def _date(finding: Finding, slow_at: Array, weights: Array, all_at: Array) -> None:
    """Say when it began and ended, if it did so while there were calls."""
    first, last = (weighted_quantile(slow_at, weights, share) for share in (_STRAY_SHARE, 1 - _STRAY_SHARE))
    earliest, latest = all_at.min(initial=first), all_at.max(initial=last)
    # A quiet stretch must be longer than any between two of its slow calls, or it may only be another.
    quiet = np.diff(np.sort(slow_at)).max(initial=_QUIET_SHARE * (latest - earliest))
    if first - earliest > quiet:
        finding.since = moment(first)
        finding.evidence += f" It began at {finding.since:%T} UTC."
    if latest - last > quiet:
        finding.until = moment(last)
        finding.evidence += f" It ended at {finding.until:%T} UTC."


def _chunk(engine: Engine) -> int | None:
    arrivals = engine.table.calls.arrivals
    tokens = (arrivals.prompt - arrivals.cached).astype(float)
    if not tokens.any() or engine.tokens_estimated:
        return None
    return chunk_tokens(
        np.average(tokens, weights=tokens), tokens.sum() / (engine.prefill_alone.sum() or np.inf)
    )
