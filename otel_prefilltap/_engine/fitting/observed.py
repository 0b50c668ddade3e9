"""Calls as their clients saw them, and stretches of time that can be run apart from the rest."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..run import Arrivals

CARRIED = -1  # the `row` of a call that a stretch takes over from before its start
_STRETCHES = 3  # in a sample: one around the longest wait, and the others spread evenly


class EngineCalls(NamedTuple):
    """One engine's calls in order of arrival. Times are from each arrival, and NaN where not observed."""

    row: Array  # the caller's own number for each call
    arrivals: Arrivals
    ttft: Array
    total: Array
    longest_gap: Array  # between two tokens

    def where(self, keep: Array | slice) -> "EngineCalls":
        return EngineCalls(self.row[keep], self.arrivals.where(keep), *(times[keep] for times in self[2:]))

    @property
    def ended_at(self) -> Array:
        """When each call was last known to be on the engine."""
        patience = np.where(np.isfinite(self.arrivals.patience), self.arrivals.patience, np.nan)
        at: Array = self.arrivals.at + np.nan_to_num(np.fmax(np.fmax(self.total, self.ttft), patience))
        return at

    def first_token_of_later(self, by_seconds: float) -> Array:
        """For each call, the earliest first token of the calls that arrived more than this much after it."""
        first_at = np.append(np.nan_to_num(self.arrivals.at + self.ttft, nan=np.inf), np.inf)
        later = np.searchsorted(self.arrivals.at, self.arrivals.at + by_seconds, "right")
        earliest: Array = np.minimum.accumulate(first_at[::-1])[::-1][later]
        return earliest

    @property
    def found_idle(self) -> Array:
        """Whether each call arrived after all the earlier ones had ended."""
        idle: Array = np.append(-np.inf, np.maximum.accumulate(self.ended_at))[:-1] < self.arrivals.at
        return idle


def stretch(calls: EngineCalls, start: int, stop: int, ended_at: Array) -> EngineCalls:
    """The calls at these positions, after what remains of the earlier calls that were then under way."""
    begins_at = calls.arrivals.at[start]
    under_way = np.flatnonzero(ended_at[:start] > begins_at)
    part = calls.where(np.concatenate([under_way, np.arange(start, stop)]))
    old, arrivals = slice(len(under_way)), part.arrivals
    age = begins_at - arrivals.at[old]
    decoded = np.nan_to_num(age - part.ttft[old]).clip(0)
    share_left = 1 - decoded / (decoded + ended_at[under_way] - begins_at)
    arrivals.output[old] = np.ceil(arrivals.output[old] * share_left)
    arrivals.cached[old] = np.where(decoded > 0, arrivals.prompt[old], arrivals.cached[old])
    arrivals.patience[old] -= age
    arrivals.at[old] = begins_at
    part.row[old] = CARRIED
    part.ttft[old] = part.total[old] = part.longest_gap[old] = np.nan
    if stop < len(calls.row):  # later arrivals, which are left out, slowed the replies that outlasted them
        outlasted = arrivals.at + part.total > calls.arrivals.at[stop]
        part.total[outlasted] = part.longest_gap[outlasted] = np.nan
    return part


def sample_stretches(calls: EngineCalls, max_calls: int) -> EngineCalls:
    """About `max_calls` at most, in whole stretches of time, each begun when the engine was emptiest."""
    count = len(calls.row)
    if count <= max_calls:
        return calls
    length, ended_at = max_calls // _STRETCHES, calls.ended_at
    under_way = np.arange(count) - np.searchsorted(np.sort(ended_at), calls.arrivals.at, "right")
    slowest = int(np.argmax(np.nan_to_num(calls.ttft)))
    centres = [slowest, *np.linspace(0, count, 2 * _STRETCHES - 1, dtype=int)[1::2]]
    parts, stop = [], 0
    for centre in sorted(centres):
        earliest = max(stop, min(centre - length * 3 // 4, count - length))
        if earliest >= count:
            break
        start = earliest + int(np.argmin(under_way[earliest : earliest + length // 2]))
        if under_way[start] <= length:
            stop = min(start + length, count)
            parts.append(stretch(calls, start, stop, ended_at))
    if len(parts) < 2:  # a backlog that only grows can be followed from its start alone
        return stretch(calls, 0, max_calls, ended_at)
    return _in_turn(parts)


def _in_turn(parts: list[EngineCalls]) -> EngineCalls:
    """One after another, each moved later if need be, so that it begins after the one before has ended."""
    free_at = -np.inf
    for part in parts:
        part.arrivals.at[:] += max(0.0, free_at - part.arrivals.at[0])
        free_at = 2 * part.ended_at.max() - part.arrivals.at[0]
    return joined(parts)


def joined(parts: list[EngineCalls]) -> EngineCalls:
    rows, arrivals, *times = zip(*parts, strict=True)
    columns = Arrivals(*map(np.concatenate, zip(*arrivals, strict=True)))
    return EngineCalls(np.concatenate(rows), columns, *map(np.concatenate, times))
