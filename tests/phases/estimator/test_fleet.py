"""The spans' split at a GPU's pace, through the library, with the calls dealt to cold workers."""

import pytest

from otel_prefilltap import _names as names
from otel_prefilltap._phases.estimator import constants
from tests.support.recordings import load, split_error, trace


@pytest.mark.parametrize(
    ("name", "workers", "target"),
    [
        ("rig/bursts", 1, 0.03),
        ("rig/bursts", 8, 0.10),
        ("rig/quiet", 8, 0.06),
        ("rig/two-replicas", 8, 0.20),
        ("gpu/bursts", 1, 0.03),
        ("gpu/bursts", 8, 0.10),
        ("gpu/quiet", 8, 0.06),
        ("sglang/bursts", 1, 0.04),
        ("sglang/bursts", 4, 0.08),
        ("sglang/mixed-chunk", 4, 0.05),
    ],
)
def test_error_is_within_the_target(name, workers, target):
    error, _ = split_error(trace(name, workers=workers))

    assert error <= target


def test_a_header_that_names_the_replica_removes_most_of_the_error():
    error, _ = split_error(trace("rig/two-replicas", replica_header=True))

    assert error <= 0.05


def estimates(truths):
    return {
        key: it.span_prefill for key, it in truths.items() if it.attributes[names.SOURCE] == names.ESTIMATED
    }


@pytest.mark.parametrize(
    ("name", "workers", "bound"), [("rig/chunks-512", 4, 0.08), ("rig/two-replicas", 1, 0.16)]
)
def test_what_is_called_an_estimate_is_near_the_truth_where_steps_mislead(name, workers, bound):
    truths = trace(name, workers=workers)
    wrong = sum(abs(prefill - truths[key].prefill) for key, prefill in estimates(truths).items())

    assert wrong < bound * sum(truth.ttft for truth in truths.values())


def test_where_streams_never_pause_a_step_that_decodes_is_not_taken_for_a_prefill():
    calls = load("dynamo/bursts")
    for call in calls:  # as from vLLM's workers, which name themselves
        call["chunks"][0][1] = call["chunks"][0][1].replace('"choices"', '"prompt_token_ids":null,"choices"')

    truths = trace(calls)

    long = [prefill for key, prefill in estimates(truths).items() if truths[key].tenant == "umbrella"]
    assert len(long) > 30 and min(long) > 0.07  # 2,000 tokens take 80 ms there, and a token 7 ms


def test_the_estimator_has_few_enough_constants_to_keep_in_mind():
    assert len([name for name in vars(constants) if name.isupper()]) <= 25


@pytest.mark.parametrize(("name", "bound"), [("vllm-burst", 0.024), ("vllm-chunked", 0.099)])
def test_a_cold_worker_that_has_seen_only_short_prompts_splits_long_ones(name, bound):
    error, _ = split_error(trace(load(name)[::2]))

    assert error <= bound
