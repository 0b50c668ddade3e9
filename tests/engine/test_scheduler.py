import random
from dataclasses import replace
from math import inf

import numpy as np
import pytest
from pytest import approx

from otel_prefilltap._engine.calls import Arrivals
from otel_prefilltap._engine.cost import StepCost
from otel_prefilltap._engine.run import run
from otel_prefilltap._engine.scheduler import Scheduler, SchedulerSettings
from otel_prefilltap._engine.waiting import Job

COST = StepCost(floor=0.01, per_token=0.001)


def arrivals(*calls):
    defaults = {"at": 0.0, "prompt": 100, "cached": 0, "output": 1, "tenant": 0}
    defaults["patience"] = inf
    return Arrivals(
        **{key: np.array([call.get(key, value) for call in calls]) for key, value in defaults.items()}
    )


def times(*calls, **settings):
    return run(arrivals(*calls), COST, SchedulerSettings(**settings))


def test_a_call_alone_pays_for_its_new_tokens_and_a_floor_for_each_step():
    result = times({"prompt": 300, "cached": 200, "output": 11})

    assert np.ravel(result) == approx([0, 0.11, 0.21, 0.01])


def test_a_prompt_over_the_budget_is_chunked_and_the_next_shares_its_last_step():
    result = times({"prompt": 250}, {"prompt": 20}, token_budget=100)

    assert result.started == approx([0, 0.22])
    assert result.first_token == approx([0.3, 0.3])


@pytest.mark.parametrize(("ahead", "started"), [(False, 0.06), (True, 0.16)])
def test_scheduling_ahead_makes_an_arrival_miss_one_more_step(ahead, started):
    result = times({"prompt": 190, "output": 9}, {"at": 0.05, "prompt": 10}, token_budget=100, ahead=ahead)

    assert result.started[1] == approx(started)


@pytest.mark.parametrize("limit", [{"slots": 1}, {"kv_tokens": 150}, {"tenant_limits": {0: 1}}])
def test_a_call_waits_for_a_slot_for_cache_or_for_its_tenants_limit(limit):
    assert times({"output": 11}, {}, **limit).started == approx([0, 0.21])


def test_the_chunk_cap_lets_a_short_prompt_past_but_spares_a_call_alone():
    assert times({"prompt": 1000}, {"prompt": 50}, chunk_cap=50).first_token[1] == approx(0.11)
    assert times({"prompt": 1000}, chunk_cap=50).first_token == approx([1.01])


def test_where_prefill_goes_first_a_stream_waits_through_all_of_a_prompts_chunks():
    calls = {"prompt": 10, "output": 20}, {"at": 0.05, "prompt": 300}

    assert times(*calls, token_budget=100, prefill_first=True).longest_gap[0] == approx(0.34)
    assert times(*calls, token_budget=101).longest_gap[0] == approx(0.11)


@pytest.mark.parametrize(("workers", "last_ttft"), [(1, 0.63), (2, 0.32)])
def test_prefill_workers_share_the_prompts_and_pause_no_stream(workers, last_ttft):
    prompt = {"at": 0.05, "prompt": 300}
    result = times({"prompt": 10, "output": 90}, prompt, prompt, token_budget=300, prefill_workers=workers)

    assert result.longest_gap[0] == approx(0.01)
    assert result.first_token[2] == approx(last_ttft, abs=0.011)


def test_priority_and_fairness_reorder_the_waiting_calls():
    calls = [{}] * 3 + [{"tenant": 1}]

    assert np.argsort(times(*calls, slots=1, low_priority={0}).started).tolist() == [3, 0, 1, 2]
    assert np.argsort(times(*calls, slots=1, fair=True).started).tolist() == [0, 3, 1, 2]


def test_a_client_that_hangs_up_frees_its_slot_or_its_place_in_the_queue():
    result = times({"output": 10**6, "patience": 0.995}, {"patience": 0.5}, {"output": 0}, slots=1)

    assert result.ended == approx([0.995, 0.5, 1.11])
    assert np.isnan(result.started[1])


@pytest.mark.parametrize("seed", range(160))
def test_jumping_gives_the_times_of_single_steps_and_every_call_its_tokens(seed):
    rng = random.Random(seed)
    settings = SchedulerSettings(
        token_budget=rng.choice([None, 64, 512]),
        slots=rng.choice([None, 1, 4]),
        ahead=rng.random() < 0.5,
        chunk_cap=rng.choice([None, 32]),
        kv_tokens=rng.choice([None, 600]),
        fair=rng.random() < 0.3,
        tenant_limits=rng.choice([{}, {0: 1}]),
    )
    orders = [{}, {"prefill_first": True}, *({"prefill_workers": count, "ahead": False} for count in (1, 3))]
    settings = replace(settings, **orders[seed % len(orders)])
    calls = [
        {
            "at": rng.uniform(0, 20),
            "prompt": rng.randint(1, 700),
            "output": rng.randint(0, 80),
            "tenant": rng.randrange(3),
            "patience": rng.choice([inf, inf, rng.uniform(0, 2)]),
        }
        for _ in range(40)
    ]
    cost = StepCost(0.01, 0.00100731)  # with round costs, steps would end together and rounding decide
    scheduler, now = Scheduler(cost, settings), 0.0
    tokens = {Job(call["prompt"], call["output"], tenant=call["tenant"]): 0 for call in calls}
    for job, call in zip(tokens, calls, strict=True):
        scheduler.submit(job, call["at"])
        scheduler.cancel(job, call["at"] + call["patience"])
    while scheduler.busy:
        now = scheduler.step(now)
        for job in scheduler.given_a_token():
            tokens[job] += 1

    jumped = run(arrivals(*calls), cost, settings)

    assert jumped.ended == approx(
        [job.ended_at - call["at"] for job, call in zip(tokens, calls, strict=True)]
    )
    assert np.isfinite(jumped.ended).all()
    for job, call in zip(tokens, calls, strict=True):
        assert tokens[job] == call["output"] or call["patience"] < inf or settings.prefill_first


def test_prompts_that_outgrow_the_kv_cache_together_make_the_newest_start_again():
    result = times({}, {}, chunk_cap=25, kv_tokens=150)

    # Both fit at first. After three steps of 50 tokens the cache is full, and only the first goes on.
    assert result.started == approx([0, 0])
    assert result.first_token == approx([0.215, 0.325])


def test_a_decoding_call_that_was_admitted_last_gives_its_kv_cache_to_an_earlier_prompt():
    calls = ({}, {"prompt": 25, "output": 20})
    roomy, full = (times(*calls, chunk_cap=25, kv_tokens=size) for size in (1000, 110))

    # Its first token stands. In the fourth step it is preempted, and then computes 28 tokens again.
    assert full.first_token[1] == roomy.first_token[1]
    assert full.ended[1] - roomy.ended[1] == approx(0.01 + 0.028, abs=0.005)
    assert full.ended[0] <= roomy.ended[0]


def test_a_common_cached_prefix_takes_no_kv_cache_but_a_calls_own_history_does():
    common = times({"cached": 80}, {"cached": 80}, kv_tokens=110)
    own = times({"cached": 80}, {"cached": 64}, kv_tokens=110)

    assert common.started == approx([0, 0])
    assert own.started == approx([0, 0.03])
