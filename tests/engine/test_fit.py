from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from otel_prefilltap._engine.calls import Arrivals, EngineCalls
from otel_prefilltap._engine.cost import StepCost
from otel_prefilltap._engine.fitting.fit import fit_engine
from otel_prefilltap._engine.fitting.judge import judge
from otel_prefilltap._engine.fitting.stretches import CARRIED, sample_stretches
from otel_prefilltap._engine.run import run
from otel_prefilltap._engine.scheduler import SchedulerSettings

COST = StepCost(0.012, 6e-5, 1e-9, 3e-5, 3e-8, free_tokens=100, delay=0.004)
USUAL = SchedulerSettings(token_budget=4096, ahead=True)


def simulated(settings, count=400):
    """Tenant 0 chats, and tenant 1 sends eight long prompts at once. Observed times are a little noisy."""
    rng = np.random.default_rng(0)
    long = np.arange(count) % 80 < 8
    at = np.cumsum(rng.exponential(np.where(long, 0.02, 0.25)))
    prompt = np.where(long, rng.integers(3000, 9000, count), rng.integers(100, 1200, count))
    arrivals = Arrivals(
        at, prompt, 0 * prompt, rng.integers(30, 200, count), 1 * long, np.full(count, np.inf)
    )
    times = np.array(run(arrivals, COST, settings)[1:]) * rng.normal(1, 0.01, (3, count))
    return EngineCalls(*vars(arrivals).values(), np.arange(count), np.zeros(count, bool), *times)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"ahead": False},
        {"token_budget": 1024},
        {"slots": 12},
        {"chunk_cap": 512},
        {"low_priority": {1}},
        {"prefill_first": True},
        *({"prefill_workers": count, "ahead": False} for count in (1, 2)),
    ],
    ids=str,
)
def test_the_settings_and_costs_of_a_simulated_engine_are_found(change):
    settings = replace(USUAL, **change)

    fit = fit_engine(simulated(settings))

    assert fit.settings == settings
    assert fit.cost.step(4000, 8e6, 10, 1e4) == approx(COST.step(4000, 8e6, 10, 1e4), rel=0.1)
    assert fit.cost.step(0, 0, 10, 1e4) == approx(COST.step(0, 0, 10, 1e4), rel=0.05)


def test_the_size_of_a_full_kv_cache_is_found():
    fit = fit_engine(simulated(replace(USUAL, kv_tokens=20_000)))

    assert fit.settings.kv_tokens == approx(20_000, rel=0.1)
    assert fit.settings.slots is None


def test_known_settings_are_held():
    fit = fit_engine(simulated(USUAL), known={"token_budget": 2048, "ahead": False})

    assert (fit.settings.token_budget, fit.settings.ahead) == (2048, False)


def test_a_sample_is_bounded_holds_the_longest_wait_and_runs_like_the_whole():
    calls = simulated(USUAL, count=5000)

    sample = sample_stretches(calls, 600)

    assert (sample.row != CARRIED).sum() <= 600
    assert calls.ttft.argmax() in sample.row
    assert judge(sample, COST, USUAL).worst_error < 0.05
