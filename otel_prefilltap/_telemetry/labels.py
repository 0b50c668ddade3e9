"""Bound the number of metric series, without letting junk names crowd out real tenants.

The SDK never forgets a series, so a label cannot be taken back. The first MAX_FREE_SETS combinations of
tenant, model and server get theirs at once. Later ones must earn theirs by making calls: two at first, and
more as the places run out. A made-up name is used once or twice, while an active tenant soon gets there.
"""

from typing import Any

from .. import _names as names
from .._guard import warn_once
from .._types import Attributes, known

# Times the five phases of a call, these stay within the 2,000 series at which the SDK drops all labels.
MAX_FREE_SETS = 250
MAX_EARNED_SETS = 120
MAX_OVERFLOW_SETS = 30
_SETS_PER_DOUBLING = 15  # so the last place takes 256 calls
_MAX_CANDIDATES = 20_000  # about 2 MB; a tenant is remembered while half as many other names go by

_KEYS = (names.TENANT, names.REQUEST_MODEL, names.SERVER_ADDRESS, names.SERVER_PORT)
_LabelValues = tuple[Any, ...]


class Labels:
    def __init__(self) -> None:
        self._own: dict[_LabelValues, Attributes] = {}
        self._overflow: dict[_LabelValues, Attributes] = {}
        self._candidate_calls: dict[int, int] = {}  # by hash, the least recently seen first

    def for_call(self, attributes: Attributes) -> Attributes:
        values = tuple(map(attributes.get, _KEYS))
        if values in self._own:
            return self._own[values]
        if self._admit(values):
            return self._own.setdefault(values, _as_labels(values))
        # The tenant gives way first, so that servers and models can still be compared.
        values = (names.OVERFLOW, *values[1:])
        if values not in self._overflow and len(self._overflow) >= MAX_OVERFLOW_SETS:
            values = (names.OVERFLOW, names.OVERFLOW, names.OVERFLOW, None)
        return self._overflow.setdefault(values, _as_labels(values))

    def _admit(self, values: _LabelValues) -> bool:
        earned = len(self._own) - MAX_FREE_SETS
        candidates = self._candidate_calls
        if earned < 0:
            return True
        if earned >= MAX_EARNED_SETS:
            warn_once(
                f"metrics have {len(self._own)} label sets, so further tenants count as {names.OVERFLOW}"
            )
            return False
        key = hash(values)
        calls = candidates[key] = candidates.pop(key, 0) + 1
        if len(candidates) > _MAX_CANDIDATES:
            for stale in list(candidates)[: _MAX_CANDIDATES // 2]:
                candidates.pop(stale, None)
        return calls >= 2 << (earned // _SETS_PER_DOUBLING)


def _as_labels(values: _LabelValues) -> Attributes:
    return known(dict(zip(_KEYS, values, strict=True)))
