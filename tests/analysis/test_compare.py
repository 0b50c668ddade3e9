import json
import random

import pytest
from pytest import approx

from otel_prefilltap import _names as names
from tests.support.traces import call, spaced, timed_out

BEFORE = [*spaced(20, queue=2), *spaced(20, "globex"), *spaced(1, "old")]


@pytest.mark.parametrize("saved_as_json", [False, True])
def test_a_change_is_shown_for_each_tenant_and_phase(saved_as_json, report, write, run):
    baseline = write(BEFORE, "before.jsonl")
    if saved_as_json:
        baseline = write(run(baseline, "--json").stdout_bytes, "before.json")
    after = write([*spaced(20, queue=0.5), *spaced(20, "globex"), *spaced(1, "new")])
    changes = {group["tenant"]: group for group in report(after, "--compare", baseline)["compare"]["groups"]}

    assert {tenant: it["verdict"] for tenant, it in changes.items()} == {
        "acme": "better",
        "globex": "same",
        "new": "new",
        "old": "gone",
    }
    assert (changes["acme"]["change"]["queue"], changes["acme"]["change"]["prefill"]) == approx((-1.5, 0))
    text = " ".join(run(after, "--compare", baseline).output.split())
    assert (
        text.startswith("Better than the baseline: acme.") and "queue changed most, by -1.50s a call" in text
    )


def test_a_trade_off_is_spelled_out_for_each_side(report, write):
    before = write([*spaced(20, queue=2), *spaced(20, "globex", decode=2)], "before.jsonl")
    after = [*spaced(20, decode=2), *spaced(20, "globex", queue=2)]
    acme, globex = report(after, "--compare", before)["compare"]["diagnosis"].splitlines()

    assert "acme. Better: TTFT p95" in acme and "Worse: time per token p95 from 20ms to 200ms" in acme
    assert "globex. Better: time per token" in globex and "Worse: TTFT p95 from 60ms to 2.06s" in globex


def test_an_overload_that_times_out_the_slow_calls_is_not_an_improvement(report, write):
    overloaded = [*spaced(18), *(timed_out(at=n, waited=1) for n in range(2))]
    change = report(overloaded, "--compare", write(BEFORE, "before.jsonl"))["compare"]["groups"][0]

    assert change["change"]["ttft_p95"] < 0
    assert (change["tenant"], change["verdict"]) == ("acme", "worse")


def test_runs_that_differ_only_by_chance_are_seldom_called_different(report, write):
    rng = random.Random(0)

    def run_of(scale):
        return [call(f"t{n % 40}", n, prefill=scale * rng.lognormvariate(-1, 0.7))[:1] for n in range(1600)]

    baseline = write(run_of(1), "before.jsonl")
    alike, slower = (report(run_of(scale), "--compare", baseline)["compare"] for scale in (1, 2))

    assert sum(group["verdict"] != "same" for group in alike["groups"]) <= 6
    assert sum(group["verdict"] == "worse" for group in slower["groups"]) >= 36


def test_a_saved_report_that_does_not_fit_is_refused(write, run):
    traces = write(BEFORE)
    saved = run(traces, "--json").stdout_bytes

    assert (
        "same --by" in run(traces, "--compare", write(saved, "a.json"), "--by", "model", exit_code=2).output
    )
    assert "not a whole report" in run(traces, "--compare", write(saved[:900], "b.json"), exit_code=2).output


@pytest.mark.parametrize(("share", "exit_code"), [("90%", 0), ("0.9", 0), ("91", 1), ("0.5%", 0)])
def test_fail_under_holds_for_each_tenant(share, exit_code, write, run):
    path = write([*spaced(9), timed_out(), *spaced(90, "globex")])
    output = run(path, "--ttft-slo", "chat", "--fail-under", share, exit_code=exit_code).output

    assert ("met the SLO for acme (9 of 10)" in output) == bool(exit_code)


def test_fail_under_does_not_pass_with_nothing_to_judge(write, run):
    output = run(write(spaced(3, server=9)), "--ttft-slo", "chat", "--fail-under", "95", exit_code=1).output

    assert "cannot be confirmed" in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_opens_with_its_keys_in_any_order(encoding, report, write, run):
    traces = write(BEFORE)
    saved = json.dumps(json.loads(run(traces, "--json").stdout), sort_keys=True, indent=2).encode(encoding)

    assert report(traces, "--compare", write(saved, "a.json"))["compare"]["groups"][0]["verdict"] == "same"


def test_calls_that_are_not_streamed_are_compared_by_total_time(report, write):
    def run_of(seconds):
        refused = call(server=0.01, outcome="error", attributes={names.ERROR_TYPE: "429"})
        return [*(call(at=n * 9, server=seconds + n / 100) for n in range(39)), refused]

    compared = report(run_of(2), "--compare", write(run_of(1), "before.jsonl"))["compare"]

    assert compared["groups"][0]["verdict"] == "worse" and "total time" in compared["diagnosis"]


def test_only_a_change_beyond_chance_is_a_regression_however_many_tenants_there_are(run, write):
    rng = random.Random(0)

    def run_of(name, slow_tenant=None):
        def one(tenant, at):
            prefill = rng.lognormvariate(-1, 0.5) * (4 if tenant == slow_tenant else 1)
            return call(tenant, at, prefill=prefill, outcome="error" if rng.random() < 0.01 else "ok")[:1]

        return write([one(f"t{n % 100}", n * 9) for n in range(3000)], name)

    gate = ("--compare", run_of("before.jsonl"), "--fail-on-regression")
    run(run_of("alike.jsonl"), *gate)

    assert "by more than chance: t7 (" in run(run_of("slow.jsonl", "t7"), *gate, exit_code=1).output
