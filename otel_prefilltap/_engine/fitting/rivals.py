"""Which of a fit's settings the traffic really shows.

Each is taken away in turn, and the others and the costs may make up for it. If the calls then fit about as
well, the traffic does not tell the two apart: a limit on slots from a small KV cache, say.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..calls import EngineCalls
from ..scheduler import SchedulerSettings
from .judge import EngineFit
from .search import CLEAR_GAIN, FOUND_SETTINGS, Search, count_settings

_ALIKE = 1 + 2 * CLEAR_GAIN  # between two mismatches; one is what a setting must gain to be believed at all
_WORTH_MOVING = 2  # times the mismatch; other costs do not make up for more


def fits_alike(calls: EngineCalls, fit: EngineFit, known: Collection[str]) -> list[EngineFit]:
    """The best model, and then any with other settings that fit about as well. `known` ones stay."""

    def search_with(**fixed: Any) -> Search:
        return Search(calls, fit.cost, replace(fit.settings, **fixed), [*known, *fixed])

    tried = [found := search_with()]
    for name in (name for name in FOUND_SETTINGS if name not in known):
        if getattr(fit.settings, name):
            other = search_with(**{name: getattr(SchedulerSettings, name)})
            if name in ("slots", "kv_tokens"):
                other.refine_capacity(other.choose_capacity())
            elif name not in ("token_budget", "prefill_first"):
                other.choose_steps()
        elif name == "prefill_first" and fit.settings.mixes:
            other = search_with(prefill_first=True)
        else:
            continue
        if other.mismatch < _WORTH_MOVING * found.mismatch:
            tried.append(other)
    for search in tried if tried[1:] else ():
        search.move_costs()
    best, *others = sorted(tried, key=lambda search: search.penalised)
    # One with more limits only adds some that the traffic hardly reached.
    rivals = {
        str(other.settings): other
        for other in others
        if other.mismatch < _ALIKE * best.mismatch
        and other.settings != best.settings
        and count_settings(other.settings) - other.settings.prefill_first <= count_settings(best.settings)
    }
    fits = [fit if each is found else each.fit for each in (best, *rivals.values())]
    return [each for each in fits if each.trusted] or [fit]
