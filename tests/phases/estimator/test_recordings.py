"""The CPU recordings at other speeds and with late reads. `make accuracy` plays them as recorded."""

from statistics import mean

import pytest

from tests.phases.estimator.replay import error, play, recorded
from tests.support.recordings import names

pytestmark = pytest.mark.parametrize("name", names())
speeds = pytest.mark.parametrize(("speed", "jitter"), [(1, 0.001), (4, 0.001), (50, 0.00005)])


@speeds
def test_error_with_usage(name, speed, jitter):
    assert error(play(recorded(name, speed=speed, jitter=jitter))) <= 0.05


@speeds
def test_error_with_usage_that_has_no_cached_count(name, speed, jitter):
    assert error(play(recorded(name, speed=speed, jitter=jitter, cached=False))) <= 0.10


@speeds
def test_error_without_usage(name, speed, jitter):
    assert error(play(recorded(name, speed=speed, jitter=jitter, usage=False))) <= 0.10


@speeds
@pytest.mark.parametrize("parity", [0, 1])
def test_error_when_another_process_sends_every_second_call(name, speed, jitter, parity):
    assert error(play(recorded(name, speed=speed, jitter=jitter)[parity::2])) <= 0.15


@pytest.mark.parametrize(("every", "bound"), [(1, 0.07), (2, 0.15)])
def test_mean_error_over_cold_starts_in_the_middle_of_the_traffic(name, every, bound):
    calls = recorded(name, speed=4)
    if name == "ollama-steady2":  # overloaded for its first 30 s, with no idle moment to learn from
        bound = {1: 0.09, 2: 0.25}[every]

    assert mean(error(play(calls[offset::every])) for offset in range(1, 21, 2)) <= bound
