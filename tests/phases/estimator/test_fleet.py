"""The spans' split at a GPU's pace, through the library, with the calls dealt to cold workers."""

import pytest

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
    ],
)
def test_error_is_within_the_target(name, workers, target):
    error, _ = split_error(trace(name, workers=workers))

    assert error <= target


def test_a_header_that_names_the_replica_removes_most_of_the_error():
    error, _ = split_error(trace("rig/two-replicas", replica_header=True))

    assert error <= 0.05


def test_the_estimator_has_few_enough_constants_to_keep_in_mind():
    assert len([name for name in vars(constants) if name.isupper()]) <= 25


@pytest.mark.parametrize(("name", "bound"), [("vllm-burst", 0.024), ("vllm-chunked", 0.099)])
def test_a_cold_worker_that_has_seen_only_short_prompts_splits_long_ones(name, bound):
    error, _ = split_error(trace(load(name)[::2]))

    assert error <= bound
