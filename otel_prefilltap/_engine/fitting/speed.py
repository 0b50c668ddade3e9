"""Notice an engine that became slower or faster for good.

A fitted run allows for load. What it leaves is how much longer each reply took to decode than it should have,
and a change of speed is a lasting step in that ratio.
"""

import numpy as np

from ..run import run
from .fit import MIN_CALLS, EngineFit
from .observed import EngineCalls

_MIN_FACTOR = 1.3  # smaller changes are within what a trusted fit may miss


def find_speed_change(calls: EngineCalls, fit: EngineFit) -> tuple[int, float] | None:
    """The `row` of the first call after the change, and how many times as long decoding has taken since."""
    times = run(calls.arrivals, fit.cost, fit.settings)
    observed, modelled = calls.total - calls.ttft, times.ended - times.first_token
    timed = (observed > 0) & (modelled > 0)
    slower = np.log(observed[timed] / modelled[timed])
    if len(slower) < 2 * MIN_CALLS:
        return None
    # The difference between the means before and after each cut, in standard errors.
    before = np.arange(1, len(slower))
    step = np.abs(np.cumsum(slower - slower.mean()))[:-1] / np.sqrt(before * before[::-1])
    cut = MIN_CALLS + int(np.argmax(step[MIN_CALLS - 1 : len(slower) - MIN_CALLS + 1]))
    factor = float(np.exp(np.median(slower[cut:]) - np.median(slower[:cut])))
    return None if 1 / _MIN_FACTOR < factor < _MIN_FACTOR else (int(calls.row[timed][cut]), factor)
