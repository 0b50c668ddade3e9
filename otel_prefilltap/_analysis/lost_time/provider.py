"""A hosted API's slow period: calls in a row that took clearly longer than their kind does at other times.

First tokens and the tokens after them are looked at apart, since a provider's trouble often slows only one.
"""

from collections.abc import Iterator

import numpy as np

from ..._engine.arrays import Array, heaviest_run, positions_by_value
from ..._engine.fitting.fit import MIN_CALLS
from ..._names import OK
from ..engines.table import CLEARLY_MORE
from ..store import Store
from .visits import AFTER, BEFORE

_FALSE_ALARMS = 0.01  # the chance that noise alone makes a slow period

# On a log scale, how much longer each call took than is usual for its tenant and size.
_EXCESS = f"""
    SELECT row, engine_id, coalesce(waited - avg(waited) OVER kind, 'nan') AS before,
        coalesce(pace - avg(pace) OVER kind, 'nan') AS after
    FROM (SELECT *, ln(nullif(per_token, 0)) AS pace,
            queue + prefill + unsplit - hidden_reasoning - missed_seconds AS own,
            ln(if(own > 0, own, NULL)) AS waited
        FROM served WHERE is_hosted AND outcome = '{OK}')
    WINDOW kind AS (PARTITION BY engine_id, tenant_id, operation, round(log2(1 + input_tokens)),
        if(streamed, NULL, round(log2(1 + output_tokens))))
    ORDER BY start_us"""


def slow_periods(store: Store) -> Iterator[tuple[int, int, Array, float]]:
    """An engine, the part of its calls that was slow, their rows, and the factor."""
    calls = store.arrays(_EXCESS)
    step = np.log(CLEARLY_MORE)
    for engine_id, own in positions_by_value(calls["engine_id"]).items():
        for part, column in (BEFORE, calls["before"]), (AFTER, calls["after"]):
            timed = own[np.isfinite(column[own])]
            excess = column[timed]
            period = heaviest_run(excess - step / 2)
            inside = excess[period]
            outside = np.delete(excess, period)
            if min(len(inside), len(outside)) >= MIN_CALLS:
                # Page's test, with the noise taken from neighbours, which a change of level does not inflate.
                needed = np.var(np.diff(excess)) / 2 / step * np.log(len(excess) / _FALSE_ALARMS)
                rise = np.median(inside) - np.median(outside)
                if rise > step and np.sum(inside - step / 2) > needed:
                    yield engine_id, part, calls["row"][timed[period]], float(np.exp(rise))
