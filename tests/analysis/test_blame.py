import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from otel_prefilltap import _names as names
from otel_prefilltap._analysis.analysis import analysed
from otel_prefilltap._analysis.findings import blame
from otel_prefilltap._analysis.intervals import Intervals, overlap
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._text import percent
from otel_prefilltap._traces.files import Files
from tests.support.traces import bursts, call, numbered, served, spaced, timed_out


def pairs(read):
    named = {(pair["victim"], pair["cause"]): pair["seconds"] for pair in read["blame"]}
    return named | {(entry["victim"], "?"): entry["seconds"] for entry in read["unexplained"]}


def noisy(read):
    return [finding["about"] for finding in read["findings"] if finding["kind"] == "noisy_tenant"]


def test_a_wait_goes_to_whoever_was_running_and_the_rest_is_unexplained(report):
    read = report([call("globex", prefill=2, decode=2), call("acme", 1, queue=4)])

    assert pairs(read) == approx({("acme", "globex"): 3, ("acme", "?"): 1})


def test_calls_that_fill_the_slots_share_the_wait(report):
    holders = [call(tenant, prefill=0, decode=8) for tenant in ("a", "a", "a", "b")]
    read = report([*holders, call("victim", queue=8)])

    assert pairs(read) == approx({("victim", "a"): 6, ("victim", "b"): 2})


def test_a_prefill_takes_the_blame_from_streams_that_merely_run_beside_it(report):
    bystanders = [call("bystander", prefill=0, decode=20) for _ in range(5)]
    read = report([*bystanders, call("globex", 1, prefill=4, decode=2), call("acme", 2, queue=3)])

    assert pairs(read) == approx({("acme", "globex"): 3})


def test_many_full_slots_are_the_cause_though_some_call_is_always_in_prefill(report):
    arrivals = [("hog", n * 0.1, 0.1, 9.9) for n in range(200)] + [
        ("acme", n * 0.2, 0.5, 0.1) for n in range(100)
    ]

    assert "Its calls run for 10.0s" in report(served(arrivals, slots=40))["findings"][0]["evidence"]


def test_a_stall_goes_only_to_a_prefill_and_undated_stalls_are_unexplained(report):
    stalled = call("acme", decode=10, stalls=[(1.01, 2), (6, 1)], attributes={names.STALL_DURATION: 3.5})
    read = report([stalled, call("globex", 1, prefill=2, decode=9)])

    assert pairs(read) == approx({("acme", "globex"): 2, ("acme", "?"): 1.5})
    assert (read["blame"][0]["stalled"], read["blame"][0]["queued"]) == approx((2, 0))


def test_a_call_that_gave_up_is_a_victim_and_never_a_cause(report):
    gave_up = [timed_out("acme", 1, 3), call("initech", 1, server=2, outcome="cancelled")]

    assert pairs(report([call("globex", decode=9), *gave_up])) == approx(
        {("acme", "globex"): 3, ("initech", "globex"): 2}
    )


def test_a_call_that_was_not_streamed_is_a_cause_and_not_a_victim(report):
    assert pairs(report([call("batch", server=9), call("acme", 1, queue=2)])) == approx(
        {("acme", "batch"): 2}
    )


@pytest.mark.parametrize("elsewhere", [{names.SERVER_PORT: 1}, {names.SERVER_ADDRESS: "gpu-2"}])
def test_servers_are_kept_apart(elsewhere, report):
    read = report([call("globex", prefill=9, attributes=elsewhere), call("acme", 1, queue=2)])

    assert pairs(read) == approx({("acme", "?"): 2})


def test_localhost_on_two_machines_is_two_servers(report):
    first, second = ({names.SERVER_ADDRESS: "localhost", "host.name": host} for host in "ab")
    read = report([call("globex", prefill=9, attributes=first), call("acme", 1, queue=2, attributes=second)])

    assert pairs(read) == approx({("acme", "?"): 2})


def test_sampled_traces_say_their_share_and_never_that_the_server_is_full(report):
    other = {names.SERVER_ADDRESS: "gpu-2"}
    whole = numbered(
        [call("x", prefill=3, attributes=other), call("y", 1, queue=2, attributes=other)], "process-2"
    )
    read = report([*bursts()[::4], *whole])

    assert read["seen_share"] == approx(0.26, abs=0.01) and "about 26% of the calls" in read["diagnosis"]
    assert "every_call" in read["diagnosis"] and not noisy(read)
    assert "No single tenant" not in read["diagnosis"]
    assert pairs(read)["y", "x"] == approx(2)


def test_a_culprit_has_one_share_though_its_victims_also_lose_time_elsewhere(report):
    calls = bursts()
    for parent, *_ in calls:
        parent["attributes"][names.RETRY_ELAPSED] = 0.3
    read = report(calls, "--ttft-slo", "chat")
    [finding] = [each for each in read["findings"] if each["kind"] == "noisy_tenant"]

    waits = read["blame"] + read["blame_other_causes"] + read["unexplained"]
    waits = [each for each in waits if each["victim"] != finding["about"][0]]
    behind = sum(each["seconds"] for each in waits if each.get("cause") == finding["about"][0])
    assert f"causes {percent(behind / sum(each['seconds'] for each in waits))} of" in finding["evidence"]


