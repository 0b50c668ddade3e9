"""Situations in which the obvious suspect is innocent, as the library would trace them."""

import pytest

from otel_prefilltap import _names as names
from otel_prefilltap._analysis.analysis import analysed
from otel_prefilltap._analysis.explain.calls import explain_rows
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._traces.files import Files
from tests.support import recordings
from tests.support.planted.situations import Planter
from tests.support.planted.verdicts import accused, is_found, is_wrongly_named, report_on
from tests.support.traces import bursts, call, numbered, served, spaced

SEED = 3  # an engine that mixes chunks of prompts into its decode steps


@pytest.fixture
def plant(tmp_path):
    def plant(cause, *complications, seed=SEED):
        situation = Planter(seed, cause, complications).plant()
        assert situation.misses_slo == bool(situation.expected)
        return report_on(situation, tmp_path)

    return plant


def kinds(read):
    return [finding["kind"] for finding in read["findings"]]


@pytest.mark.parametrize(
    "situation",
    [
        ("still_running",),
        ("began_before",),
        ("bursts", "no_usage", "heavy_innocent"),
        ("bursts", "proxy"),
        ("bursts", "clock"),
        ("bursts_not_streamed",),
    ],
    ids="-".join,
)
def test_only_the_culprit_is_named(situation, plant):
    report = plant(*situation)

    assert accused(report) == {"globex"} and report.findings[0].about[0] == "globex"


