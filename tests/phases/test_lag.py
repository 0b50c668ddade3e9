"""A blocked client and an idle server, on a clock of our own. No kernel helps to date anything here."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.phases.test_phases import RATES, near, seconds, stream
from tests.support.server import CHAT
from tests.support.virtual import Play

LAG = "prefilltap.client_lag.duration"
BEFORE_SEND, BEFORE_FIRST_TOKEN = (f"prefilltap.client_lag.before_{at}" for at in ("send", "first_token"))
FLAGS = ("prefilltap.buffered", "prefilltap.slow_reader", "prefilltap.stall.count")
TWO_SECONDS = [0.02] * 100


def at_server(tree):
    return sum(value for phase, value in seconds(tree).items() if phase != "network")


def test_a_block_while_nothing_arrived_is_no_lag():
    tree = Play(stream(), blocked=[(0.1, 0.4)]).tree()

    assert (tree.get(LAG), tree["prefilltap.ttft"], at_server(tree)) == (None, near(0.5), near(0.67))


def test_a_block_before_the_request_left_is_neither_network_nor_pool_wait():
    tree = Play(stream(first_at=1.0), connected_at=0.002, blocked=[(0.001, 0.5)]).tree()

    assert (tree[LAG], tree[BEFORE_SEND], tree[BEFORE_FIRST_TOKEN]) == near((0.5, 0.5, 0.5))
    assert seconds(tree) == near({"network": 0, "queue": 0, "prefill": 0.5, "decode": 0.18})
    assert tree["prefilltap.ttft"] == near(0.5)


@pytest.mark.parametrize("began_at", [0.0105, 0.3])
def test_a_first_token_inside_a_block_is_dated_by_the_pace(began_at):
    tree = Play(stream(gaps=TWO_SECONDS, timings={"prompt_ms": 490}), blocked=[(began_at, 1.21)]).tree()

    assert seconds(tree) == near({"network": 0.01, "queue": 0, "prefill": 0.49, "decode": 2})
    assert (tree["prefilltap.ttft"], tree[BEFORE_FIRST_TOKEN], tree[LAG]) == near((0.5, 0.71, 0.71))
    assert tuple(map(tree.get, RATES)) == near((0.02, 0.02))


def test_headers_that_a_block_made_late_mark_no_queue():
    assert Play(stream(), blocked=[(0.0105, 0.3)]).tree()["prefilltap.source"] == "unknown"


def test_a_whole_reply_inside_a_block_has_the_ttft_that_the_app_saw_and_no_rates():
    tree = Play(stream(), blocked=[(0.4, 1.4)]).tree()

    assert not any(name in tree for name in (*RATES, *FLAGS))
    assert (tree["prefilltap.ttft"], tree["gen_ai.response.time_to_first_chunk"]) == near((1.4, 1.4))
    assert (tree[LAG], at_server(tree), tree.seconds()) == near((1.015, 0.375, 1.4))


def test_a_block_over_the_last_tokens_is_no_stall_and_no_decode():
    tree = Play(stream(gaps=TWO_SECONDS), blocked=[(2.47, 3.3)]).tree()

    assert (tree.seconds("decode"), tree.seconds(), tree["prefilltap.longest_gap"]) == near((2, 3.3, 0.02))
    assert not any(name in tree for name in FLAGS)


def test_pauses_that_the_stream_makes_up_are_not_lost():
    stopped = [(start / 10 + 0.01, start / 10 + 0.07) for start in range(6, 23)]  # 60 ms in every 100
    tree = Play(stream(gaps=TWO_SECONDS), blocked=stopped).tree()

    assert (tree.get(LAG), tree.seconds()) == (None, near(2.5))


def test_lag_is_the_later_of_the_first_token_and_the_end_and_not_their_sum():
    tree = Play(stream(gaps=TWO_SECONDS), blocked=[(0.4, 0.8), (1.2, 1.9), (2.4, 2.7)]).tree()

    assert (tree[BEFORE_FIRST_TOKEN], tree[LAG]) == near((0.3, 0.3))


def test_a_stall_of_the_servers_is_still_one_beside_a_block():
    tree = Play(stream(gaps=[0.02] * 50 + [0.7] + [0.02] * 20), blocked=[(0.7, 1.1)]).tree()

    assert (tree["prefilltap.stall.count"], tree["prefilltap.stall.duration"]) == (1, near(0.7))


def test_a_reply_that_is_not_streamed_does_not_get_the_block_as_the_servers_time():
    body = json.dumps({"choices": [{"finish_reason": "stop"}]}).encode()
    tree = Play([(0.5, body)], headers_at=0.5, request={**CHAT, "stream": False}, blocked=[(0.4, 1.4)]).tree()

    assert (tree.seconds("server"), tree[LAG]) == near((0.375, 1.015))


def test_the_estimator_learns_nothing_from_a_late_first_token(monkeypatch):
    from otel_prefilltap._phases.estimator.estimator import Watch

    usable = []
    monkeypatch.setattr(Watch, "finish", lambda self, **facts: usable.append(facts["usable"]))
    for blocked in ([], [(0.3, 0.9)], [(0.1, 0.4)], [(1.0, 1.5)]):
        Play(stream(gaps=TWO_SECONDS), blocked=blocked).tree()

    assert usable == [True, False, False, True]


@settings(max_examples=150)
@given(
    st.floats(0.03, 1),
    st.floats(0.012, 0.08),
    st.integers(1, 400),
    st.lists(st.tuples(st.floats(0.03, 2), st.floats(0.1, 1)), min_size=1, max_size=4),
)
def test_no_block_is_ever_laid_on_the_server(first_at, gap, gaps, spells):
    blocked, at = [], 0.0
    for free, held in spells:
        blocked.append((at + free, at := at + free + held))
    tree = Play(stream(first_at, [gap] * gaps), blocked=blocked).tree()

    ended_at, precision = first_at + gap * gaps, 0.05
    assert 0.01 + at_server(tree) <= ended_at + precision
    assert tree.seconds() - ended_at <= (tree.get(LAG) or 0) + precision
    assert not any(name in tree for name in FLAGS)
    seen_at = next((end for start, end in blocked if start <= first_at < end), first_at)
    assert tree["prefilltap.ttft"] + (tree.get(BEFORE_FIRST_TOKEN) or 0) == pytest.approx(seen_at, abs=1e-3)
    if tree.get(BEFORE_FIRST_TOKEN):
        assert tree["prefilltap.ttft"] == pytest.approx(first_at, rel=0.25, abs=precision)
    if "prefilltap.tpot" in tree:
        assert tree["prefilltap.tpot"] == pytest.approx(gap, abs=0.25 / gaps)
