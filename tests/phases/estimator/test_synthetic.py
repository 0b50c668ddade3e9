import itertools

import pytest

from tests.phases.estimator.replay import error, play
from tests.phases.estimator.traffic import BYTES_PER_TOKEN, Traffic, cost


@pytest.fixture(params=[0, 1, 2])
def traffic(request):
    return Traffic(request.param)


def unknown_share(calls):
    return sum(call.estimate is None for call in calls) / len(calls)


def queue_share(calls):
    return sum(call.queue for call in calls) / sum(call.wait for call in calls)


@pytest.mark.parametrize("tokens", [None, 500])
def test_idle_server_has_no_queue_after_a_handful_of_calls(traffic, tokens):
    calls = play(traffic.alone(60, tokens=tokens))

    assert calls[0].estimate is None
    assert [call.estimate for call in calls[6:]] == [call.wait for call in calls[6:]]


@pytest.mark.parametrize("sigma", [0.3, 0.5, 1.0])
@pytest.mark.parametrize("per_second", [0.05, 1, 20])
@pytest.mark.parametrize("tokens", [None, 50])
def test_noisy_hosted_api_is_unknown(traffic, sigma, per_second, tokens):
    calls = play(traffic.hosted(300, sigma=sigma, per_second=per_second, tokens=tokens))

    assert unknown_share(calls) > 0.85
    assert queue_share(calls) < 0.05


@pytest.mark.parametrize("tokens", [None, 500])
@pytest.mark.parametrize("kind", ["random", "constant", "creeping"])
def test_long_overload_by_other_workers_stays_queue(traffic, tokens, kind):
    count = itertools.count()
    queue = {
        "random": lambda: traffic.rng.uniform(1, 3),
        "constant": lambda: 2.0,
        "creeping": lambda: next(count) * 0.0005,
    }[kind]

    calls = play(traffic.alone(12, tokens=tokens) + traffic.alone(2000, tokens=tokens, queue=queue))

    assert error(calls[-200:]) < 0.02


@pytest.mark.parametrize("prompt_bytes", [40, 4000])
@pytest.mark.parametrize("first_call_slowdown", [1, 5])
def test_one_prompt_sent_over_and_over_then_queueing(prompt_bytes, first_call_slowdown):
    traffic = Traffic()
    prefills = [0.05 * first_call_slowdown] + [0.05] * 79

    calls = play([traffic.call(b"x" * prompt_bytes, p, 0.1 * (n >= 12)) for n, p in enumerate(prefills)])

    assert queue_share(calls[:12]) == 0
    assert error(calls[12:]) < 0.05


def test_overload_after_a_start_too_noisy_to_trust_is_never_called_prefill(traffic):
    noisy = traffic.hosted(40, sigma=0.5, per_second=0.01, tokens=500)
    traffic.now = noisy[-1].reads[-1]

    calls = play(noisy + traffic.alone(300, tokens=500, queue=lambda: 10.0))

    assert all(call.estimate is None or call.queue > 9 for call in calls[40:])


@pytest.mark.parametrize("idle_calls", [5, 8, 30])
@pytest.mark.parametrize("noise", [0.1, 0.25])
@pytest.mark.parametrize("tokens", [None, 500])
def test_overload_after_a_short_or_noisy_idle_time_is_queue(traffic, idle_calls, noise, tokens):
    idle = traffic.alone(idle_calls, tokens=tokens, noise=noise)

    calls = play(idle + traffic.alone(150, tokens=tokens, noise=noise, queue=lambda: 2.0))

    assert queue_share(calls[-130:]) > 0.85


@pytest.mark.parametrize("spread", [0.05, 1.0])
def test_server_never_seen_idle_is_unknown(traffic, spread):
    calls = play(traffic.alone(300, queue=lambda: 2 + traffic.rng.uniform(-spread, spread)))

    assert unknown_share(calls) > 0.9


def test_server_never_seen_idle_is_split_once_our_own_streams_show_its_steps(traffic):
    calls = play(traffic.engine(200, per_second=10, slots=4)[50:])

    assert min(call.wait / call.prefill for call in calls) > 2
    assert error(calls) < 0.05


def test_restart_with_faster_settings_lowers_the_baseline(traffic):
    calls = traffic.alone(100) + traffic.alone(20, slowdown=0.3)

    calls = play(calls + traffic.alone(50, slowdown=0.3, queue=lambda: 0.1))

    assert error(calls[120:]) < 0.05