@pytest.mark.parametrize(
    ("situation", "kind", "words"),
    [
        (("untraced_bursts", "heavy_innocent", "timings"), "unseen_load", "other clients"),
        (("full",), "no_cause", "is full"),
        (("own_replica", "replica_header"), "no_cause", "is full"),
        (("other_model",), "no_cause", "is full"),
        (("slow_replica", "replica_header"), "slow_replica", "times as slow as the other replicas"),
        (("overloaded_replica", "replica_header"), "slow_replica", "is overloaded"),
        (("event_loop", "heavy_innocent"), "client_lag", "event loop"),
        (("lone_stalls", "heavy_innocent"), "stalls", "tool-call parser"),
        (("gateway_delay",), "outside_engine", "outside the engine"),
        (("idle_timeouts",), "errors", "raise the client's timeout"),
        (("rate_limited",), "retries", "earlier attempts"),
        (("healthy", "heavy_innocent"), "within_slo", "Within the SLO"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
def test_another_cause_accuses_nobody(situation, kind, words, plant):
    report = plant(*situation)
    first = report.findings[0]

    assert (first.kind, accused(report)) == (kind, set())
    assert words in str(first)
    assert first.changes or kind == "within_slo"
    assert kind in ("no_cause", "slow_replica") or "--" not in " ".join(first.changes)
    assert kind != "slow_replica" or first.about[0] == "10.0.0.1:8000"


@pytest.mark.parametrize("seed", range(4))
def test_slots_held_by_an_untraced_client_accuse_nobody(seed, plant):
    assert accused(plant("untraced_replies", "heavy_innocent", seed=seed)) == set()


def test_a_long_reply_that_timed_out_on_an_idle_server_waited_for_nobody(plant):
    report = plant("idle_timeouts")
    [batch] = [group for group in report.groups if group.name == "batch"]

    assert batch.errors and batch.seconds["queue"] == batch.gave_up == 0
    assert "batch" not in [pair.victim for pair in report.blame]


def test_a_stream_that_pauses_alone_is_not_blamed_on_whoever_was_in_prefill(report):
    running_on = [call("initech", decode=10) for _ in range(2)]
    read = report([call("acme", decode=10, stalls=[(1, 2)]), *running_on, call("globex", 1, prefill=2)])

    assert read["blame"] == [] and read["unexplained"] == [{"victim": "acme", "seconds": pytest.approx(2)}]


def test_a_tenant_with_its_own_queue_is_not_blamed_though_nothing_tells_the_replicas_apart(report):
    shared = served([("ab"[n % 2], n * 0.4, 0.05, 0.45) for n in range(100)], slots=1)
    apart = served([("globex", n * 2, 2, 0.01) for n in range(26)], slots=2)
    for parent, *_ in shared + apart:
        del parent["attributes"][names.INPUT_TOKENS]  # so that no engine model can be fitted

    assert "noisy_tenant" not in kinds(report(numbered(shared + apart)))


def test_waiting_for_a_model_to_load_is_not_unseen_load(report):
    assert kinds(report(spaced(10, queue=3, attributes={names.REPORTED + "load": 2.9}))) == ["model_load"]


def test_nobody_is_noisy_while_everyone_meets_the_slo(report):
    read = report(bursts(), "--ttft-slo", "10s")

    assert kinds(read) == ["within_slo"] and not read["findings"][0]["changes"]


def test_clocks_that_cannot_be_checked_are_given_as_a_reason(report):
    size = {names.INPUT_TOKENS: 100, names.OUTPUT_TOKENS: 11}
    calls = [
        call("acme", n * 9, queue=2 * (n % 2), attributes=size | {"host.name": f"h{n % 3}"})
        for n in range(60)
    ]
    first = report(numbered(calls))["findings"][0]

    assert first["kind"] == "unseen_load" and "clocks" in " ".join(first["changes"])


def test_a_long_enough_sample_names_the_culprit_with_its_uncertainty(plant):
    firsts = [plant("bursts", "sampled", seed=seed).findings[0] for seed in range(3)]
    named = [first for first in firsts if first.kind == "noisy_tenant"]

    assert len(named) >= 2
    assert all(first.about[0] == "globex" and "from this sample, likely" in first.evidence for first in named)


def test_a_sample_that_is_too_small_offers_every_call(report, tmp_path):
    recordings.trace("rig/bursts", tmp_path / "sample.jsonl", sample=0.07, workers=2)
    read = report(tmp_path / "sample.jsonl")

    assert kinds(read)[0] == "sampled" and "every_call" in read["findings"][0]["changes"][0]


def test_a_server_that_became_slower_has_no_queue_to_blame(report):
    def one_at_a_time(number):
        tokens, slowness = 800 + number * 37 % 800, 1 + (number >= 60)
        seconds = {
            "prefill": tokens / 4000,
            "queue": tokens / 4000 * (slowness - 1),
            "decode": 0.4 * slowness,
        }
        usage = {names.INPUT_TOKENS: tokens, names.OUTPUT_TOKENS: 41, names.TPOT: 0.01 * slowness}
        return call("acme", number * 3, source="estimated", attributes=usage, **seconds)

    read = report([one_at_a_time(number) for number in range(160)])

    assert kinds(read)[0] == "slowdown" and "2.0 times as slow" in read["findings"][0]["headline"]
    assert read["overall"]["share"]["queue"] < 0.05


def test_calls_without_usage_are_offered_it_first_and_nothing_that_is_on(report):
    [first, *rest] = report(spaced(10, prefill=2, source="unknown"))["findings"][0]["changes"]

    assert "include_usage" in first and not any("Stream the calls" in change for change in rest)


@pytest.mark.parametrize(
    ("unnamed", "reason"), [({"service": "cron"}, "The service cron never names one"), ({}, "thread pool")]
)
def test_calls_with_no_tenant_come_with_the_likely_reason(unnamed, reason, report):
    notes = " ".join(report([*spaced(15), *spaced(5, None, at=9, **unnamed)])["notes"])

    assert "No tenant on 5 calls (25%)" in notes and reason in notes


def test_the_first_call_named_for_the_slowest_chat_calls_was_really_in_their_way(tmp_path):
    truths = recordings.trace("rig/bursts", tmp_path / "traces.jsonl", workers=4)
    chats = [truth for truth in truths.values() if truth.tenant in ("acme", "initech")]
    with analysed(Files([tmp_path / "traces.jsonl"]), Options()) as analysis:
        span_ids = analysis.store.column("SELECT span_id FROM calls ORDER BY rowid")
        slowest = sorted(chats, key=lambda truth: -truth.ttft)[:20]
        explained = explain_rows(analysis.lost, [span_ids.index(truth.span_id) for truth in slowest], 1)
    right = sum(
        truths[each.delayed_by[0].span_id].id in truths[each.span_id].delayed_by for each in explained
    )

    assert right >= 18


@pytest.mark.parametrize(
    "situation",
    [
        ("slow_replica",),
        ("flood",),
        ("lasting_surge",),
        ("full",),
        ("two_full_servers",),
        ("inside_backlog",),
        ("no_queue",),
        ("untraced_bursts", "timings"),
    ],
    ids="-".join,
)
def test_the_cause_is_the_first_finding_on_most_seeds(situation, tmp_path):
    cause, *complications = situation
    planted = [Planter(seed, cause, complications).plant() for seed in range(4)]
    reports = [(each, report_on(each, tmp_path)) for each in planted]

    assert sum(is_found(*pair) for pair in reports) >= 3
    assert not any(is_wrongly_named(*pair) for pair in reports)
