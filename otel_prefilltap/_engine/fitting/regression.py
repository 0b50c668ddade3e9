"""A linear fit that outliers do not move, within bounds."""

from typing import Any

import numpy as np

from ..arrays import Array

_REWEIGHTINGS, _SWEEPS = 6, 25  # more of either no longer move the coefficients
_RIDGE = 1e-6  # so that features which always go together can still be solved for
_NOISE = 0.02  # residuals are relative, and those under this count as in least squares


def robust_fit(
    features: Array, targets: Array | float = 1, lower: Any = 0, upper: Any = np.inf, damping: float = 0.0
) -> Array:
    """The coefficients with the least absolute residuals. `damping` draws them towards zero.

    By default the coefficients are costs, and each row is divided by the time that it should add up to.

    Least squares is reweighted a few times. Each round is solved whole, and then one coefficient at a time to
    bring it within the bounds.
    """
    lower, upper = (np.full(features.shape[1], bound) for bound in (lower, upper))
    weights = np.ones(len(features))
    for _ in range(_REWEIGHTINGS):
        gram = features.T * weights @ features
        moments = weights * targets @ features
        gram += np.diag(damping + _RIDGE * gram.diagonal() + np.finfo(np.float32).tiny)
        scale = np.sqrt(gram.diagonal())
        free = np.linalg.solve(gram / scale / scale[:, None], moments / scale) / scale
        solution: Array = free.clip(lower, upper)
        for _ in range(_SWEEPS if (solution != free).any() else 0):
            for i, row in enumerate(gram):
                best = solution[i] + (moments[i] - row @ solution) / row[i]
                solution[i] = min(max(best, lower[i]), upper[i])
        weights = _NOISE / np.maximum(np.abs(features @ solution - targets), _NOISE)
    return solution
