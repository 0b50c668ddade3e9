"""Floods, surges and backlogs: the verdict must be the cause, and the advice must serve the victims."""

import json
import random
from datetime import datetime

import numpy as np
import pytest
from pytest import approx

from otel_prefilltap import _names as names
from otel_prefilltap._engine.calls import Arrivals
from otel_prefilltap._engine.cost import StepCost
from otel_prefilltap._engine.run import run
from otel_prefilltap._engine.scheduler import SchedulerSettings
from tests.load.servers import prefilltap
from tests.support.floods import flood
from tests.support.traces import EPOCH_S, call, numbered, served

SLO = "--ttft-slo", "chat"


def kinds(read):
    return [finding["kind"] for finding in read["findings"]]


def at_random(rng, tenant, rate, since=0, until=180):
    while (since := since + rng.expovariate(rate)) < until:
        yield tenant, since, rng.uniform(0.03, 0.1), rng.uniform(0.7, 1.3)


def three_alike(seed, surge_from=None, until=180):
    """On four slots. From `surge_from`, globex sends twenty times as much."""
    rng = random.Random(seed)
    arrivals = [each for name in ("acme", "globex", "initech") for each in at_random(rng, name, 0.45)]
    if surge_from is not None:
        arrivals += at_random(rng, "globex", 19 * 0.45, surge_from, until)
    return [spans[:1] for spans in served([each for each in arrivals if each[1] < until], slots=4)]


def test_a_real_flood_is_named_and_a_limit_on_it_cures_its_victim(report):
    [finding] = report(flood("a100-vllm-overloaded"), *SLO)["findings"]
    best = finding["predictions"][0]
    [victim] = [group for group in best["groups"] if group["tenant"] == "quiet_user"]

    assert (finding["kind"], finding["about"]) == ("noisy_tenant", ["flooder", "quiet_user"])
    assert "97% of the calls" in finding["evidence"]
    assert best["change"]["limits"]["flooder"] > 8 and victim["predicted"]["ttft"]["p95"] < 0.5


@pytest.mark.parametrize("name", ["a100-vllm", "a100-sglang", "70b-vllm-alone"])
def test_a_real_engine_that_keeps_up_accuses_nobody(name, report):
    assert kinds(report(flood(name), *SLO)) == ["within_slo"]


@pytest.mark.parametrize("name", ["a100-vllm-overloaded", "a100-vllm", "a100-sglang", "70b-vllm"])
def test_a_real_limit_on_a_flood_is_said_to_be_at_work(name, report):
    [finding] = report(flood(f"{name}-limited"), *SLO)["findings"]

    assert finding["headline"].startswith("A limit holds back flooder") and not finding["changes"]


def test_a_real_flood_whose_traces_begin_inside_the_backlog_needs_no_other_clients(report):
    later = [spans for spans in flood("a100-vllm-overloaded") if spans[0]["start_ns"] > (EPOCH_S + 60) * 1e9]

    assert kinds(report(later, *SLO)) == ["noisy_tenant"]


@pytest.mark.parametrize("seed", range(3))
def test_a_surge_is_named_while_it_lasts_with_both_rates_and_the_time(seed, report):
    first = report(three_alike(seed, surge_from=120), *SLO)["findings"][0]
    usual, raised = (float(each) for each in first["evidence"].split("rose from ")[1].split()[0:3:2])

    assert first["about"][0] == "globex" and (usual, raised) == approx((0.45, 9), rel=0.35)
    assert datetime.fromisoformat(first["since"][:-1] + "+00:00").timestamp() == approx(EPOCH_S + 120, abs=10)
    assert first["until"] is None


@pytest.mark.parametrize("seed", range(3))
def test_a_tenant_that_floods_throughout_is_named(seed, report):
    first = report(three_alike(seed, surge_from=0, until=60), *SLO)["findings"][0]

    assert first["about"][0] == "globex" and "of the work" in first["evidence"]


