"""Where an engine's model tells queue from prefill better than a call's span did."""

import numpy as np

from ..._engine import Array, EngineFit, split_waits
from .engine import Engine
from .table import CallTable, Source

_MODEL_NOISE = 0.2  # the share by which one step may differ from its fitted cost


def with_better_split(engine: Engine, software: str | None) -> CallTable:
    """Of the calls that its model covers."""
    fit = engine.fit
    prefill, source = engine.table.prefill.copy(), engine.table.source.copy()
    if fit and fit.trusted:
        table = engine.table.where(engine.covered)
        found = split_waits(table.calls, fit)
        better = _beats_estimate(table, fit, found) | _beats_server(table, fit, found, software)
        better &= np.isfinite(found)
        calls = np.arange(len(prefill))[engine.covered][better]
        prefill[calls], source[calls] = found[better], Source.MODEL
    return engine.table._replace(prefill=prefill, source=source)


def _beats_estimate(table: CallTable, fit: EngineFit, prefill: Array) -> Array:
    """With mixed steps that are not scheduled ahead, a span's estimate times the very step.

    So it stays if it is near the model's, or if one process saw every call and this one found others running.
    """
    shows_steps = fit.settings.mixes and not fit.settings.ahead
    saw_every_step = ~table.calls.found_idle & (shows_steps and np.ptp(table.process) == 0)
    near = _MODEL_NOISE * prefill + fit.cost.floor / 2
    differs = (np.abs(table.prefill - prefill) > near) | (not shows_steps)
    return np.asarray(
        (table.source == Source.UNKNOWN) | ((table.source == Source.ESTIMATED) & differs & ~saw_every_step)
    )


def _beats_server(table: CallTable, fit: EngineFit, prefill: Array, software: str | None) -> Array:
    """A server's own figure gives way only where it is known to be off.

    vLLM starts its clock when it schedules a call. If it schedules ahead, that is one step early: just as the
    step that ends with another call's first token begins. A call that found the engine idle had no such step.
    """
    longest_prompt = table.calls.arrivals.prompt.max()
    tokens = fit.settings.token_budget or 2 * longest_prompt
    longest_step = fit.cost.step(tokens, tokens * longest_prompt, 0, 0)
    early = table.prefill - prefill
    within_a_step = ~table.calls.found_idle & (early > 0) & (early < (1 + _MODEL_NOISE) * longest_step)
    is_vllm_ahead = software == "vllm" and fit.settings.ahead
    return np.asarray(table.is_reported & np.isfinite(table.reported) & within_a_step & is_vllm_ahead)
