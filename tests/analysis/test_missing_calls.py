"""Calls that have not ended, were sampled out, or say nothing of the server."""

import random

import pytest

from otel_prefilltap import _names as names
from tests.support.traces import bursts, call, in_flight, numbered, served, spaced

STREAMED = {names.REQUEST_STREAM: True}


def so_far(spans, **phases):
    """The call as a listing has it."""
    kept = (names.SEQUENCE_ID, names.SEQUENCE_NUMBER)
    attributes = STREAMED | {name: spans[0]["attributes"][name] for name in kept}
    listed = call(spans[0]["attributes"][names.TENANT], attributes=attributes, **phases)
    return [listed[0] | {key: spans[0][key] for key in ("trace_id", "span_id", "start_ns")}]


def test_a_listed_call_has_run_until_its_process_was_last_heard_of(report):
    stuck, *others = numbered([call("globex"), *spaced(19, at=1, every=1)])
    read = report([in_flight([so_far(stuck, server=10)], 10), *others])

    assert read["of"]["globex"]["running"] == 1
    assert read["of"]["globex"]["wait"]["p50"] == pytest.approx(19.26)


def test_a_call_whose_next_listing_never_came_is_not_running(report):
    lost, *others = numbered([call("globex"), *spaced(60, at=1, every=1)])

    assert report([in_flight([so_far(lost, server=10)], 10), *others])["overall"]["running"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_listings_that_passed_a_collectors_sampler_are_no_calls(report, seed):
    """As release 0.2.0 wrote them: every 2 s, each call that had run for as long."""
    calls, keep = numbered(spaced(1000, every=0.25, decode=7)), random.Random(seed)
    listings = [
        in_flight([so_far(calls[n], decode=at - n / 4) for n in range(4 * at - 28, 4 * at - 8)], at)
        for at in range(8, 250, 2)
    ]
    read = report([spans for spans in calls + listings if keep.random() < 0.1])

    assert (read["seen_share"], read["overall"]["running"]) == (pytest.approx(0.1, abs=0.025), 0)


@pytest.mark.parametrize("holders", [3, 7])
def test_nobody_is_accused_for_calls_that_a_backend_lacks_because_they_have_not_ended(report, holders):
    """globex takes all slots but one and keeps them. The others then share that one."""
    arrivals = [("globex", 30 + n / 10, 0.05, 1000) for n in range(holders)]
    arrivals += [("acme", n * 0.5, 0.05, 0.2) for n in range(160)]
    arrivals += [("initech", n * 2 + 0.1, 0.05, 1.2) for n in range(40)]
    ended = [
        spans for spans in served(arrivals, holders + 1) if spans[0]["attributes"][names.TENANT] != "globex"
    ]
    read = report(ended, "--ttft-slo", "500ms")

    assert not {"noisy_tenant", "unseen_load"} & {finding["kind"] for finding in read["findings"]}
    assert f"{holders} calls" in read["diagnosis"] and "unfinished" in read["diagnosis"]


def test_a_reply_that_only_acknowledges_a_job_is_not_judged(report):
    calls = spaced(12, server=0.05, attributes={names.DEFERRED: True}) + spaced(12, at=50, server=9)
    acme = report(calls, "--total-slo", "1s")["of"]["acme"]

    assert (acme["slo"]["total"], acme["total"]["n"]) == ({"met": 0, "judged": 12, "share": 0}, 12)


@pytest.mark.parametrize(
    ("address", "options"),
    [
        ("vpce-0a1b-c2d3.bedrock-runtime.us-east-1.vpce.amazonaws.com", []),
        ("llm.corp.test", ["--hosted", "llm.corp.test"]),
        ("llm.corp.test", ["--hosted", "other", "--hosted", "https://LLM.corp.test:8000/v1"]),
    ],
)
def test_a_hosted_api_by_name_or_by_option_gets_no_blame_and_no_engines_flags(report, address, options):
    calls = bursts()
    for spans in calls:
        spans[0]["attributes"][names.SERVER_ADDRESS] = address
    read = report(calls, "--ttft-slo", "500ms", *options)

    assert (list(read["blame_withheld"]), read["blame"]) == ([f"{address}:8000"], [])
    assert "vllm" not in read["diagnosis"]
