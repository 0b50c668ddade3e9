"""Find how many replicas are behind one address, and which served each call, where nothing names them.

On a stretch of the traffic, calls are assigned to two replicas, then three, and so on while one more explains
their decode times clearly better. Assigning the calls and fitting the replicas' speed take turns. They are
taken to be alike: `paces.py` has already set a slow one apart.
"""

import numpy as np

from ..._engine.arrays import Array, sum_until
from ..._engine.calls import EngineCalls
from ..._engine.fitting.estimate import estimate_alone, estimate_cost, first_token_times
from ..._engine.fitting.fit import MIN_CALLS
from .assignment import Equations
from .table import CallTable, Stalls

# These bound the time taken: each count of replicas is tried on a few calls, and with a narrow beam.
_MAX_REPLICAS, _COUNTING_CALLS = 8, 300
_COUNTING_BEAM, _FINAL_BEAM = 32, 160
_CLEAR_GAIN = 0.75  # one more replica must cut the surprise to this share
_MIN_UNFELT_SHARE = 0.3  # two replicas that are alike give about a half
_MAX_PASSED_SHARE = 0.05  # of the time in the queue; the network and tokenizing swap a few arrivals
_OWN_STEP_SHARE = 0.9  # of the pace of the quickest replies, which holds some work for others


def has_one_queue(table: CallTable) -> bool:
    """Whether calls queued, and hardly any was passed meanwhile, as they would be on several replicas."""
    queued = table.waited - table.prefill
    is_passed = table.first_token_of_later(0) < table.at + queued
    return bool(queued.sum() > table.prefill.sum() and queued @ is_passed < _MAX_PASSED_SHARE * queued.sum())


def seem_mixed(calls: EngineCalls) -> bool:
    """Whether replies decoded through prompts that would have held them up on a single engine."""
    cost = estimate_alone(calls)
    first_at = first_token_times(calls)
    work = cost.prompt_work(calls)
    # All of a prompt's work is done between its arrival and its first token.
    due = (sum_until(first_at, work, calls.ended_at) - sum_until(calls.at, work, first_at)).clip(0)
    felt = calls.after_first - _OWN_STEP_SHARE * cost.floor * calls.steps
    return bool(np.nansum((due - felt.clip(0)).clip(0)) > _MIN_UNFELT_SHARE * due[np.isfinite(felt)].sum())


def around_slowest(calls: EngineCalls, count: int) -> Array:
    """Marks at most `count` calls in a row, around the longest wait."""
    start = min(np.nanargmax(calls.ttft) - count // 2, len(calls) - count)
    marks = np.zeros(len(calls), bool)
    marks[max(start, 0) :][:count] = True
    return marks


def infer_replicas(calls: EngineCalls, stalls: Stalls) -> Array:
    """Each call's replica, numbered from 0."""
    some = calls[around_slowest(calls, _COUNTING_CALLS)]
    all_on_one = np.zeros(len(calls), int)
    if some.is_paced.sum() < 2 * MIN_CALLS:
        return all_on_one
    cost = estimate_alone(some)
    equations = Equations(some, stalls, cost)
    usual = np.array([_OWN_STEP_SHARE * cost.floor, 1])
    count = 1
    surprise, replica, speed = _settle(equations, 1, usual)
    while (
        count < _MAX_REPLICAS and (tried := _settle(equations, count + 1, usual))[0] < _CLEAR_GAIN * surprise
    ):
        count += 1
        surprise, replica, speed = tried
    if count == 1:
        return all_on_one

    # Once some calls are known to share an engine, their decode times give a better cost. And a router may
    # keep a tenant to some replicas, which settles the calls that met no others.
    for these, beam in (some, _COUNTING_BEAM), (calls, _FINAL_BEAM):
        busiest = some[replica == np.bincount(replica).argmax()]
        if (busiest.ttft > 0).any():
            cost = estimate_cost(busiest)[0]
        speed = Equations(some, stalls, cost).fit_speed(replica, speed)
        counts = np.ones((calls.tenant.max() + 1, count))
        np.add.at(counts, (some.tenant, replica), 1)
        prior = np.log(counts.max(1, keepdims=True) / counts)[these.tenant]
        replica = Equations(these, stalls, cost).solve(speed, prior, beam)[1]
    return replica


def _settle(equations: Equations, count: int, speed: Array) -> tuple[float, Array, Array]:
    """The surprise of the best assignment to this many replicas, that assignment, and their speed."""
    no_prior = np.zeros((_COUNTING_CALLS, count))
    for _ in range(2):
        speed = equations.fit_speed(equations.solve(speed, no_prior, _COUNTING_BEAM)[1], speed)
    return *equations.solve(speed, no_prior, _COUNTING_BEAM), speed
