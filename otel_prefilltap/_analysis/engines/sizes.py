"""Prompts whose tokens are guessed from their bytes. The fit corrects the guess for the largest tenants."""

import numpy as np

from ..._engine import Array, resized
from .table import CallTable

_MAX_SIZE_GROUPS = 6  # each costs the fit a few runs


def size_groups(table: CallTable) -> tuple[list[int], Array]:
    """The tenants with the most guessed tokens, and each call's place among them, or -1."""
    arrivals = table.calls.arrivals
    guessed = np.bincount(arrivals.tenant, arrivals.prompt * table.size_guessed)
    tenants = np.argsort(-guessed, kind="stable")[: min(_MAX_SIZE_GROUPS, np.count_nonzero(guessed))]
    place = np.full(len(guessed), -1)
    place[tenants] = np.arange(len(tenants))
    return tenants.tolist(), np.where(table.size_guessed, place[arrivals.tenant], -1)


def resize(table: CallTable, size_factors: dict[int, float]) -> CallTable:
    if not size_factors:
        return table
    arrivals = table.calls.arrivals
    factors = np.ones(max(arrivals.tenant.max(), *size_factors) + 1)
    factors[list(size_factors)] = list(size_factors.values())
    arrivals = resized(arrivals, np.where(table.size_guessed, arrivals.tenant, -1), factors)
    return table.with_arrivals(arrivals)
