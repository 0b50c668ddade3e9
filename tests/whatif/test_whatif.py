"""`prefilltap whatif`, on recordings of vLLM's scheduler and on calls whose every time is known."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_prefilltap import _names as names
from otel_prefilltap._analysis.whatif import ask
from otel_prefilltap._analysis.whatif.figures import Figures
from tests.load.servers import prefilltap
from tests.support import recordings
from tests.support.traces import call, numbered, spaced

STEP, PER_TOKEN = 0.01, 0.0005


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    path = tmp_path_factory.mktemp("whatif") / "bursts.jsonl"
    return path, recordings.trace("rig/bursts", path, workers=4)


def whatif(path, *options):
    result = prefilltap("whatif", path, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def p95s(answer, when="predicted"):
    return {group["tenant"]: group[when] and group[when]["ttft"]["p95"] for group in answer["groups"]}


def arrivals(count, rate, seed=1):
    """(tenant, time, prompt tokens, output tokens), at random."""
    rng, at = random.Random(seed), 0.0
    return [
        (
            rng.choice(["acme", "globex"]),
            at := at + rng.expovariate(rate),
            rng.randint(50, 400),
            rng.randint(5, 40),
        )
        for _ in range(count)
    ]


def one_at_a_time(workload, **attributes):
    """An engine with one slot, worked out here and not by the model."""
    free_at, calls = 0.0, []
    for tenant, at, prompt, output in workload:
        phases = {
            "queue": max(free_at - at, 0),
            "prefill": STEP + PER_TOKEN * prompt,
            "decode": STEP * (output - 1),
        }
        free_at = at + sum(phases.values())
        sizes = {names.INPUT_TOKENS: prompt, names.OUTPUT_TOKENS: output}
        calls.append(call(tenant, at, network=0, attributes=sizes | attributes, **phases))
    return calls


def true_p95s(calls):
    ttfts = {}
    for parent, *_ in calls:
        ttfts.setdefault(parent["attributes"][names.TENANT], []).append(parent["attributes"][names.TTFT])
    return {tenant: np.percentile(each, 95) for tenant, each in ttfts.items()}


def test_it_finds_the_settings_and_matches_what_was_observed(bursts):
    path, truths = bursts
    answer = whatif(path)

    [found] = answer["deployment"]["replicas"]
    assert (found["token_budget"], found["slots"], found["ahead"]) == (8192, None, True)
    observed = np.percentile([each.ttft for each in truths.values() if each.tenant == "acme"], 95)
    assert p95s(answer, "now")["acme"] == pytest.approx(observed, abs=0.001)
    assert p95s(answer) == pytest.approx(p95s(answer, "now"), rel=0.1)
    assert answer["match"]["percentiles"] < 0.08


def test_the_search_ranks_what_helps_and_leaves_out_what_does_not(bursts):
    answer = whatif(bursts[0])

    changes = [each["change"] for each in answer["best_changes"]]
    assert "globex" in changes[0]["limits"] and any("chunk_cap" in each for each in changes)
    assert not any("slots" in each for each in changes)
    best = answer["best_changes"][0]
    assert (
        p95s(best)["acme"] < p95s(best, "now")["acme"] / 3
        and p95s(best)["globex"] > p95s(best, "now")["globex"]
    )
    assert all(
        each["slo_met"]["predicted"] > each["slo_met"]["now"] - 0.01 for each in answer["best_changes"]
    )
    assert answer["missing_when_idle"] == ["globex"]


def test_the_screen_shows_the_settings_the_match_the_gain_and_the_cost(bursts):
    shown = " ".join(prefilltap("whatif", bursts[0]).stdout.split())

    for words in (
        "8,192 tokens a step",
        "With nothing changed",
        "1. Limit globex",
        "falls from",
        "rises from",
    ):
        assert words in shown
    assert "Headroom: none" in shown and "Fewest replicas" in shown


@pytest.mark.parametrize(
    ("options", "rerun"),
    [
        (
            ["--without", "globex"],
            lambda calls: one_at_a_time([each for each in calls if each[0] != "globex"]),
        ),
        (["--traffic", "1.2"], lambda calls: one_at_a_time([(t, at / 1.2, *rest) for t, at, *rest in calls])),
        (["--replicas", "2"], lambda calls: one_at_a_time(calls[::2]) + one_at_a_time(calls[1::2])),
        (
            ["--replicas", "2", "--traffic", "2"],
            lambda calls: [
                each
                for start in (0, 1)
                for each in one_at_a_time([(t, at / 2, *rest) for t, at, *rest in calls[start::2]])
            ],
        ),
    ],
)
def test_a_prediction_agrees_with_a_rerun(write, options, rerun):
    workload = arrivals(300, rate=2)

    predicted = p95s(whatif(write(one_at_a_time(workload)), *options))

    assert {name: p95 for name, p95 in predicted.items() if p95} == pytest.approx(
        true_p95s(rerun(workload)), rel=0.05
    )


def test_headroom_and_fewest_replicas_are_where_a_rerun_begins_to_miss(write):
    workload = arrivals(400, rate=2)
    answer = whatif(write(one_at_a_time(workload)), "--ttft-slo", "700ms")
    factor, replicas = answer["headroom"]["likely"], answer["fewest_replicas"]["likely"]

    def worst(by, count):
        faster = [(tenant, at / by, *rest) for tenant, at, *rest in workload]
        return max(
            true_p95s([each for at in range(count) for each in one_at_a_time(faster[at::count])]).values()
        )

    assert worst(factor * 0.9, 1) < 0.7 < worst(factor * 1.1, 1)
    assert worst(1, replicas) < 0.7 < worst(1, replicas - 1)


@pytest.mark.parametrize("option", [["--limit", "globex=1"], ["--low-priority", "globex"], ["--fair"]])
def test_holding_a_tenant_back_counts_in_its_ttft_and_helps_the_others(bursts, option):
    answer = whatif(bursts[0], *option)

    now, then = p95s(answer, "now"), p95s(answer)
    assert then["globex"] > now["globex"] and then["acme"] < now["acme"] / 1.5


def test_a_change_far_outside_the_traces_gets_a_range_until_the_cache_is_given(bursts):
    open_ended = whatif(bursts[0], "--traffic", "3")
    settled = whatif(bursts[0], "--traffic", "3", "--current", "kv-tokens=400000")

    ends = open_ended["groups"][0]["range"]
    assert ends["low"]["tpot"]["p95"] < ends["high"]["tpot"]["p95"]
    assert "KV cache" in open_ended["warnings"][0] and "keep growing" in open_ended["warnings"][-1]
    assert settled["groups"][0]["range"] is None
    assert settled["deployment"]["replicas"][0]["kv_tokens"] == 400_000


def test_a_poor_match_gets_a_range_that_holds_the_rerun(write):
    workload, rng = arrivals(300, rate=1.5), random.Random(2)
    calls = one_at_a_time(
        [(tenant, at, prompt * rng.uniform(0.7, 1.3), output) for tenant, at, prompt, output in workload]
    )
    for (parent, *_), (_, _, prompt, _) in zip(calls, workload, strict=True):
        parent["attributes"][names.INPUT_TOKENS] = prompt  # so the cost of a prompt is noisy

    answer = whatif(write(calls), "--traffic", "1")

    assert "faster or slower" in " ".join(answer["warnings"])
    for group in answer["groups"]:
        assert (
            group["range"]["low"]["ttft"]["p95"]
            < group["now"]["ttft"]["p95"]
            < group["range"]["high"]["ttft"]["p95"]
        )


def test_chunks_are_in_doubt_and_not_advised_where_the_cache_is_full(bursts):
    full = ("--current", "kv-tokens=160000")

    assert "preempt" in whatif(bursts[0], *full, "--long-prefill-token-threshold", "512")["warnings"][0]
    assert not any("chunk_cap" in each["change"] for each in whatif(bursts[0], *full)["best_changes"])


def test_a_large_input_is_sampled_by_stretches(write, monkeypatch):
    monkeypatch.setattr(ask, "_MAX_CALLS_TO_PREDICT", 2000)
    workload = arrivals(5000, rate=1.5)

    answer = whatif(write(one_at_a_time(workload)), "--replicas", "2")

    assert (answer["deployment"]["calls"], answer["deployment"]["simulated_calls"]) == (5000, 2000)
    truth = true_p95s(one_at_a_time(workload[::2]) + one_at_a_time(workload[1::2]))
    assert p95s(answer) == pytest.approx(truth, rel=0.15)


def with_unseen_load():
    return [
        each
        for each in one_at_a_time(arrivals(400, rate=2.5))
        if each[0]["attributes"][names.TENANT] == "acme"
    ]


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        (lambda: one_at_a_time(arrivals(60, 1), **{names.SERVER_ADDRESS: "api.openai.com"}), "hosted API"),
        (lambda: numbered(one_at_a_time(arrivals(600, 0.2)))[::10], "every_call"),
        (lambda: spaced(5), "at least 20"),
        (
            lambda: spaced(30, server=0.01, outcome="error", attributes={names.ERROR_TYPE: "429"}),
            "at least 20",
        ),
        (with_unseen_load, "does not reproduce the traces"),
    ],
)
def test_it_refuses_and_says_why(write, calls, words):
    result = prefilltap("whatif", write(calls()), "--json", "--replicas", "2")

    assert result.exit_code == 1 and words in result.stderr
    assert json.loads(result.stdout)["groups"] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--without", "Acme"], "It has acme and globex"),
        (["--without", "acme", "--without", "globex"], "leaves no call"),
        (["--limit", "2"], "such as acme=2"),
        (["--traffic", "nan"], "not a factor"),
        (["--current", "slots=2"], "max-num-seqs"),
        (["--model", "large"], "only to small at gpu-1:8000"),
    ],
)
def test_a_bad_option_gets_a_clear_error(write, options, words):
    result = prefilltap("whatif", write(one_at_a_time(arrivals(40, 1))), *options)

    assert result.exit_code == 2 and words in result.stderr


def test_tenants_that_are_alike_are_neither_limited_nor_put_last(write):
    answer = whatif(write(one_at_a_time(arrivals(300, rate=2.8))))
    changes = [each["change"] for each in answer["best_changes"]]

    assert changes and not any({"limits", "low_priority"} & each.keys() for each in changes)


def test_the_server_that_is_asked_about_is_fitted_however_many_are_busier(write):
    busier = [
        each
        for port in range(1, 25)
        for each in one_at_a_time(arrivals(120, rate=2.8, seed=port), **{names.SERVER_PORT: port})
    ]
    path = write([spans[:1] for spans in busier + one_at_a_time(arrivals(60, rate=1, seed=0))])

    assert whatif(path, "--server", "gpu-1:8000", "--replicas", "2")["deployment"]["calls"] == 60


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0.001, 100)), min_size=1, max_size=60))
def test_percentiles_agree_with_numpys(calls):
    tenant, seconds = map(np.array, zip(*calls, strict=True))

    figures = Figures.of(tenant, np.array([seconds] * 3), np.full((3, 4), np.nan))

    for each in set(tenant):
        assert figures.percentiles[each, :2] == pytest.approx(
            np.percentile(seconds[tenant == each], [50, 95])
        )
