"""Divide each observed wait into queue and prefill by a fitted run."""

import numpy as np

from .cost import Array
from .fit import EngineFit
from .observed import CARRIED, EngineCalls, stretch
from .run import run

_STRETCH_CALLS = 20_000  # run at a time, which bounds memory


def split_waits(calls: EngineCalls, fit: EngineFit) -> Array:
    """Each call's prefill, or NaN where it has no first token or the run does not match its wait."""
    count, ended_at = len(calls.row), calls.ended_at
    prefill = np.full(count, np.nan)
    for start in range(0, count, _STRETCH_CALLS):
        stop = min(start + _STRETCH_CALLS, count)
        part = stretch(calls, start, stop, ended_at)
        times = run(part.arrivals, fit.cost, fit.settings)
        prefill[start:stop] = np.minimum(times.first_token - times.started, part.ttft)[part.row != CARRIED]
    return prefill
