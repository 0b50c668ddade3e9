"""Find how many replicas are behind one address, and which served each call, where nothing names them.

On a stretch of the traffic, calls are assigned to two replicas, then three, and so on while one more explains
their decode times clearly better. Each count is tried with replicas that are alike and with one that is slow.
Assigning the calls and fitting the replicas' speeds take turns.
"""

import numpy as np

from ..._engine import MIN_CALLS, Array, EngineCalls
from ..._engine.arrays import sum_until
from ..._engine.fitting.estimate import decode_paces, estimate_alone, estimate_cost, first_token_times
from ..._engine.fitting.regression import robust_fit
from .assignment import Equations
from .table import CLEARLY_MORE, QUICK_SHARE, CallTable, Pauses

# These bound the time taken: each count of replicas is tried on a few calls, and with a narrow beam.
_MAX_REPLICAS, _COUNTING_CALLS = 8, 300
_COUNTING_BEAM, _FINAL_BEAM = 32, 160
_CLEAR_GAIN = 0.75  # one more replica, or a slow one, must cut the surprise to this share
_MIN_UNFELT_SHARE = 0.3  # two replicas that are alike give about a half
_MAX_PASSED_SHARE = 0.05  # of the time in the queue; the network and tokenizing swap a few arrivals
_OWN_STEP_SHARE = 0.9  # of the pace of the quickest replies, which holds some work for others


def has_one_queue(table: CallTable) -> bool:
    """Whether calls queued, and hardly any was passed meanwhile, as they would be on several replicas."""
    queued = table.waited - table.prefill
    is_passed = table.calls.first_token_of_later(0) < table.calls.arrivals.at + queued
    return bool(queued.sum() > table.prefill.sum() and queued @ is_passed < _MAX_PASSED_SHARE * queued.sum())


def seem_mixed(calls: EngineCalls) -> bool:
    """Whether replies decoded through prompts that would have held them up on a single engine."""
    cost = estimate_alone(calls)
    first_at, work = first_token_times(calls), cost.prompt_work(calls.arrivals.prompt, calls.arrivals.cached)
    # All of a prompt's work is done between its arrival and its first token.
    due = (sum_until(first_at, work, calls.ended_at) - sum_until(calls.arrivals.at, work, first_at)).clip(0)
    felt = calls.total - calls.ttft - _OWN_STEP_SHARE * cost.floor * (calls.arrivals.output - 1)
    return bool(np.nansum((due - felt.clip(0)).clip(0)) > _MIN_UNFELT_SHARE * due[np.isfinite(felt)].sum())


def around_slowest(calls: EngineCalls, count: int) -> Array:
    """The positions of at most `count` calls in a row, around the longest wait."""
    start = max(0, min(int(np.nanargmax(calls.ttft)) - count // 2, len(calls.row) - count))
    return np.arange(start, min(start + count, len(calls.row)))


def infer_replicas(calls: EngineCalls, pauses: Pauses) -> Array:
    """Each call's replica, numbered from 0."""
    positions = around_slowest(calls, _COUNTING_CALLS)
    some, some_pauses = calls.where(positions), pauses.of(positions)
    paces = decode_paces(some)
    if len(paces) < 2 * MIN_CALLS:
        return np.zeros(len(calls.row), int)
    cost = estimate_alone(some)
    equations = Equations(some, some_pauses, cost)
    usual = [_OWN_STEP_SHARE * cost.floor, 1.0]
    surprise, speeds = _settle(equations, np.array([usual]), alike=True)
    for count in range(2, _MAX_REPLICAS + 1):
        start_speeds = np.tile(usual, (count, 1))
        tried = _settle(equations, start_speeds, alike=True)
        # A slow replica has the slowest replies, even if it gets less than its share of the calls.
        start_speeds[-1] *= np.quantile(paces, 1 - QUICK_SHARE / count) / np.quantile(paces, QUICK_SHARE)
        one_slow = _settle(equations, start_speeds, alike=False)
        if one_slow[0] < _CLEAR_GAIN * tried[0]:
            tried = one_slow
        if tried[0] > _CLEAR_GAIN * surprise:
            break
        surprise, speeds = tried
    if len(speeds) == 1:
        return np.zeros(len(calls.row), int)

    # Once some calls are known to share an engine, their decode times give a better cost. And a router may
    # keep a tenant to some replicas, which settles the calls that met no others.
    replica = equations.solve(speeds, _COUNTING_BEAM)[1]
    alike, tenant_count = bool((speeds == speeds[0]).all()), calls.arrivals.tenant.max() + 1
    for these, their_pauses, beam in ((some, some_pauses, _COUNTING_BEAM), (calls, pauses, _FINAL_BEAM)):
        busiest = some.where(replica == np.bincount(replica).argmax())
        if (busiest.ttft > 0).any():
            cost = estimate_cost(busiest, np.full(len(busiest.row), -1))[0]
        speeds = _fit_speeds(Equations(some, some_pauses, cost), replica, speeds, alike)
        counts = np.ones((tenant_count, len(speeds)))
        np.add.at(counts, (some.arrivals.tenant, replica), 1)
        prior = np.log(counts.max(1, keepdims=True) / counts)[these.arrivals.tenant]
        replica = Equations(these, their_pauses, cost).solve(speeds, beam, prior)[1]
    return replica


def _settle(equations: Equations, speeds: Array, alike: bool) -> tuple[float, Array]:
    for _ in range(2):
        speeds = _fit_speeds(equations, equations.solve(speeds, _COUNTING_BEAM)[1], speeds, alike)
    return equations.solve(speeds, _COUNTING_BEAM)[0], speeds


def _fit_speeds(equations: Equations, replica: Array, speeds: Array, alike: bool) -> Array:
    """Unless all are alike, the last replica has a speed of its own."""
    terms, speeds = equations.terms(replica), speeds.copy()
    kinds = np.arange(len(speeds)) == (-1 if alike else len(speeds) - 1)
    for kind in set(kinds):
        rows, speed = terms[(kinds[replica] == kind) & np.isfinite(terms[:, 0])], speeds[kinds == kind][0]
        if len(rows):
            speeds[kinds == kind] = robust_fit(
                rows, np.ones(len(rows)), speed / CLEARLY_MORE, speed * CLEARLY_MORE
            )
    return speeds
