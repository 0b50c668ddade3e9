"""Stretches of an engine's traffic that can be run apart from the rest."""

import numpy as np

from ..arrays import Array
from ..calls import SomeCalls, joined

CARRIED = -1  # the `row` of a call that a stretch takes over from before its start
_STRETCHES = 3  # in a sample: one around the longest wait, and the others spread evenly
_LEAD = 4  # at least one in so many of a stretch's calls come before the call that it is around


def stretch(calls: SomeCalls, start: int, stop: int, ended_at: Array) -> SomeCalls:
    """The calls at these positions, after what remains of the earlier calls that were then under way."""
    begins_at = calls.at[start]
    under_way = np.flatnonzero(ended_at[:start] > begins_at)
    part = calls[np.concatenate([under_way, np.arange(start, stop)])]
    old = part[: len(under_way)]  # a view, so writing to it changes `part`
    decoded = np.nan_to_num(begins_at - old.first_at).clip(0)
    old.output[:] = np.ceil(old.output * (1 - decoded / (decoded + ended_at[under_way] - begins_at)))
    old.cached[:] = np.where(decoded > 0, old.prompt, old.cached)
    old.patience -= begins_at - old.at
    old.at[:] = begins_at
    old.row[:] = CARRIED
    old.ttft[:] = old.total[:] = old.longest_gap[:] = np.nan
    if stop < len(calls):  # later arrivals, which are left out, slowed the replies that outlasted them
        outlasted = part.at + part.total > calls.at[stop]
        part.total[outlasted] = part.longest_gap[outlasted] = np.nan
    return part


def stretches_from(calls: SomeCalls, starts: Array, length: int) -> list[SomeCalls]:
    """Stretches of `length` calls. Each begins soon after one of `starts`, when the engine was emptiest."""
    count = len(calls)
    ended_at = calls.ended_at
    under_way = np.arange(count) - np.searchsorted(np.sort(ended_at), calls.at, "right")
    parts = []
    stop = 0
    for wanted in sorted(starts):
        if (earliest := max(stop, min(wanted, count - length))) >= count:
            break
        start = earliest + int(np.argmin(under_way[earliest : earliest + length // 2]))
        if under_way[start] <= length:
            stop = min(start + length, count)
            parts.append(stretch(calls, start, stop, ended_at))
    # A backlog that only grows can be followed from its start alone.
    return parts if 2 * len(parts) > len(starts) else [stretch(calls, 0, length * len(starts), ended_at)]


def sample_stretches(calls: SomeCalls, max_calls: int) -> SomeCalls:
    """About `max_calls` at most, in stretches that are moved apart so that none overlaps the next."""
    if len(calls) <= max_calls:
        return calls
    length = max_calls // _STRETCHES
    free_at = -np.inf
    spread = np.linspace(0, len(calls), 2 * _STRETCHES - 1, dtype=int)[1::2]
    latest = np.append(spread, np.argmax(np.nan_to_num(calls.ttft))) - length // _LEAD
    parts = stretches_from(calls, latest - length // 2, length)
    for part in parts:
        part.at += max(0.0, free_at - part.at[0])
        free_at = 2 * part.ended_at.max() - part.at[0]
    return joined(parts)
