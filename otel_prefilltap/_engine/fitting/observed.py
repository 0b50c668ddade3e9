"""Calls as their clients saw them, and stretches of time that can be run apart from the rest."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..run import Arrivals

CARRIED = -1  # the `row` of a call that a stretch takes over from before its start
_STRETCHES = 3  # in a sample: one around the longest wait, and the others spread evenly
_LEAD = 4  # at least one in so many of a stretch's calls come before the call that it is around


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
    def found_no_queue(self) -> Array:
        """Whether each call arrived after all the earlier ones had their first token."""
        return self._came_after(self.arrivals.at + np.nan_to_num(self.ttft))

    @property
    def found_idle(self) -> Array:
        """Whether each call arrived after all the earlier ones had ended."""
        return self._came_after(self.ended_at)

    def _came_after(self, moments: Array) -> Array:
        return np.asarray(np.append(-np.inf, np.maximum.accumulate(moments))[:-1] < self.arrivals.at)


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


def stretches_from(calls: EngineCalls, starts: Array, length: int) -> list[EngineCalls]:
    """Stretches of `length` calls. Each begins soon after one of `starts`, when the engine was emptiest."""
    count, ended_at = len(calls.row), calls.ended_at
    under_way = np.arange(count) - np.searchsorted(np.sort(ended_at), calls.arrivals.at, "right")
    parts, stop = [], 0
    for wanted in np.sort(starts).tolist():
        if (earliest := max(stop, min(wanted, count - length))) >= count:
            break
        start = earliest + int(np.argmin(under_way[earliest : earliest + length // 2]))
        if under_way[start] <= length:
            stop = min(start + length, count)
            parts.append(stretch(calls, start, stop, ended_at))
    # A backlog that only grows can be followed from its start alone.
    return parts if 2 * len(parts) > len(starts) else [stretch(calls, 0, length * len(starts), ended_at)]


def sample_stretches(calls: EngineCalls, max_calls: int) -> EngineCalls:
    """About `max_calls` at most, in stretches that are moved apart so that none overlaps the next."""
    if len(calls.row) <= max_calls:
        return calls
    length, free_at = max_calls // _STRETCHES, -np.inf
    spread = np.linspace(0, len(calls.row), 2 * _STRETCHES - 1, dtype=int)[1::2]
    latest = np.append(spread, np.argmax(np.nan_to_num(calls.ttft))) - length // _LEAD
    parts = stretches_from(calls, latest - length // 2, length)
    for part in parts:
        part.arrivals.at[:] += max(0.0, free_at - part.arrivals.at[0])
        free_at = 2 * part.ended_at.max() - part.arrivals.at[0]
    return joined(parts)


def joined(parts: list[EngineCalls]) -> EngineCalls:
    rows, arrivals, *times = zip(*parts, strict=True)
    columns = Arrivals(*map(np.concatenate, zip(*arrivals, strict=True)))
    return EngineCalls(np.concatenate(rows), columns, *map(np.concatenate, times))
