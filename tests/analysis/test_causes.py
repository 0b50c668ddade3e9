"""Situations in which the obvious suspect is innocent, as the library would trace them."""

import pytest

from benchmarks.verdicts.planted import accused, report_on
from benchmarks.verdicts.situations import Planter
from otel_prefilltap import _names as names
from otel_prefilltap._analysis.analysis import analysed
from otel_prefilltap._traces.files import Files
from tests.support import recordings
from tests.support.traces import bursts, call, numbered, served, spaced

SEED = 3  # an engine that mixes chunks of prompts into its decode steps


@pytest.fixture
def plant(tmp_path):
    def plant(cause, *complications, seed=SEED):
        situation = Planter(seed, cause, complications).plant()
        assert situation.misses_slo == (situation.expected is not None)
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
        (("untraced_bursts", "heavy_innocent"), "unseen_load", "other clients"),
        (("full",), "no_cause", "The server is full"),
        (("own_replica", "replica_header"), "no_cause", "The server is full"),
        (("other_model",), "no_cause", "The server is full"),
        (("slow_replica", "replica_header"), "slow_replica", "times as slow as the other replicas"),
        (("overloaded_replica", "replica_header"), "slow_replica", "is overloaded"),
        (("event_loop", "heavy_innocent"), "client_lag", "event loop"),
        (("lone_stalls", "heavy_innocent"), "stalls", "tool-call parser"),
        (("gateway_delay",), "outside_engine", "outside the engine"),
        (("idle_timeouts",), "errors", "raise the client's timeout"),
        (("rate_limited",), "retries", "attempts for"),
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


@pytest.mark.parametrize(("seed", "kind"), [(0, "unseen_load"), (SEED, "no_cause")])
def test_slots_held_by_an_untraced_client_accuse_nobody(seed, kind, plant):
    """Where the traced calls seldom use more than the slots left to them, it looks like a smaller server."""
    report = plant("untraced_replies", "heavy_innocent", seed=seed)

    assert (report.findings[0].kind, accused(report)) == (kind, set())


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

    assert kinds(report(numbered(shared + apart)))[0] == "unknown_replicas"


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

    assert first["kind"] == "unseen_load" and "clocks" in first["evidence"]


def test_a_long_enough_sample_names_the_culprit_with_its_uncertainty(plant):
    first = plant("bursts", "sampled", "heavy_innocent", seed=0).findings[0]  # 35 of its calls are seen

    assert first.about[0] == "globex" and "from this sample, likely" in first.evidence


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
    with analysed(Files([tmp_path / "traces.jsonl"])) as analysis:
        span_ids = list(analysis.store.arrays("SELECT span_id FROM calls ORDER BY rowid")["span_id"])
        right = 0
        for truth in sorted(chats, key=lambda truth: -truth.ttft)[:20]:
            first = analysis.ledger.delayed_by(span_ids.index(truth.span_id)).by_call[0]
            right += truths[span_ids[first.row]].id in truth.delayed_by

    assert right >= 18


@pytest.mark.parametrize(
    ("seed", "complications"),
    [(40059, ("no_usage", "prefix_cache", "timings")), (40082, ()), (40174, ("no_usage", "sampled"))],
    ids=["beside a cached tenant", "one of three", "in a sample"],
)
def test_a_slow_replica_that_nothing_names_shows_in_the_streams_paces(seed, complications, plant):
    report = plant("slow_replica", *complications, seed=seed)

    assert accused(report) == set() and "times as slow" in report.findings[0].headline


@pytest.mark.parametrize(("seed", "cause"), [(40053, "full"), (40102, "other_model")])
def test_steps_that_are_slow_because_they_are_full_of_prompts_are_no_slow_replica(seed, cause, tmp_path):
    report = report_on(Planter(seed, cause).plant(), tmp_path)

    assert report.findings[0].kind == "no_cause"
    assert "slow_replica" not in [finding.kind for finding in report.findings]


def test_a_few_slow_calls_name_a_tenant_if_the_effect_is_far_beyond_chance(plant):
    first = plant("surge", "replicas", seed=40024).findings[0]

    assert first.about[0] == "globex" and "4 slow calls" in first.evidence


def test_a_sample_that_names_the_replica_needs_fewer_of_the_culprits_calls(plant):
    report = plant("two_culprits", "heavy_innocent", "no_slo", "replica_header", "sampled", seed=40023)

    assert accused(report) == {"globex"}


def test_a_fit_that_mimics_untraced_calls_with_too_few_slots_does_not_hide_them(plant):
    report = plant("untraced_replies", "heavy_innocent", "no_usage", "replica_header", seed=40058)

    assert (report.findings[0].kind, accused(report)) == ("unseen_load", set())


def test_a_few_large_calls_in_a_sample_do_not_widen_the_range_to_nothing(plant):
    first = plant("bursts", "heavy_innocent", "replica_header", "sampled", seed=41010).findings[0]

    assert first.about[0] == "globex" and "likely 0%" not in first.evidence


def test_calls_that_fill_their_own_queue_are_told_so_though_the_replicas_are_unnamed(plant):
    report = plant("own_replica", seed=40008)

    assert (report.findings[0].kind, accused(report)) == ("no_cause", set())
