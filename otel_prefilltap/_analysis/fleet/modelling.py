"""Fit a model to one engine's calls, and split their waits by it where that is better than the spans."""

from typing import NamedTuple

import numpy as np

from ... import _names as names
from ..._engine import (
    CARRIED,
    MIN_CALLS,
    Array,
    EngineFit,
    fit_engine,
    resized,
    sample_stretches,
    split_waits,
)
from .table import SOURCES, CallTable

_MAX_SIZE_GROUPS = 6  # each costs the fit a few runs


class Modelled(NamedTuple):
    table: CallTable  # with the sizes of prompts as the fit found them
    fit: EngineFit | None


def model_engine(table: CallTable, max_calls: int) -> Modelled:
    calls = table.calls
    sample = sample_stretches(calls._replace(row=np.arange(len(calls.row))), max_calls)
    if np.isfinite(sample.ttft).sum() < MIN_CALLS:
        return Modelled(table, None)
    group = _size_groups(table)
    fit, factors = fit_engine(sample, np.where(sample.row == CARRIED, -1, group[sample.row]))
    factors = np.append(factors, np.ones(_MAX_SIZE_GROUPS))
    return Modelled(
        table._replace(calls=calls._replace(arrivals=resized(calls.arrivals, group, factors))), fit
    )


def _size_groups(table: CallTable) -> Array:
    """A group for each of the tenants with the most guessed tokens, and one for the others."""
    arrivals = table.calls.arrivals
    guessed = np.bincount(arrivals.tenant, arrivals.prompt * table.size_guessed)
    rank = np.argsort(np.argsort(-guessed, kind="stable"))
    return np.where(table.size_guessed, np.minimum(rank, _MAX_SIZE_GROUPS - 1)[arrivals.tenant], -1)


def better_prefills(table: CallTable, fit: EngineFit, software: str | None) -> Array:
    """The model's prefill for each call, or NaN where the span's is at least as good."""
    prefill = split_waits(table.calls, fit)
    reported = table.source == SOURCES.index(names.FROM_SERVER)
    # vLLM's clock starts when a call is scheduled, which is a step early if it schedules ahead.
    corrected = reported & (software == "vllm" and fit.settings.ahead)
    guessed = table.source <= SOURCES.index(names.ESTIMATED)
    return np.where(corrected, np.minimum(prefill, table.prefill), np.where(guessed, prefill, np.nan))