def test_restart_with_slower_settings_is_not_queue_for_ever(traffic):
    calls = play(traffic.alone(100) + traffic.alone(120, slowdown=2.5))

    assert queue_share(calls[170:]) == 0
    assert unknown_share(calls[170:]) == 0


@pytest.mark.parametrize(("seen", "then"), [(None, 100_000), (50, 4000), (4000, 50)])
def test_prompt_far_from_the_sizes_seen_is_not_called_queue(traffic, seen, then):
    calls = play(traffic.alone(40, tokens=seen) + traffic.alone(10, tokens=then))

    assert queue_share(calls[40:]) == 0
    assert calls[-1].estimate is not None


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("usage", [True, False])
def test_conversations_with_no_cached_count(traffic, has_cache, usage):
    system, histories, calls = traffic.text(2000), {}, []
    for turn in range(120):
        user = traffic.rng.randrange(8)
        history = histories.get(user, system)
        histories[user] = history + traffic.text(traffic.size(50, 800))
        cached = len(history) // BYTES_PER_TOKEN if has_cache and turn else 0
        prefill = cost(len(histories[user]) // BYTES_PER_TOKEN - cached, cached)
        call = traffic.call(histories[user] + b"]", prefill, queue=0.0 if turn < 60 else 1.0)
        call.tokens = call.tokens if usage else None
        calls.append(call)

    play(calls)

    assert queue_share(calls[:60]) < 0.03
    assert error(calls[60:]) < 0.05


def test_calls_with_and_without_usage_can_be_mixed(traffic):
    calls = traffic.alone(20) + traffic.alone(20) + traffic.alone(20, queue=lambda: 1.0)
    for n, call in enumerate(calls):
        call.tokens = None if n < 20 or n % 2 else call.tokens // 2

    play(calls)

    assert queue_share(calls[:40]) == 0
    assert error(calls[40:]) < 0.02


@pytest.mark.parametrize(
    "engine",
    [
        {"per_second": 8},
        {"per_second": 40, "sizes": (20, 200)},
        {"per_second": 3, "slots": 1},
        {"per_second": 8, "budget": 512},
        {"per_second": 1, "budget": 2048, "sizes": (1000, 30_000)},
    ],
    ids=["batched", "short prompts", "one at a time", "chunked", "chunked long prompts"],
)
def test_busy_engine_at_the_speed_of_a_gpu(traffic, engine):
    calls = play(traffic.engine(150, **engine))

    assert error(calls) < 0.08
    assert queue_share(calls) > 0.1


def test_streams_on_other_replicas_are_not_taken_for_steps(traffic):
    calls = [call for _ in range(4) for call in traffic.engine(60, per_second=1.5)]

    assert error(play(calls)) < 0.1


def test_calls_always_sent_together_to_an_idle_server_have_no_queue(traffic):
    calls = []
    for _ in range(8):
        sent_at = traffic.now
        for _ in range(4):
            traffic.now = sent_at
            calls.append(traffic.call(traffic.text(500), cost(2000)))

    play(calls)

    assert [call.estimate for call in calls[-8:]] == [call.wait for call in calls[-8:]]


def test_media_is_unknown_without_usage_and_leaves_the_text_baseline_alone(traffic):
    calls = traffic.alone(20) + traffic.alone(40, slowdown=0.1) + traffic.alone(10)
    for call in calls[20:60]:
        call.media, call.tokens = True, None

    play(calls)

    assert unknown_share(calls[20:60]) == 1
    assert [call.estimate for call in calls[60:]] == [call.wait for call in calls[60:]]


def test_unusable_wait_is_unknown_and_teaches_nothing(traffic):
    calls = traffic.alone(20)
    for call in calls[:-1]:
        call.options = {"usable": False}

    assert unknown_share(play(calls)) == 1


def test_reported_prefill_teaches_the_baseline_even_in_a_queue(traffic):
    calls = traffic.alone(30, queue=lambda: traffic.rng.uniform(1, 3))
    for call in calls[:20]:
        call.options = {"known_prefill": call.prefill}

    assert error(play(calls)[20:]) < 0.02


def test_prompts_prefilled_side_by_side_are_not_called_queue(traffic):
    calls = play(traffic.engine(300, per_second=3.5, budget=8192, each=512, sizes=(100, 16_000)))

    false_queue = sum(max(0, call.queue - (call.wait - call.prefill)) for call in calls)
    assert false_queue < 0.1 * sum(call.wait for call in calls)
