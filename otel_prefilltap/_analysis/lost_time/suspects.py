"""The tenants that stand out on an engine, and how.

Some tenant always causes the most waiting. That makes it a cause only if its traffic is unlike the others':
its calls are far heavier, its rate rose far more than theirs, or it sends most of all the work.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._engine.arrays import TINY, Array, largest_first, weighted_quantile
from ..._engine.fitting.estimate import SAME_STEP_SECONDS
from .contention import PROMPTS, STALLS
from .visits import Visits

FAR_MORE = 3  # times as heavy, or as frequent; tenants that are alike do not differ so much by chance
MOST_WORK = 0.75  # of an engine's work, from one tenant
MIN_HARM_SHARE = 0.05  # of the time that calls cost each other; with less, a tenant is not looked at
_MIN_SWAPPED_SHARE = 0.15  # on one engine, the network and tokenizing swap far fewer
_RATE_CALLS = 12  # a rate is taken over this many calls in a row, which leaves it about 30% in doubt


class Rise(NamedTuple):
    usual: float  # calls a second
    raised: float
    since: float
    is_repeated: bool  # in bursts, and not in one stretch


class Suspect(NamedTuple):
    prompts: tuple[float, float]  # the mean cost of one of its prompts, and of the others'
    runs: tuple[float, float]  # the same for the time for which a call holds a slot
    rise: Rise | None
    work_share: float


def find_suspects(visits: Visits, harm: Array) -> dict[int, Suspect]:
    """By tenant, the most harmful first. `harm` is what `Contention.caused` gives."""
    total = harm.sum(0)
    by_tenant = np.bincount(visits.tenant, total)
    runs = visits.ended - visits.began
    # The work is of whichever the engine is short of.
    work = visits.alone if 2 * harm[[PROMPTS, STALLS]].sum() > total.sum() else runs
    suspects = {}
    for tenant in largest_first(by_tenant, MIN_HARM_SHARE * by_tenant.sum()):
        own = visits.tenant == tenant
        if own.all():
            break
        prompts, run = ((each[own].mean(), each[~own].mean()) for each in (visits.alone, runs))
        suspect = Suspect(prompts, run, _find_rise(visits, own, total[own]), work[own].sum() / work.sum())
        is_heavier = any(ours >= FAR_MORE * theirs for ours, theirs in (prompts, run))
        is_most = suspect.work_share > MOST_WORK + 1 / np.sqrt(len(own))  # by more than chance
        if is_heavier or suspect.rise or is_most:
            suspects[tenant] = suspect
    return suspects


def _find_rise(visits: Visits, own: Array, harm: Array) -> Rise | None:
    """Find the tenant's rate around its harmful calls. Its busy stretches are those with at least half of
    that rate. Compare them with the rest of the time.
    """
    at = visits.at[own]
    seconds = np.ptp(visits.at)
    if len(at) <= _RATE_CALLS:
        return None
    starts = at[:-_RATE_CALLS]
    ends = at[_RATE_CALLS:]
    # For each call, the shortest time that a run of calls with this one in it took.
    runs = np.pad(ends - starts, _RATE_CALLS, constant_values=np.inf)
    shortest = sliding_window_view(runs, _RATE_CALLS + 1).min(1)
    is_quick = ends - starts <= 2 * weighted_quantile(shortest, harm, 1 / 2)
    starts = starts[is_quick]
    ends = ends[is_quick]
    apart = starts[1:] > ends[:-1]
    starts = starts[np.append(True, apart)]
    ends = ends[np.append(apart, True)]
    inside_seconds = np.sum(ends - starts)
    lengths = np.array([seconds - inside_seconds, inside_seconds]).clip(TINY)

    def counts(arrived: Array) -> Array:
        """Outside the stretches, and inside."""
        inside = np.sum(np.searchsorted(arrived, ends, "right") - np.searchsorted(arrived, starts))
        return np.array([len(arrived) - inside, inside])

    table = np.array([counts(at), counts(visits.at[~own])])
    (usual, raised), (others_usual, others_raised) = table / lengths
    # Random arrivals have quick stretches too. So its share of the calls must differ there by more than the
    # free choice of each stretch's two ends would give (a G-test).
    expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
    gain = np.sum(table * np.log(table.clip(TINY) / expected.clip(TINY)))
    others_rose = max(1, others_raised / max(others_usual, TINY))
    if gain < 2 * len(starts) * np.log(len(at)) or raised < FAR_MORE * usual * others_rose:
        return None
    return Rise(usual, raised, starts[0], 2 * inside_seconds < ends[-1] - starts[0])


def is_out_of_order(visits: Visits, own: Array) -> bool:
    """Whether first tokens often come out of order between the marked calls and the others next to them."""
    in_line = own | visits.is_streamed
    meet = np.diff(own[in_line])
    is_swapped = np.diff(visits.first_token[in_line]) < -SAME_STEP_SECONDS
    return bool(is_swapped[meet].sum() > _MIN_SWAPPED_SHARE * meet.sum())