def test_a_hosted_api_gets_no_blame_and_no_engine_flags(report):
    calls = bursts()
    for spans in calls:
        spans[0]["attributes"][names.SERVER_ADDRESS] = "api.openai.com"
    read = report(calls)

    assert read["blame"] == [] and "hosted API" in read["diagnosis"] and "--" not in read["diagnosis"]


def test_every_second_is_accounted_for_when_only_the_largest_causes_are_named(report, monkeypatch):
    calls = bursts(small=[f"t{n}" for n in range(30)])
    whole = sum(pairs(report(calls)).values())
    monkeypatch.setattr(blame, "_MAX_PASSES", 2)
    read = report(calls)
    accounted = sum(
        entry["seconds"] for key in ("blame", "blame_other_causes", "unexplained") for entry in read[key]
    )

    assert len({pair["cause"] for pair in read["blame"]}) <= 2 and read["blame_other_causes"]
    assert accounted == approx(whole, abs=0.01)


def poisson(rng, tenants, rate, seconds=120):
    at = 0
    while (at := at + rng.expovariate(rate)) < seconds:
        yield rng.choice(tenants), at, rng.lognormvariate(-1.5, 1), rng.uniform(0.2, 1)


@pytest.mark.parametrize("seed", range(5))
def test_tenants_that_differ_only_by_chance_are_not_noisy_even_under_overload(seed, report):
    read = report(served(poisson(random.Random(seed), "abc", rate=1.1), slots=1))

    assert read["blame"] and "noisy" not in read["diagnosis"]
    assert "No single tenant is the cause. gpu-1:8000 is full." in read["diagnosis"]
    assert "The largest shares" in read["diagnosis"]


@pytest.mark.parametrize(
    ("traffic", "difference"),
    [
        (lambda rng: [("hog", at, 4, 0.5) for at in range(5, 120, 12)], "prompts average"),
        (lambda rng: [("hog", at, 0.2, 6) for at in range(5, 120, 12)], "run for"),
        (lambda rng: [("hog", at + n / 100, 0.3, 0.6) for at in (9, 45, 80) for n in range(14)], "in bursts"),
    ],
)
def test_a_tenant_with_heavier_or_burstier_calls_is_noisy(traffic, difference, report):
    rng = random.Random(1)
    read = report(served([*poisson(rng, "ab", rate=0.4), *traffic(rng)], slots=1))

    assert [(about[0], sorted(about[1:])) for about in noisy(read)] == [("hog", ["a", "b"])]
    assert difference in read["findings"][0]["evidence"]


def test_a_tenant_with_two_thirds_of_the_calls_is_not_noisy(report):
    rng = random.Random(1)
    read = report(served([*poisson(rng, "ab", rate=0.4), *poisson(rng, ["big"], rate=0.9)], slots=1))

    assert read["blame"][0]["cause"] == "big" and not noisy(read)
    assert read["findings"][0]["kind"] == "no_cause"


def test_a_few_slowed_calls_do_not_make_a_tenant_noisy(report):
    hogs, bystanders = spaced(20, "hog", prefill=9), spaced(20, "idle", at=50)

    assert not noisy(report([*hogs, *bystanders, *spaced(4, at=1, queue=5)]))
    assert noisy(report([*hogs, *bystanders, *spaced(5, at=1, queue=5)])) == [["hog", "acme"]]


def test_a_heavy_tenant_that_slows_nobody_is_not_noisy(report):
    arrivals = [("hog", at, 4, 4) for at in range(0, 120, 9)]

    assert not noisy(report(served([*poisson(random.Random(0), "ab", rate=1), *arrivals], slots=50)))


intervals = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12), st.integers(1, 3)), max_size=8).map(
    lambda spans: Intervals.of_calls(
        *np.array([(start, start + length, weight) for start, length, weight in spans], float)
        .reshape(-1, 3)
        .T
    )
)
quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@quick
@given(intervals, intervals)
def test_overlap_equals_the_sum_over_all_pairs(each, others):
    expected = [
        sum(
            max(0, min(end, other_end) - max(start, other_start)) * weight * other_weight
            for _, other_start, other_end, other_weight in zip(*vars(others).values(), strict=True)
        )
        for _, start, end, weight in zip(*vars(each).values(), strict=True)
    ]

    assert list(overlap(each, others)) == approx(expected)


@pytest.mark.parametrize("seed", range(4))
def test_each_second_of_a_call_has_exactly_one_cause(seed, write):
    calls = served(poisson(random.Random(seed), "abc", rate=2, seconds=20), slots=1 + seed)
    with analysed(Files([write(calls)]), Options()) as analysis:
        by_cause = sum(seconds.sum(0) for seconds in analysis.lost.seconds.values())
        totals = analysis.store.arrays("SELECT total FROM calls ORDER BY rowid")["total"]
        [time] = analysis.lost.engines
        by_tenant = sum(map(time.behind, range(len(analysis.store.tenants))))

    assert by_cause == approx(totals, abs=1e-3)
    assert by_tenant == approx(time.explained, abs=1e-3)


def test_a_servers_figure_stays_for_a_call_that_found_the_engine_idle(write):
    with analysed(Files([write(bursts())]), Options()) as analysis:
        assert analysis.fleet.engines[0].fit
        first = analysis.store.rows("SELECT source, queue FROM served ORDER BY start_us LIMIT 5")

    assert first == [{"source": "server", "queue": 0}] * 5
