"""A trouble as a finding, in the sentences of its row in `causes.py`."""

import re
from contextlib import suppress

import numpy as np

from ..._engine.arrays import Array, largest_first, weighted_quantile
from ..._names import LOAD_SERVICE
from ..._providers import HOSTED
from ..._text import counted, duration, listed, moment, name_of, percent, time_of_day
from ..._types import Fields
from ..causes import CAUSES, FACTS, KINDS, POOL_IN_REPLAY
from ..engines.engine import Engine
from ..groups import EXAMPLES
from ..lost_time.engine import BEHIND_TENANTS
from ..lost_time.suspects import FAR_MORE
from ..lost_time.table import LostTime
from ..remedies import advise, chunk_tokens, software_shown
from ..result import Finding
from .cache_misses import explain_misses
from .crowding import explain_full, name_culprit
from .troubles import MIN_SLOW_CALLS, Trouble

_STRAY_SHARE = 0.01  # of a trouble's time at each end, which does not count when we say when it was
_QUIET_SHARE = 0.1  # of the traffic's time must lie before a trouble, or after, for it to have begun or ended
_TOO_MANY_REQUESTS = "429"
_REFUSALS = (_TOO_MANY_REQUESTS, "503", "529")
_GAVE_UP = "Of the slow calls, {gave_up} gave up before a first token."
_FACTS = f"""
    WITH chosen AS (FROM served JOIN wanted USING (row))
    SELECT {", ".join(f"{sql} AS {name}" for name, (sql, _) in FACTS.items())}, mode(service) AS service,
        mode(engine_id) AS engine_id, avg(acceptance_rate) AS accepted,
        -- The remedies that are followed already, or could not help.
        {{'stream': bool_or(streamed OR only_prompt), 'usage': count(input_tokens) > 0,
          'clocks': count(DISTINCT host) < 2, 'cache_report': count(cached_tokens) > 0}} AS needless
    FROM chosen"""


def finding_of(trouble: Trouble, lost: LostTime) -> Finding:
    cause, store, rows = CAUSES[trouble.cause], lost.store, trouble.rows
    [facts] = store.select(_FACTS, rows)
    if trouble.cause == "pool" and facts["service"] == LOAD_SERVICE:
        cause = POOL_IN_REPLAY
    engine = lost.fleet.engines[facts["engine_id"]]
    tenant = lost.tenant[rows]
    software = engine.route["software"]
    if engine.fit and engine.trusted:
        software = software_shown(software, engine.fit.settings)
    in_pool = lost.counted & (lost.calls["pool_id"] == engine.pool_id)
    victims_seconds = trouble.seconds * (tenant != trouble.tenant if trouble.engine else 1)
    by_tenant = np.bincount(tenant, victims_seconds if victims_seconds.any() else None)
    slowed = [name_of(lost.tenants[each]) for each in largest_first(by_tenant)]
    is_slowed = np.isin(lost.tenant, tenant) & lost.counted

    places = {"pool_id": engine.pool_name, "engine_id": engine.name, "service": facts["service"]}
    whom = name_of(places.get(cause.per or ""), "service name")
    factor = lost.slow_factors.get(facts["engine_id"]) or engine.busier_by or 1
    words = _in_words(facts) | {
        "whom": whom,
        "slowed": listed(slowed),
        "share": percent(len(rows) / max(is_slowed.sum(), 1)),
        "factor": f"{engine.slowness.factor if engine.slowness else factor:.1f}",
    }
    if software == HOSTED:
        words["hosted"] = engine.pool_name
    dated, weights, among = rows, np.sqrt(trouble.seconds), in_pool
    if trouble.cause == "slowdown":  # all of its period, and not only the calls that it made slow
        on_engine = lost.counted & (lost.calls["engine_id"] == facts["engine_id"])
        within = lost.seconds[trouble.cause].any(0)
        for name, marks in ("usual", ~within), ("then", within):
            words[name] = _in_words(*store.select(_FACTS, dated := np.flatnonzero(on_engine & marks)))
    elif trouble.misses:
        among = lost.counted & (lost.tenant == trouble.tenant)
        dated = np.flatnonzero(among & lost.has_missed)
    if dated is not rows or not weights.any():
        weights = np.ones(len(dated))
    calls = counted(len(rows), "slow call" if lost.slow[:, rows].any() else "call")
    # Of own work, a trouble holds only what was too much, and not all that the calls spent.
    spent = lost.seconds[trouble.cause][:, rows].sum(0) if cause.is_own_work else trouble.seconds
    kind = KINDS.get(trouble.cause, trouble.cause)
    verb = "spent" if cause.is_own_work else "lost"
    finding = Finding(
        kind=kind,
        about=[name_of(engine.replica) if kind == "slow_replica" else whom] * bool(cause.per) + slowed,
        headline=re.sub("^replica", "Replica", cause.headline.format(**words)),
        evidence=f"{calls} {verb} {duration(spent.mean())} on average {cause.where}."
        if cause.where
        else f"{counted(len(rows), 'call')} failed.",
        seconds=float(trouble.seconds.sum()),
    )
    examples = rows[np.argsort(-victims_seconds)[:EXAMPLES]]
    remedies = _applicable(cause.remedies, facts)
    if trouble.engine:
        more, worst = name_culprit(finding, trouble, trouble.engine, lost)
        examples = np.append(worst, examples[:-1])
        remedies += more
    elif trouble.misses:
        finding.changes = [explain_misses(finding, trouble.misses, lost)]
        examples = dated[-EXAMPLES:]
    elif trouble.cause == BEHIND_TENANTS:
        remedies = explain_full(finding, tenant, lost.pool(engine.pool_id), lost) + remedies
    elif (
        trouble.cause in ("errors", "retries")
        and facts["error"] == _TOO_MANY_REQUESTS
        and software != HOSTED  # whose limit is not the user's own
        and _is_limit_at_work(lost, is_slowed, in_pool & ~is_slowed)
    ):
        finding.headline = f"A limit holds back {listed(slowed)}, and the other tenants are well."
        remedies = []
    for sentence in re.findall(r"[^ ][^.]*\.", f"{cause.detail} {_GAVE_UP}"):
        with suppress(KeyError):
            finding.evidence += f" {sentence.format(**words)}"

    finding.evidence += " So few calls prove little." * (len(rows) < MIN_SLOW_CALLS)
    _date(finding, lost.calls["start"][dated], weights, lost.calls["start"][among])
    finding.changes += advise(remedies, software, _chunk(engine), accepted=facts["accepted"])
    trace_ids = (
        store.value("SELECT trace_id FROM calls WHERE rowid = $row", row=row) for row in examples.tolist()
    )
    finding.trace_ids = list(dict.fromkeys(trace_ids))
    return finding


