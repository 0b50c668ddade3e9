"""The highest concurrency that meets the SLO at each input length, and what breaks beyond it."""

import re
from itertools import groupby

import msgspec

from ..._analysis.slo import Slo, is_missed
from ..._names import DECODE, NETWORK, POOL_WAIT, UNSPLIT
from ..figures.row import Row
from ..figures.tally import TPOT, TTFT

ERRORS, UNMEASURED = "errors", "unmeasured"


def breach(row: Row, slo: Slo) -> str | None:
    """What keeps a row from meeting the SLO: TTFT, TPOT, ERRORS or UNMEASURED."""
    figures = {name: row.seconds(name, 95) for name in slo.targets}
    too_many_errors = is_missed(row.samples - row.errors, row.samples)
    # Release 0.1.0 wrote only percentiles, which pass a few rows that a report would fail.
    pairs = _tightest_slos(row) or [{name: figure or 0.0 for name, figure in figures.items()}]
    missed = [[name for name, target in slo.targets.items() if pair[name] > target] for pair in pairs]
    if all(missed):
        return min(missed, key=len)[0]
    return ERRORS if too_many_errors else UNMEASURED if None in figures.values() else None


def _tightest_slos(row: Row) -> list[dict[str, float]]:
    pairs = re.findall(r"(\d+\.\d+)/(\d+\.\d+)", row.slos_met_ms or "")
    return [{TTFT: float(ttft) / 1000, TPOT: float(tpot) / 1000} for ttft, tpot in pairs]


class Cliff(msgspec.Struct):
    input_length: int
    good: Row | None  # the highest load that meets the SLO
    bad: Row | None  # the next one up
    breach: str | None
    phase: str | None  # whose 95th percentile grew most from one to the other
    missed_below: list[int]  # lower concurrencies that miss the SLO too


def find_cliffs(rows: list[Row], slo: Slo) -> list[Cliff]:
    """`rows` are in order of input length, then of concurrency."""
    series = groupby(rows, key=lambda row: row.input_length) if slo.targets else ()
    return [_cliff(list(group), slo) for _, group in series]


def _cliff(series: list[Row], slo: Slo) -> Cliff:
    breaches = [breach(row, slo) for row in series]
    beyond = max((at + 1 for at, why in enumerate(breaches) if why is None), default=0)
    good = series[beyond - 1] if beyond else None
    missed = [series[at].concurrency for at in range(beyond) if breaches[at]]
    bad, why = (series[beyond], breaches[beyond]) if beyond < len(series) else (None, None)
    phase = _most_grown(good, bad) if bad and why == TTFT else DECODE if why == TPOT else None
    return Cliff(series[0].input_length, good, bad, why, phase, missed)


def _most_grown(good: Row | None, bad: Row) -> str | None:
    def growth(phase: str) -> float:
        # If the lighter load's wait was not split, all of it is the most that either part can have been.
        before = good and good.seconds(
            UNSPLIT if phase in bad.waits and phase not in good.waits else phase, 95
        )
        return (bad.seconds(phase, 95) or 0.0) - (before or 0.0)

    known = (phase for phase in (POOL_WAIT, NETWORK, *bad.waits) if bad.seconds(phase, 95) is not None)
    return max(known, key=growth, default=None)