@pytest.mark.parametrize("seed", range(3))
def test_advice_on_a_surge_serves_its_victims(seed, write):
    answer = json.loads(prefilltap("whatif", write(three_alike(seed, surge_from=120)), "--json").stdout)
    changes = [each["change"] for each in answer["best_changes"]]

    assert {"fair": True} in changes
    assert {name for each in changes for key in ("limits", "low_priority") for name in each.get(key, ())} == {
        "globex"
    }


@pytest.mark.parametrize("seed", range(5))
def test_first_tokens_that_come_late_at_random_are_no_queue(seed, report):
    rng, size = random.Random(seed), {names.INPUT_TOKENS: 100, names.OUTPUT_TOKENS: 11}
    calls = [
        call(tenant, at, prefill=rng.expovariate(2), decode=decode, source="unknown", attributes=size)
        for name in "ab"
        for tenant, at, _, decode in at_random(rng, name, 2, until=60)
    ]
    read = report(calls, *SLO)

    assert kinds(read) == ["unexplained"] and "replica" not in read["diagnosis"]


def test_two_full_servers_get_a_finding_each_about_their_own_tenants(report):
    rng, calls = random.Random(0), []
    for port, tenants in (1, "ab"), (2, "cd"):
        own = served([each for name in tenants for each in at_random(rng, name, 1, until=90)], slots=2)
        for parent, *_ in numbered(own, f"process-{port}"):
            parent["attributes"][names.SERVER_PORT] = port
            calls.append([parent])
    findings = report(calls, *SLO)["findings"]

    assert sorted(sorted(each["about"]) for each in findings) == [
        ["a", "b", "gpu-1:1"],
        ["c", "d", "gpu-1:2"],
    ]
    for each in findings:
        assert {group["tenant"] for group in each["predictions"][0]["groups"]} == set(each["about"][1:])


def test_a_prediction_and_the_table_agree_on_how_many_calls_meet_the_slo(report):
    refusal = {"server": 0.01, "outcome": "error", "attributes": {names.ERROR_TYPE: "503"}}
    read = report(
        numbered([*three_alike(0, surge_from=150), *(call(at=n / 2, **refusal) for n in range(200))]), *SLO
    )
    [best] = [each["predictions"][0] for each in read["findings"] if each["predictions"]]

    assert best["slo_met"]["now"] == approx(read["overall"]["slo"]["all"]["share"])


@pytest.mark.parametrize("seed", range(20))
def test_stalls_that_only_one_stream_has_are_blamed_on_nobody(seed, report):
    rng, calls = random.Random(seed), []
    for tenant, at, prefill, _ in [
        *at_random(rng, "acme", 2, until=40),
        *at_random(rng, "globex", 0.3, until=40),
    ]:
        prefill *= 8 if tenant == "globex" else 1
        stalls = [(at + 1, 3)] * (tenant == "acme" and rng.random() < 0.3)
        size = {names.INPUT_TOKENS: round(prefill * 2000), names.OUTPUT_TOKENS: 11}
        calls.append(
            call(tenant, at, prefill=prefill, decode=2 + 3 * len(stalls), stalls=stalls, attributes=size)
        )

    assert kinds(report(calls, "--tpot-slo", "300ms")) == ["stalls"]


@pytest.mark.parametrize("seed", range(20))
def test_waits_on_another_unnamed_replica_are_not_blamed_on_a_heavy_tenant(seed, report):
    rng = random.Random(seed)
    full = served([each for name in "ab" for each in at_random(rng, name, 1, until=45)], slots=2)
    heavy = [("globex", at, rng.uniform(1, 2), 0.3) for _, at, *_ in at_random(rng, "", 0.4, until=45)]

    assert "noisy_tenant" not in kinds(report(numbered(full + served(heavy, slots=2)), *SLO))


