"""Where an engine's model tells queue from prefill better than a call's span did."""

from dataclasses import replace

import numpy as np

from ..._engine.arrays import Array
from ..._engine.fitting.judge import EngineFit
from ..._engine.fitting.split import split_waits
from .engine import Engine
from .table import CallTable

_MODEL_NOISE = 0.2  # the share by which one step may differ from its fitted cost


def with_better_split(engine: Engine) -> CallTable:
    """Of the calls that its model covers."""
    table = engine.table
    fit = engine.fit
    if not (fit and fit.trusted):
        return table
    found = np.full_like(table.prefill, np.nan)
    found[engine.covered] = split_waits(engine.fitted_calls, fit)
    better = table.is_unsplit | _beats_estimate(table, fit, found)
    if engine.route["software"] == "vllm" and fit.settings.ahead:
        better |= _beats_server(table, fit, found)
    better &= np.isfinite(found)
    return replace(
        table,
        prefill=np.where(better, found, table.prefill),
        is_modelled=better,
        is_unsplit=table.is_unsplit & ~better,
        is_guess=table.is_guess & ~better,
    )


def _beats_estimate(table: CallTable, fit: EngineFit, prefill: Array) -> Array:
    """With mixed steps that are not scheduled ahead, a span's estimate times the very step.

    So it stays if it is near the model's, or if one process saw every call and this one found others running.
    """
    if fit.settings.ahead or not fit.settings.mixes:
        return table.is_guess
    differs = np.abs(table.prefill - prefill) > _MODEL_NOISE * prefill + fit.cost.floor / 2
    return np.asarray(table.is_guess & differs & (table.found_idle | (np.ptp(table.process) > 0)))


def _beats_server(table: CallTable, fit: EngineFit, prefill: Array) -> Array:
    """A server's own figure gives way only where it is known to be off.

    vLLM starts its clock when it schedules a call. If it schedules ahead, that is one step early: just as the
    step that ends with another call's first token begins. A call that found the engine idle had no such step.
    """
    longest_prompt = table.prompt.max()
    tokens = fit.settings.token_budget or 2 * longest_prompt
    longest_step = fit.cost.step(tokens, tokens * longest_prompt, 0)
    early = table.prefill - prefill
    within_a_step = ~table.found_idle & (early > 0) & (early < (1 + _MODEL_NOISE) * longest_step)
    return np.asarray(table.is_reported & np.isfinite(table.reported) & within_a_step)
