"""The sentences about time behind other calls: who causes it and how, or that the server is full."""

import numpy as np

from ..._engine.arrays import Array, largest_first
from ..._text import counted, duration, listed, name_of, percent, time_of_day
from ..groups import EXAMPLES
from ..lost_time.contention import WAITS
from ..lost_time.engine import EngineTime
from ..lost_time.suspects import FAR_MORE, MOST_WORK, Suspect
from ..lost_time.table import LostTime
from ..result import Finding
from .troubles import MIN_SLOW_CALLS, Trouble

_NOTABLE_SHARE = 0.25  # of a trouble's time, for a kind of wait to be named and given a remedy


def name_culprit(
    finding: Finding, trouble: Trouble, time: EngineTime, lost: LostTime
) -> tuple[list[str], int]:
    """Write the headline and the evidence. Return the remedies, and the row of the most harmful call."""
    tenant = lost.tenants[trouble.tenant]
    own = time.calls.tenant == trouble.tenant
    harm = time.harm_to_others(trouble.tenant)
    victims = finding.about
    seconds = (time.behind(trouble.tenant) * time.slow * ~own).sum(1)
    harms = np.compress(seconds > _NOTABLE_SHARE * seconds.sum(), ["queueing", "slower streams"])
    whom = f"{name_of(tenant)}, a noisy tenant" if tenant else "calls with no tenant"
    finding.about = [name_of(tenant), *victims]
    finding.headline = (
        f"{listed(victims)} {'are' if victims[1:] else 'is'} slowed by {listed(harms)}, caused by {whom}."
    )
    share = percent(trouble.share)
    if trouble.doubt > 1:
        low = percent(trouble.share / trouble.doubt)
        high = percent(min(trouble.share * trouble.doubt, 1))
        share = f"about {share} (from this sample, likely {low} to {high})"
    finding.evidence = (
        f"{name_of(tenant)} sends {percent(own.mean())} of the calls on {time.engine.name}, and causes "
        f"{share} of the time that {counted(trouble.victims, 'slow call')} of other tenants lost "
        "in queues and stalls. "
        + _how_it_stands_out(time, time.suspects[trouble.tenant], own, lost.fleet.origin)
    )
    return _remedies(harm.sum(1)), time.rows[harm.sum(0).argmax()]


def _how_it_stands_out(time: EngineTime, suspect: Suspect, own: Array, origin: float) -> str:
    ways, calls, seconds = [], time.calls, np.ptp(time.calls.at)
    our_tokens = calls.new_tokens[own].mean()
    their_tokens = calls.new_tokens[~own].mean()
    if suspect.prompts[0] >= FAR_MORE * suspect.prompts[1]:
        unit = "tokens that the cache did not hold" if calls.cached.any() else "tokens"
        is_guess = time.engine.tokens_estimated or calls.unreported_hits.any()
        ways.append(
            "Its prompts take {} each to read; the others' take {}.".format(*map(duration, suspect.prompts))
            if is_guess or our_tokens < 2 * their_tokens  # then tokens do not show it
            else f"Its prompts average {our_tokens:,.0f} {unit}; the others' average {their_tokens:,.0f}."
        )
    elif suspect.runs[0] >= FAR_MORE * suspect.runs[1]:
        ways.append(
            "Its calls run for {} on average; the others' for {}.".format(*map(duration, suspect.runs))
        )
    if rise := suspect.rise:
        since = time_of_day(origin + rise.since, seconds)
        usual, raised = (f"{float(f'{rate * time.scale:.2g}'):g}" for rate in (rise.usual, rise.raised))
        ways.append(
            f"Its calls come in bursts, of {raised} a second against {usual} between them."
            if rise.is_repeated
            else f"Its rate rose from {usual} to {raised} calls a second at {since}."
        )
    ours, theirs = np.sum([own, ~own], axis=1) * time.scale / seconds
    rates = f"{ours:,.1f} calls a second against {theirs:,.1f}"
    return " ".join(ways) or f"That is {percent(suspect.work_share)} of the work: {rates}."


def explain_full(finding: Finding, waiting: Array, pool: list[EngineTime], lost: LostTime) -> list[str]:
    """Say what calls wait for, and whose calls those are. Return the remedies.

    `waiting` has the tenant of each slow call.
    """
    behind = np.zeros(len(lost.tenants))
    by_kind = np.zeros(len(WAITS))
    for time in pool:
        harm = time.contention.caused(time.slow)
        by_kind += harm.sum(1)
        for tenant in largest_first(np.bincount(time.calls.tenant, harm.sum(0)))[:EXAMPLES]:
            behind[tenant] += (time.behind(tenant) * time.slow).sum()
    largest = largest_first(behind)[:EXAMPLES]
    shares = {name_of(lost.tenants[each]): min(behind[each] / finding.seconds, 1) for each in largest}
    server, *slowed = finding.about
    finding.evidence += f" They waited mostly {WAITS[by_kind.argmax()][0]}."
    if len(lost.tenants) == 1:
        finding.headline = f"{server} is full."
    else:
        said = ", ".join(f"{name} {percent(share)}" for name, share in shares.items())
        finding.evidence += f" The largest shares of that time: {said}."
        if shares.get(slowed[0], 0) > (MOST_WORK if slowed[1:] else 1 / 2):
            finding.headline = f"{slowed[0]} waits behind its own calls, which fill {server}."
        elif 2 * behind.max() > finding.seconds and np.sum(waiting != behind.argmax()) < MIN_SLOW_CALLS:
            finding.headline = f"Calls wait behind others on {server}, but too few to name a cause."
    return _remedies(by_kind)


def _remedies(by_kind: Array) -> list[str]:
    """For the kinds of wait that took much of the time, the largest first."""
    return [WAITS[kind][1] for kind in largest_first(by_kind, _NOTABLE_SHARE * by_kind.sum())]
