"""The accuracy targets, on a virtual clock. `make accuracy` measures them through `instrument()`."""

from statistics import mean

import pytest

from tests.phases.estimator.replay import error, play, recorded
from tests.support.recordings import names

pytestmark = pytest.mark.parametrize("name", names())
speeds = pytest.mark.parametrize(("speed", "jitter"), [(1, 0.001), (4, 0.001), (50, 0.00005)])


def allow_known_miss(request, name):
    if name == "ollama-steady2":
        request.applymarker(pytest.mark.xfail(reason="overloaded from its first call: see docs/accuracy.md"))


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
def test_error_when_another_process_sends_every_second_call(request, name, speed, jitter, parity):
    allow_known_miss(request, name)

    assert error(play(recorded(name, speed=speed, jitter=jitter)[parity::2])) <= 0.15


@pytest.mark.parametrize(("every", "bound"), [(1, 0.07), (2, 0.15)])
def test_mean_error_over_cold_starts_in_the_middle_of_the_traffic(request, name, every, bound):
    allow_known_miss(request, name)
    calls = recorded(name, speed=4)

    assert mean(error(play(calls[offset::every])) for offset in range(1, 21, 2)) <= bound
