"""Where phases end, and which rates are given, for timelines that we script."""

import itertools
import time

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_prefilltap._telemetry import telemetry
from tests.support.server import CHAT, DONE, FINISH, ROLE, delta, event, token, usage
from tests.support.virtual import Play

RATES = ("prefilltap.tpot", "prefilltap.chunk_interval")


def near(expected):
    return pytest.approx(expected, abs=2e-4)


def stream(first_at=0.5, gaps=(0.02,) * 9, *, tokens=None, **usage_fields):
    arrivals = list(itertools.accumulate(gaps, initial=first_at))
    closing = (FINISH, usage(10, tokens or len(arrivals), **usage_fields), DONE)
    return [(at, token()) for at in arrivals] + [(arrivals[-1], piece) for piece in closing]


def seconds(tree):
    return {name: tree.seconds(name) for name in tree.children}


def events(tree, phase):
    return [each.name for each in tree.children[phase].events]


@pytest.mark.parametrize(
    ("headers", "fields", "queue"),
    [
        ({}, {"timings": {"prompt_ms": 100.0, "predicted_ms": 180.0}}, 0.39),
        ({"x-vllm-queue-time": "300"}, {}, 0.3),
        ({"x-queue-time": "300"}, {}, 0.3),
        ({"x-tgi-queue": "300"}, {}, 0.3),
        ({"server-timing": "queue;dur=50, prefill;dur=100"}, {}, 0.39),
    ],
)
def test_the_servers_figure_draws_the_line(headers, fields, queue):
    tree = Play(stream(**fields), headers=headers).tree()

    assert seconds(tree) == near({"network": 0.01, "queue": queue, "prefill": 0.49 - queue, "decode": 0.18})
    assert tree["prefilltap.source"] == tree.children["queue"].attributes["prefilltap.source"] == "server"
    for name, value in headers.items():
        assert tree[f"http.response.header.{name}"] == (value,)


@pytest.mark.parametrize("value", ["-5", "9000", "NaN", "inf", "soon", ""])
def test_a_figure_that_cannot_fit_is_not_believed(value):
    tree = Play(stream(), headers={"x-vllm-queue-time": value}).tree()

    assert tree["prefilltap.source"] == "unknown"
    assert "prefilltap.reported.queue" not in tree


@pytest.mark.parametrize("timing", ["queue;dur=400, prefill;dur=450", "prefill;dur=450, decode;dur=600"])
def test_figures_that_fit_alone_but_not_together_are_not_believed(timing):
    tree = Play(stream(), headers={"server-timing": timing}).tree()

    assert tree["prefilltap.source"] == "unknown"
    assert not [name for name in tree.parent.attributes if name.startswith("prefilltap.reported.")]


@pytest.mark.parametrize(
    ("headers_at", "host", "source", "queue"),
    [
        (0.3, "llm.invalid", "first_byte", 0.29),
        (0.011, "llm.invalid", "unknown", 0),
        (0.499, "llm.invalid", "unknown", 0),
        (0.3, "api.openai.com", "unknown", 0),
    ],
)
def test_headers_mark_a_queue_only_where_they_mean_something(headers_at, host, source, queue):
    tree = Play(stream(), headers_at=headers_at, url=f"http://{host}/v1/chat/completions").tree()

    assert (tree["prefilltap.source"], tree.seconds("queue")) == (source, near(queue))
    assert events(tree, "prefill") == ["includes any queueing"] * (source == "unknown")


