"""Whether a tenant is noisy: the others would be clearly better off without it, out of all proportion.

All of these must hold on one engine:

1. Its calls do several times the harm of the others' calls, call for call, and by more than chance. Among
   tenants that are alike the largest causes the most waiting, and that is no evidence.
2. Without it, and any other noisy tenant, the others' slow calls would lose less than half as much. Time that
   no traced call accounts for is never saved, so load that is not traced accuses nobody.
3. The others lose more just after its calls arrive than at other times. When it sends does not depend on the
   engine, so this is an experiment. In a sample, where the traces cannot show who shared an engine, or with
   few slow calls, the effect must be beyond chance. Elsewhere, a tenant that never pauses, and so cannot be
   tested, is named if its own calls are in the way for most of the time lost, or far out of proportion.
"""

from dataclasses import dataclass

import numpy as np

from ..._engine import Array
from .calls import Visits
from .slow_calls import MIN_SLOW_CALLS, SlowCalls

_MIN_HARM_RATIO = 3.0
_MAX_CHANCE = 0.02  # that any tenant of any engine seems to stand out when all are alike
_SUSPECT_SHARE = 0.15  # of the harm to anyone, its own calls included
# Of the time that the others lost: what they spent right behind it, would save without it, and without all.
_MIN_DIRECT_SHARE, _MIN_SHARE, _MOST = 0.2, 0.25, 0.5
# A tenant that cannot be tested needs this much of the first, or this many times its share of the calls.
_EVIDENT_SHARE, _EVIDENT_RATIO = 0.55, 4.5
_MAX_OUT_OF_ORDER = 0.3  # of its calls; estimated splits put a few out of order

_MIN_CONTRAST = 1.5  # the time lost just after its calls, over that lost at other times
_MIN_CONTROL_SHARE = 0.2  # of the others' calls must come at other times, or there is nothing to compare
_PLACEBOS = 200  # times that its calls are moved to random moments
_MIN_SCORES = (0.0, 1.7, 3.0)  # standard scores against those, by doubts: one chance in 20, and in 700
_MARGIN_ERRORS = 2  # standard errors: about 95% confidence


@dataclass
class NoisyTenant:
    tenant_id: int
    slow: SlowCalls  # the others'
    share: float  # of the time that they lost, which they would save without it
    margin: float  # by which a sample may be off in that
    call_share: float


def find_noisy_tenants(slow: SlowCalls, suspects: list[int], doubts: int) -> list[NoisyTenant]:
    """The most harmful first. `doubts`: how many of the other calls, and who shared a replica, are hidden."""
    visits = slow.contention.visits
    # What one suspect suffers, mostly from itself, must not hide what another does.
    others = ~np.isin(visits.tenant, suspects)
    slow = slow.where(others)
    if not suspects or slow.count < MIN_SLOW_CALLS / 2 or slow.caused.sum() < _MOST * slow.lost.sum():
        return []
    min_score = _MIN_SCORES[doubts if slow.count >= MIN_SLOW_CALLS else -1]  # few must be beyond all doubt

    lost, noisy = max(slow.lost.sum(), slow.caused.sum()), []
    named, saved_so_far = np.zeros(len(others), bool), 0.0
    for tenant_id in sorted(suspects, key=lambda suspect: -slow.caused[visits.tenant == suspect].sum()):
        own = visits.tenant == tenant_id
        direct = slow.caused[own].sum() / lost
        saved = max(slow.saved_without(named | own), slow.caused[named | own].sum()) / lost
        share = float(saved - saved_so_far)
        call_share = float(visits.represents[own].sum() / visits.represents.sum())
        # Each sampled call is an independent draw, so their squares add up to the variance.
        # Where they add up to more than was lost, a draw also moves the total that the share is taken of.
        effect = slow.caused * (own - direct * (lost > slow.lost.sum()))
        variance = np.sum(effect**2 * (1 - 1 / visits.represents))
        margin = float(_MARGIN_ERRORS * np.sqrt(variance) / lost)
        if share < _MIN_SHARE or likely_minimum(direct, margin) < _MIN_DIRECT_SHARE:
            continue
        follows = _others_slow_down_after(slow, own, others, min_score)
        if follows is None:
            follows = not min_score and (direct > _EVIDENT_SHARE or direct > _EVIDENT_RATIO * call_share)
        if follows:
            noisy.append(NoisyTenant(tenant_id, slow, share, margin, call_share))
            named, saved_so_far = named | own, saved
    return noisy if saved_so_far > _MOST else []


def likely_minimum(share: float, margin: float) -> float:
    """A sum of a few large, positive terms errs by a factor, so the margin is taken on a log scale."""
    return float(share * np.exp(-margin / share)) if share > 0 else 0.0