def overloaded(seed, tenants, *, source):
    """Like calls, a third more than an engine can take whose every step is full of prompts."""
    rng, count = np.random.default_rng(seed), 500
    at, prompt = rng.exponential(0.03, count).cumsum(), rng.integers(100, 700, count)
    tenant, output = tenants(rng, count), rng.integers(20, 60, count)
    arrivals = Arrivals(at, prompt, 0 * prompt, output, tenant, np.full(count, np.inf))
    times = run(arrivals, StepCost(0.01, 9e-5), SchedulerSettings(token_budget=1024))
    calls = []
    for n, (began, first, ended, _) in enumerate(np.transpose(times).tolist()):
        attributes = {
            names.INPUT_TOKENS: int(prompt[n]),
            **dict.fromkeys([names.OUTPUT_TOKENS, names.CHUNKS], int(output[n])),
            names.TPOT: (ended - first) / int(output[n] - 1),
        }
        queue = began * (source == "server")
        phases = {"queue": queue, "prefill": first - queue, "decode": ended - first}
        calls.append(call(f"team-{tenant[n]}", at[n], **phases, source=source, attributes=attributes))
    return calls


@pytest.mark.parametrize("seed", range(7))
def test_steps_that_a_flood_keeps_full_of_prompts_are_not_the_victims_own_decoding(seed, report):
    calls = overloaded(seed, lambda rng, count: 1 * (rng.random(count) < 0.1), source="server")

    finding = report(calls, "--tpot-slo", "20ms")["findings"][0]

    assert (finding["kind"], finding["about"]) == ("noisy_tenant", ["team-0", "team-1"])


@pytest.mark.parametrize("seed", range(3))
def test_a_tenant_that_only_ever_met_a_backlog_is_not_taken_for_one_with_heavy_prompts(seed, report):
    calls = overloaded(seed, lambda rng, count: rng.integers(0, 3, count), source="unknown")
    for spans in calls[::7]:  # some replies that no model of one engine explains
        spans[0]["attributes"][names.DURATION[names.DECODE]] *= 6
    late = [
        spans for n, spans in enumerate(calls) if n > 60 or spans[0]["attributes"][names.TENANT] != "team-0"
    ]

    assert "noisy_tenant" not in kinds(report(late, *SLO))


@pytest.mark.parametrize("seed", range(3))
def test_the_backlog_of_a_pause_is_not_blamed_on_the_tenant_with_long_replies(seed, report):
    rng = random.Random(seed)
    arrivals = [each for name in ("acme", "initech") for each in at_random(rng, name, 1)]
    arrivals += [
        (name, at, prefill, 4 * decode) for name, at, prefill, decode in at_random(rng, "writer", 0.8)
    ]
    pause = [("nobody", 60, 0, 20)] * 8
    calls = [
        spans
        for spans in served(arrivals + pause, slots=8)
        if spans[0]["attributes"][names.TENANT] != "nobody"
    ]

    assert kinds(report(numbered(calls), "--ttft-slo", "2s")) == ["unseen_load"]


@pytest.mark.parametrize(("start", "stop"), [(0, 60), (40, 80), (60, 120)])
def test_a_slow_period_is_found_wherever_it_lies(start, stop, report):
    rng, calls = random.Random(0), []
    for number in range(120):
        step, prompt = 0.02 * (3 if start <= number < stop else 1), rng.randint(100, 1000)
        attributes = {names.INPUT_TOKENS: prompt, names.OUTPUT_TOKENS: 51, names.TPOT: step}
        calls.append(
            call(at=10 * number, prefill=step * prompt / 100, decode=50 * step, attributes=attributes)
        )

    [finding] = report(calls, "--tpot-slo", "40ms")["findings"]

    assert finding["kind"] == "slowdown" and "3.0 times as slow" in finding["headline"]
    assert (bool(finding["since"]), bool(finding["until"])) == (start > 0, stop < 120)


def test_calls_that_fail_after_their_retries_are_errors(report):
    calls = []
    for at in range(0, 200, 10):
        failure = {names.ERROR_TYPE: "500"}
        calls.append(first := call(at=at, server=0.01, outcome="error", attributes=failure))
        retry = {names.RETRY_OF: first[0]["span_id"], names.RETRY_ELAPSED: 1.5}
        calls.append(call(at=at + 1.5, server=0.01, outcome="error", attributes=failure | retry))

    assert kinds(report(calls, *SLO)) == ["errors"]


def test_calls_that_took_no_time_are_not_said_to_be_slow_for_a_reason(report):
    assert kinds(report([call(at=at, network=0, server=0) for at in range(20)])) == ["unknown"]