def _in_words(facts: Fields) -> Fields:
    return {name: write(facts[name]) for name, (_, write) in FACTS.items() if facts[name] is not None}


def _is_limit_at_work(lost: LostTime, is_refused: Array, others: Array) -> bool:
    """Whether the tenants that are refused send far more than any other, and no other has a slow call."""
    calls = np.bincount(lost.tenant)[lost.tenant]
    is_largest = others.any() and FAR_MORE * calls[others].max() <= calls[is_refused].min()
    return bool(is_largest and not lost.slow[:, others].any())


def _applicable(remedies: str, facts: Fields) -> list[str]:
    if remedies == "errors":
        error = facts["error"] or ""
        return ["retries" if error in _REFUSALS else "timeouts" if "timeout" in error.lower() else "errors"]
    return [remedy for remedy in remedies.split() if not facts["needless"].get(remedy)]


def _date(finding: Finding, slow_at: Array, weights: Array, all_at: Array) -> None:
    """Say when it began and ended, if it did so while there were calls."""
    first, last = (weighted_quantile(slow_at, weights, share) for share in (_STRAY_SHARE, 1 - _STRAY_SHARE))
    earliest = all_at.min(initial=first)
    latest = all_at.max(initial=last)
    # A quiet stretch must be longer than any between two of its slow calls, or it may be an ordinary gap.
    quiet = np.diff(np.sort(slow_at)).max(
        initial=_QUIET_SHARE * (latest - earliest) * (finding.kind != "slowdown")
    )
    if first - earliest > quiet:
        finding.since = moment(first)
        finding.evidence += f" It began at {time_of_day(first, latest - earliest)}."
    if latest - last > quiet:
        finding.until = moment(last)
        finding.evidence += f" It ended at {time_of_day(last, latest - earliest)}."


def _chunk(engine: Engine) -> int | None:
    tokens = engine.table.new_tokens.astype(float)
    if not tokens.any() or engine.tokens_estimated:
        return None
    return chunk_tokens(
        np.average(tokens, weights=tokens), tokens.sum() / (engine.prefill_alone.sum() or np.inf)
    )