@pytest.mark.parametrize(
    "output",
    [
        token(),
        delta(reasoning_content="hm"),
        delta(refusal="no"),
        delta(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": "{"}}]),
    ],
    ids=["text", "reasoning", "refusal", "tool call"],
)
def test_the_first_token_is_the_first_output(output):
    nothing = [(0.1, b": ping\n\n"), (0.2, ROLE), (0.3, event(choices=[])), (0.35, token(""))]
    tree = Play([*nothing, (0.4, output), *stream()]).tree()

    assert tree["prefilltap.ttft"] == near(0.4)
    assert tree.seconds("decode") == near(0.28)


def test_the_first_answer_is_kept_apart_from_the_first_reasoning():
    tree = Play([(0.1 + 0.02 * step, delta(reasoning_content="hm")) for step in range(20)] + stream()).tree()

    assert (tree["prefilltap.ttft"], tree["prefilltap.time_to_first_answer"]) == near((0.1, 0.5))


def test_output_after_a_terminal_event_is_still_inside_the_call():
    tree = Play([(0.1, ROLE), (0.2, DONE), *stream()]).tree()

    assert (tree["prefilltap.ttft"], tree.seconds()) == near((0.5, 0.68))


def test_tokens_are_not_chunks_and_neither_rate_holds_the_first_wait():
    tree = Play(stream(tokens=19)).tree()

    assert tuple(map(tree.get, RATES)) == near((0.01, 0.02))
    assert tree["prefilltap.chunks"] == 10


def test_one_token_or_several_choices_have_no_rates():
    for play in (Play(stream(gaps=[])), Play(stream(), request={**CHAT, "n": 2})):
        assert tuple(map(play.tree().get, RATES)) == (None, None)


def test_a_count_of_tokens_that_the_chunks_contradict_gives_no_time_per_token():
    assert tuple(map(Play(stream(tokens=3)).tree().get, RATES)) == (None, near(0.02))


def test_pool_wait_is_not_the_servers():
    tree = Play(stream(), connected_at=0.2, sent_at=0.21, headers_at=0.211).tree()

    expected = {"pool_wait": 0.2, "network": 0.01, "queue": 0, "prefill": 0.29, "decode": 0.18}
    assert seconds(tree) == near(expected)


@pytest.mark.parametrize("before", [3, 48, 500])
def test_a_stall_is_an_event_dated_at_its_start(before):
    tree = Play(stream(gaps=[0.02] * before + [0.7] + [0.02] * 20)).tree()

    (stall,) = tree.children["decode"].events
    assert (stall.name, stall.attributes["prefilltap.stall.duration"]) == ("stall", near(0.7))
    assert (stall.timestamp - tree.parent.start_time) / 1e9 == near(0.5 + 0.02 * before)
    assert tree["prefilltap.longest_gap"] == near(0.7)


def test_only_the_longest_stalls_are_events_but_all_are_counted():
    lengths = [0.3 + number / 100 for number in range(40)]
    tree = Play(stream(gaps=[gap for length in lengths for gap in (*[0.02] * 9, length)])).tree()

    kept = [stall.attributes["prefilltap.stall.duration"] for stall in tree.children["decode"].events]
    assert kept == near(lengths[-16:])
    assert (tree["prefilltap.stall.count"], tree["prefilltap.stall.duration"]) == (40, near(sum(lengths)))


def test_a_slow_but_even_model_has_no_stalls():
    assert "prefilltap.stall.count" not in Play(stream(gaps=[0.4] * 30)).tree()


def test_a_gap_followed_by_its_backlog_is_not_the_engines():
    reads = [(1.5 if 0.9 < at < 1.5 else at, read) for at, read in stream(gaps=[0.02] * 100)]

    assert "prefilltap.stall.count" not in Play(reads).tree()


@pytest.mark.parametrize(("busy_for", "source"), [(0.19, "unknown"), (0.05, "first_byte")])
def test_headers_that_a_busy_event_loop_saw_late_mark_no_queue(busy_for, source):
    assert Play(stream(), headers_at=0.2, busy_for=busy_for).tree()["prefilltap.source"] == source


def test_a_slow_reader_is_flagged_and_has_no_rates():
    tree = Play(stream(gaps=[0.01] * 50), pause=lambda index: 0.2 * bool(index)).tree()

    assert tree["prefilltap.slow_reader"] is True
    assert tree["prefilltap.unread.duration"] == near(10)
    assert tree["prefilltap.ttft"] == near(0.5)
    assert not any(name in tree for name in (*RATES, "prefilltap.stall.count", "prefilltap.buffered"))


def test_a_reader_that_keeps_up_changes_no_rate():
    tree = Play(stream(gaps=[0.02] * 200), pause=lambda index: 0.01).tree()

    assert "prefilltap.slow_reader" not in tree
    assert tuple(map(tree.get, RATES)) == near((0.02, 0.02))


@pytest.mark.parametrize(("late", "tokens"), [(0.01, 10), (0.05, 10), (0.12, 30)])
def test_a_first_token_that_lay_unread_for_a_moment_changes_no_rate(late, tokens):
    reads = [(0.5, ROLE), *stream(gaps=[0.02] * (tokens - 1))]
    tree = Play(reads, pause=lambda index: late * (index == 1)).tree()

    assert tree["prefilltap.ttft"] == near(0.5)
    assert tuple(map(tree.get, RATES)) == near((0.02, 0.02))


@pytest.mark.parametrize(("before", "pause"), [([1], 0.5), (range(1, 55, 10), 0.17)])
def test_lumps_that_the_apps_pauses_made_are_no_proxys(before, pause):
    tree = Play(stream(gaps=[0.02] * 62), pause=lambda index: pause * (index in before)).tree()

    assert "prefilltap.buffered" not in tree
    assert tuple(map(tree.get, RATES)) == near((0.02, 0.02))


def test_a_busy_app_does_not_hide_a_proxy_that_held_the_start_back():
    reads = [(max(at, 1.0), read) for at, read in stream(gaps=[0.02] * 100)]
    tree = Play(reads, pause=lambda index: 0.01).tree()

    assert tree["prefilltap.buffered"] is True
    assert not any(name in tree for name in RATES)


def test_a_ttft_of_which_over_a_quarter_is_in_doubt_is_what_the_app_saw():
    reads = [(0.3, ROLE), *stream(first_at=0.45, gaps=[0.02] * 2)]
    tree = Play(reads, pause=lambda index: 0.2 * (index == 1)).tree()

    assert tree["prefilltap.slow_reader"] is True
    assert tree["prefilltap.ttft"] == near(0.5)


@pytest.mark.parametrize(("gaps", "ttft"), [([0.02] * 9, near(0.045)), ([0.0] * 9, near(0.053))])
def test_a_first_token_that_was_read_late_has_its_true_time_or_the_one_seen(gaps, ttft):
    play = Play(
        stream(0.045, gaps), sent_at=0.004, headers_at=0.005, pause=lambda index: 0.048 * (index == 0)
    )

    assert play.tree().get("prefilltap.ttft") == ttft


def test_an_app_that_looks_late_does_not_get_its_delay_as_the_servers_wait():
    tree = Play(stream(), pause=lambda index: 3.0 * (index == 0)).tree()

    assert tree["prefilltap.slow_reader"] is True
    assert tree["prefilltap.ttft"] == near(3.011)
    assert tree.seconds("queue") + tree.seconds("prefill") <= 0.5


@pytest.mark.parametrize("held_for", [0.25, 100])
def test_a_buffering_proxy_is_flagged_and_has_no_rates(held_for):
    made = stream(gaps=[0.02] * 100)
    lumps = itertools.groupby(made, lambda read: min((read[0] // held_for + 1) * held_for, made[-1][0]))
    tree = Play([(at, b"".join(read for _, read in lump)) for at, lump in lumps]).tree()

    assert tree["prefilltap.buffered"] is True
    assert tree["prefilltap.chunks"] == 101
    assert not any(name in tree for name in (*RATES, "prefilltap.stall.count"))


def test_a_wall_clock_that_steps_back_changes_no_duration(monkeypatch):
    readings = itertools.count(time.time_ns(), -(10**12))
    monkeypatch.setattr(telemetry, "time_ns", readings.__next__)

    assert Play(stream()).tree().seconds() == near(0.68)


spell = st.sampled_from([0.0, 0.0001, 0.003, 0.03, 0.3, 3.0]) | st.floats(0, 2)
figure = st.none() | st.floats(-1000, 6000)


@settings(max_examples=200)
@given(
    st.lists(spell, min_size=3, max_size=3),
    st.lists(st.tuples(spell, st.sampled_from([ROLE, *[token()] * 5, token() * 9, FINISH, usage(), DONE]))),
    st.tuples(figure, figure, figure),
    st.lists(spell, min_size=1, max_size=3),
    st.sampled_from(["end", "cut", "stop"]),
    st.lists(spell, max_size=6),
)
def test_any_timeline_is_tiled_and_every_figure_lies_inside_it(steps, reads, figures, pauses, ending, blocks):
    times = list(itertools.accumulate(steps + [gap for gap, _ in reads]))
    reads = list(zip(times[3:], [read for _, read in reads], strict=True))
    edges = list(itertools.accumulate(0.06 + seconds for seconds in blocks))
    blocked = list(zip(edges[::2], edges[1::2], strict=False))
    named = zip(("queue", "prefill", "decode"), figures, strict=True)
    tree = Play(
        reads + [(times[-1], httpx.ReadError("cut"))] * (ending == "cut"),
        *times[:3],
        headers={"server-timing": ",".join(f"{name};dur={ms}" for name, ms in named if ms is not None)},
        pause=lambda index: pauses[index % len(pauses)],
        blocked=blocked,
        stop_after=len(reads) // 2 if ending == "stop" else None,
    ).tree()

    order = ["pool_wait", "network", "queue", "prefill", "decode", "server"]
    assert list(tree.children) == sorted(tree.children, key=order.index)
    assert tree.seconds() <= max(times + edges) + max(pauses) * (len(reads) + 1) + 1e-3
    for name, value in tree.parent.attributes.items():
        if isinstance(value, float):
            assert 0 <= value <= tree.seconds() * 1.01 + 0.0021, name
    if tree["prefilltap.source"] == "unknown" and "queue" in tree.children:
        assert tree.seconds("queue") <= 1e-9
    if "prefilltap.ttft" in tree and "prefilltap.buffered" not in tree:
        wait = sum(seconds(tree).values()) - tree.seconds("decode")
        was_seen_late = blocks or "prefilltap.slow_reader" in tree  # then it may be what the app saw
        assert tree["prefilltap.ttft"] == near(wait) or (was_seen_late and tree["prefilltap.ttft"] > wait)


@settings(max_examples=100)
@given(*[st.floats(0.03, 5)] * 4, st.floats(0.002, 0.5), st.integers(1, 150))
def test_a_well_behaved_call_gets_back_the_times_it_was_made_from(pool, network, queue, prefill, gap, gaps):
    sent_at = pool + network
    reads = stream(sent_at + queue + prefill, [gap] * gaps, timings={"prompt_ms": prefill * 1000})
    tree = Play(reads, pool, sent_at, sent_at + 0.001).tree()

    expected = {
        "pool_wait": pool,
        "network": network,
        "queue": queue,
        "prefill": prefill,
        "decode": gap * gaps,
    }
    assert seconds(tree) == near(expected)
    assert tuple(map(tree.get, ("prefilltap.ttft", *RATES))) == near((sent_at + queue + prefill, gap, gap))