def find_suspects(slow: SlowCalls, engine_count: int) -> list[int]:
    """The tenants whose calls do several times the harm of the others', and by more than chance."""
    visits, harm = slow.contention.visits, slow.caused
    harms, counts = np.bincount(visits.tenant, harm), np.bincount(visits.tenant, visits.represents)
    stands_out = (harms > _SUSPECT_SHARE * harms.sum()) & (
        harms * (counts.sum() - counts) > _MIN_HARM_RATIO * (harms.sum() - harms) * counts
    )
    max_chance = _MAX_CHANCE / (np.count_nonzero(counts) * engine_count)
    # The root keeps a few calls that happened to meet a crowd from drowning out the rest.
    return [
        tenant_id
        for tenant_id in np.flatnonzero(stands_out).tolist()
        if _log_chance_of_sum(np.sqrt(harm), visits.tenant == tenant_id) < np.log(max_chance)
    ]


def has_its_own_queue(visits: Visits, tenant_id: int) -> bool:
    """Whether its calls and the others' often pass each other, which they cannot do in one queue."""
    own, others = (np.flatnonzero((visits.tenant == tenant_id) == is_own) for is_own in (True, False))
    others = others[~visits.is_whole[others]]
    if not len(others):
        return False
    position = np.searchsorted(others, own)
    before, after = others[(position - 1).clip(0)], others[position.clip(0, len(others) - 1)]
    passes = (before < own) & (visits.first_token[own] < visits.began[before])
    is_passed = (after > own) & (visits.first_token[after] < visits.began[own])
    return bool(np.mean(passes | is_passed) > _MAX_OUT_OF_ORDER)


def _log_chance_of_sum(values: Array, drawn: Array) -> float:
    """Chernoff's bound on the chance that values drawn at random add up to as much as those marked.

    Unlike a normal approximation, it holds where everyone sends the odd huge call.
    """
    share, centred = drawn.mean(), (values - values.mean()) / values.max()
    return min(
        float(np.log1p(share * np.expm1(tilt * centred)).sum() - tilt * centred[drawn].sum())
        for tilt in 2.0 ** np.arange(-4, 5)
    )


def _others_slow_down_after(slow: SlowCalls, own: Array, others: Array, min_score: float) -> bool | None:
    """None if the marked calls leave too little to compare with."""
    others = others & (slow.contention.visits.group >= 0)
    arrived = slow.contention.visits.arrived[others]
    lost_before = np.concatenate([[0], np.cumsum(slow.lost[others])])

    def calls_within(starts: Array, ends: Array) -> tuple[int, float]:
        """How many of the others' calls came in these periods, and what they lost."""
        first, last = np.searchsorted(arrived, starts), np.searchsorted(arrived, ends)
        return int(np.sum(last - first)), float(np.sum(lost_before[last] - lost_before[first]))

    starts, ends = _periods_of_effect(slow, own, others)
    exposed, lost = calls_within(starts, ends)
    control = len(arrived) - exposed
    # After a period that began before the first of the others' calls, the rest may all be its backlog.
    if control < _MIN_CONTROL_SHARE * len(arrived) or starts[-1] < arrived[0]:
        return None
    if lost * control <= _MIN_CONTRAST * (lost_before[-1] - lost) * exposed:
        return False
    if not min_score:
        return True
    draw, lengths, placebos = np.random.default_rng(0), ends - starts, []
    for _ in range(_PLACEBOS):
        moved = draw.uniform(arrived[0] - lengths / 2, arrived[-1] - lengths / 2)
        count, placebo = calls_within(moved, moved + lengths)
        placebos.append(placebo / max(count, 1))
    return bool(lost / exposed > np.mean(placebos) + min_score * np.std(placebos))


def _periods_of_effect(slow: SlowCalls, own: Array, others: Array) -> tuple[Array, Array]:
    """When a call would have to arrive to meet one of the marked calls, merged where they overlap.

    Each gets the same length, since a call's own is long whenever the engine is busy, for any reason.
    """
    contention, visits = slow.contention, slow.contention.visits
    in_the_way_until = np.where(contention.is_ever_full, visits.ended, visits.first_token)
    starts = visits.arrived[own]
    ends = starts + np.average((in_the_way_until - visits.arrived)[own], weights=slow.caused[own])
    if slow.lost[~slow.waited].sum() > _MOST * slow.lost.sum():  # stalls hit the calls that came earlier
        starts = starts - np.median((visits.ended - visits.arrived - contention.paused)[others])
    apart = starts[1:] > ends[:-1]
    return starts[np.append(True, apart)], ends[np.append(apart, True)]
