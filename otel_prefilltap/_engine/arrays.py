"""Sums, quantiles and pairs, without a loop in Python."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
TINY = 1e-9  # less is rounding, and nothing is divided by less


def running_total(values: Array) -> Array:
    """The sum of the first 0, 1, 2 and so on of the values, up to all of them."""
    return np.insert(np.cumsum(values, axis=0, dtype=float), 0, 0, axis=0)


def sum_until(times: Array, values: Array, until: Array) -> Array:
    """For each of `until`, the sum of the values whose time is no later."""
    order = np.argsort(times, kind="stable")
    found: Array = running_total(values[order])[np.searchsorted(times[order], until, "right")]
    return found


def weighted_quantile(values: Array, weights: Array, share: float) -> float:
    order = np.argsort(values, kind="stable")
    weight_so_far = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(weight_so_far, share * weight_so_far[-1])])


def quantiles_by(group: Array, values: Array, shares: list[float], groups: int) -> Array:
    """A row for each group and a column for each share, interpolated. NaN for a group with no value."""
    counts = np.bincount(group, minlength=groups)[:, None]
    ranks = counts.cumsum(0) - counts + (counts - 1) * np.array(shares)
    ordered = np.pad(values[np.lexsort((values, group))], (0, 1))
    return np.where(counts > 0, np.interp(ranks, np.arange(len(ordered)), ordered), np.nan)


def largest_first(values: Array, least: float = 0) -> list[int]:
    """The positions of the values that are above `least`."""
    return list(map(int, np.argsort(-values, kind="stable")[: np.sum(values > least)]))


def positions_by_value(key: Array) -> dict[int, Array]:
    order = np.argsort(key, kind="stable")
    values, starts = np.unique(key[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:]), strict=False))


def heaviest_run(values: Array) -> slice:
    """The values in a row that have the largest sum."""
    sums = running_total(values)
    stop = np.argmax(sums - np.minimum.accumulate(sums))
    return slice(np.argmin(sums[: stop + 1]), stop)


def pairs_in_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Every i and j with starts[i] <= j < stops[i]."""
    lengths = stops - starts
    i = np.repeat(np.arange(len(starts)), lengths)
    return i, np.arange(len(i)) + (starts - np.cumsum(lengths) + lengths)[i]
