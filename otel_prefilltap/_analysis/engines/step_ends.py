"""Align hosts' clocks, and find the routes that lead to one engine, from when steps were seen to end.

A long step pauses every stream on its engine, and they all resume at its end, with the first tokens that it
made. So two sets of calls on one engine see many of the same moments. The differences between the ends of one
set's pauses and all the step ends that the other saw then have one sharp peak, at the offset between the two.
Calls on different engines give no peak.
"""

from collections import defaultdict
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from ..._engine.arrays import Array, largest_first, pairs_in_ranges
from ..._engine.fitting.estimate import SAME_STEP_SECONDS
from .table import CLEARLY_MORE, CallTable, Route, Stalls

_MIN_CLOCK_OFFSET = 0.01  # less is delivery, and harms nothing
_MAX_PROXY_DELAY = 0.05  # seconds; two addresses that see a step further apart do not lead to one engine
_SIGNIFICANCE = 3  # standard deviations by which the peak must stand above the next
_PEAK_WIDTH = 0.03  # differences this close to the peak are part of it
# A search's largest offset, and the differences that it may take. Even the near one is wide enough to show
# how many coincide by chance.
_NEAR, _FAR = (2.0, 8_000), (120.0, 60_000)
# These bound the time taken. The busiest are compared first.
_MAX_HOSTS, _MAX_FAR_HOSTS, _MAX_ROUTES = 400, 30, 24


class StepEnds(NamedTuple):
    """Sorted, and each step once."""

    of_pauses: Array
    every: Array

    @staticmethod
    def of(of_pauses: Array, others: Array) -> "StepEnds":
        return StepEnds(_distinct(of_pauses), _distinct(np.append(of_pauses, others)))


def _distinct(times: Array) -> Array:
    times = np.sort(times[np.isfinite(times)])
    return times[np.diff(times, prepend=-np.inf) > SAME_STEP_SECONDS]


def _busiest(table: CallTable, stalls: Stalls, key: Array, count: int) -> dict[int, StepEnds]:
    """The step ends that each value of `key` saw, for the commonest values that are not negative."""
    pauses = stalls.of(table)
    first_at = table.first_at
    return {
        value: StepEnds.of(pauses.end[key[pauses.call] == value], first_at[key == value])
        for value in largest_first(np.bincount(key[key >= 0]))[:count]
    }


def _offset(ours: StepEnds, theirs: StepEnds, search: tuple[float, int]) -> float | None:
    """How much later `ours` saw the steps that both saw, or None if they share too few."""
    later = _differences(ours.of_pauses, theirs.every, *search)
    differences = np.sort(np.append(later, -_differences(theirs.of_pauses, ours.every, *search)))
    if not len(differences):
        return None
    nearby = np.searchsorted(differences, differences + 2 * SAME_STEP_SECONDS) - np.arange(len(differences))
    start = int(np.argmax(nearby))
    offset = float(differences[start + nearby[start] // 2])
    chance = nearby[np.abs(differences - offset) > _PEAK_WIDTH].max(initial=0)
    peak, chance = nearby[start] / 2, chance / 2  # a pause that both saw is counted from both sides
    needed = chance + _SIGNIFICANCE * np.sqrt(chance / 2 + 1)
    return offset if peak >= needed else None


def _differences(these: Array, those: Array, max_offset: float, max_count: int) -> Array:
    if not len(those):
        return those
    these = these[slice(*np.searchsorted(these, [those[0] - max_offset, those[-1] + max_offset]))]
    these = these[:: len(these) // max_count + 1]
    starts, stops = np.searchsorted(those, [these - max_offset, these + max_offset])
    some = slice(None, None, int((stops - starts).sum()) // max_count + 1)
    this, that = pairs_in_ranges(starts[some], stops[some])
    return these[some][this] - those[that]


def clock_offsets(table: CallTable, stalls: Stalls, count: int) -> Array:
    """How far each host's clock is ahead of the one that most calls have, or 0 if it cannot be checked.

    After these `count` hosts comes one for the calls that name none.
    """
    hosts = _busiest(table, stalls, table.host, _MAX_HOSTS)
    ahead = np.zeros(count + 1)
    for reference in list(hosts)[:2]:  # the busiest may be the one that cannot be aligned
        if len(offsets := _offsets_from(reference, hosts)) > 1:
            values = np.array([*offsets.values()])
            calls = np.bincount(table.host % len(ahead))[[*offsets]]
            usual = values[np.argmax((np.abs(values[:, None] - values) < _MIN_CLOCK_OFFSET) @ calls)]
            ahead[[*offsets]] = values - usual
            break
    return np.where(np.abs(ahead) < _MIN_CLOCK_OFFSET, 0, ahead)


def _offsets_from(reference: int, hosts: dict[int, StepEnds]) -> dict[int, float]:
    offsets, known, hosts_known = {reference: 0.0}, hosts[reference], 1
    far_tries = _MAX_FAR_HOSTS
    for search, host in product((_NEAR, _FAR, _NEAR), hosts):  # by the last, there is more to compare with
        if host in offsets or (search == _FAR and (far_tries := far_tries - 1) < 0):
            continue
        if (offset := _offset(hosts[host], known, search)) is not None:
            offsets[host] = offset
            if len(offsets) >= CLEARLY_MORE * hosts_known:  # not for every host, as this sorts them all
                shifted = ([ends - ahead for ends in hosts[each]] for each, ahead in offsets.items())
                known = StepEnds.of(*map(np.concatenate, zip(*shifted, strict=True)))
                hosts_known = len(offsets)
    return offsets


def _mostly_shared(ours: StepEnds, theirs: StepEnds) -> bool:
    """Two engines that are sent the same calls have some pauses in common too, but not most."""
    before, after = (
        np.searchsorted(theirs.every, ours.of_pauses + by) for by in (-SAME_STEP_SECONDS, SAME_STEP_SECONDS)
    )
    return bool(2 * np.sum(after > before) >= len(before))


def join_routes(table: CallTable, stalls: Stalls, routes: list[Route]) -> list[list[Route]]:
    """The routes that share their engines, the busiest first."""
    joined = np.arange(len(routes))
    step_ends = _busiest(table, stalls, table.route, _MAX_ROUTES)
    for one, other in combinations(step_ends, 2):
        together = np.flatnonzero(np.isin(joined, joined[[one, other]]))
        # What one address calls two replicas is taken at its word. Two models may be adapters, or two names.
        replicas = {(routes[each]["server_id"], routes[each]["replica"]) for each in together}
        servers = {server for server, _ in replicas}
        if joined[one] != joined[other] and len(replicas) == len(servers):
            offset = _offset(step_ends[one], step_ends[other], _NEAR)
            is_near = offset is not None and abs(offset) <= _MAX_PROXY_DELAY
            if is_near and (len(servers) > 1 or _mostly_shared(step_ends[other], step_ends[one])):
                joined[together] = joined[one]
    members = defaultdict(list)
    for route in sorted(routes, key=lambda route: -route["call_count"]):
        members[joined[route["route"]]].append(route)
    return list(members.values())
