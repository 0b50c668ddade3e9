"""Which figures moved between two runs, and whether by more than chance.

Each figure of each group gets a p-value. With hundreds of groups some always look different, so the p-values
are judged together (Benjamini and Hochberg): if nothing changed, the chance that anything is called worse is
about one in twenty, however many groups there are.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

from ..._text import FIGURE_NAMES, duration, percent
from ..findings.verdict import MIN_GROUP_CALLS
from ..groups import Group
from ..slo import PERCENTILES
from ..statistics.describe import LIKELY_ERRORS

_FALSE_DISCOVERY_RATE = 0.1  # for both directions together
# With enough calls any difference is beyond chance. These are the least that someone would act on.
_NOTABLE_RATIO, _NOTABLE_SECONDS, _NOTABLE_FAILED_SHARE = 1.2, 0.001, 0.005
# Percentiles improve when the slowest calls drop out of them, so this many more failures make a run worse
# even where chance could explain them.
_ALARMING_FAILED_SHARE = 0.04


@dataclass
class Move:
    subject: str
    statistic: str
    before: str
    after: str
    is_worse: bool
    is_notable: bool
    p_value: float
    is_alarming: bool = False
    beyond_chance: bool = False

    @property
    def verdict(self) -> str:
        if self.beyond_chance or self.is_alarming:
            return "worse" if self.is_worse else "better"
        return "same"

    def __str__(self) -> str:
        return f"{self.subject} {self.statistic} from {self.before} to {self.after}"


def find_moves(pairs: Mapping[Any, tuple[Group, Group]]) -> dict[Any, list[Move]]:
    """The notable moves of each group, given as it was before and after, if it has enough calls in both."""
    by_group = {
        key: [_failure_move(before, after), *_percentile_moves(before, after)]
        for key, (before, after) in pairs.items()
        if min(before.requests, after.requests) >= MIN_GROUP_CALLS
    }
    tested = sorted((it for it in chain(*by_group.values()) if it.p_value < 1), key=lambda it: it.p_value)
    ranks = enumerate(tested, 1)
    passed = [rank for rank, move in ranks if move.p_value <= _FALSE_DISCOVERY_RATE * rank / len(tested)]
    for move in tested[: max(passed, default=0)]:
        move.beyond_chance = True
    for moves in by_group.values():
        fails_more = moves[0].is_notable and moves[0].verdict == "worse"
        moves[:] = [move for move in moves if move.is_notable and (move.is_worse or not fails_more)]
    return by_group


def _failure_move(before: Group, after: Group) -> Move:
    old, new = (group.unanswered / group.requests for group in (before, after))
    pooled = (before.unanswered + after.unanswered) / (before.requests + after.requests)
    error = math.sqrt(pooled * (1 - pooled) * (1 / before.requests + 1 / after.requests))
    return Move(
        "unanswered",
        "calls",
        percent(old),
        percent(new),
        is_worse=new > old,
        is_notable=abs(new - old) >= _NOTABLE_FAILED_SHARE,
        p_value=_p_value((new - old) / error) if error else 1.0,
        is_alarming=new - old >= _ALARMING_FAILED_SHARE,
    )


def _percentile_moves(before: Group, after: Group) -> Iterator[Move]:
    # Total time speaks only for calls that have no first token: it also grows with the length of the reply.
    figures = ["wait", "tpot", "total"] if after.total.n > after.ttft.n else ["wait", "tpot"]
    for figure, (statistic, quantile) in product(figures, reversed(PERCENTILES.items())):
        spreads = getattr(before, figure), getattr(after, figure)
        old, new = (getattr(spread, statistic) for spread in spreads)
        ranges = [it for group in (before, after) if (it := group.likely.get(f"{figure}_{statistic}"))]
        if old and new and len(ranges) == 2:
            # Times are skewed, so the test is on their logarithms.
            widths = [math.log(high / low) if low else math.inf for low, high in ranges]
            error = math.hypot(*widths) / (2 * LIKELY_ERRORS)
            ranks = sum(2 * LIKELY_ERRORS * math.sqrt(it.n * quantile * (1 - quantile)) for it in spreads)
            shift = math.log(new / old)
            yield Move(
                FIGURE_NAMES[figure],
                statistic,
                duration(old),
                duration(new),
                is_worse=new > old,
                is_notable=abs(new - old) >= _NOTABLE_SECONDS and abs(shift) >= math.log(_NOTABLE_RATIO),
                p_value=_p_value(_student_to_normal(shift / error, ranks)) if error else float(not shift),
            )


def _student_to_normal(errors: float, degrees_of_freedom: float) -> float:
    """Wallace's approximation. The standard error is itself uncertain: it comes from only a few ranks."""
    return math.sqrt(degrees_of_freedom * math.log1p(errors**2 / degrees_of_freedom))


def _p_value(errors: float) -> float:
    return math.erfc(abs(errors) / math.sqrt(2))
