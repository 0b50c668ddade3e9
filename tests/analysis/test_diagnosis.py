import pytest

from otel_prefilltap import _names as names
from tests.support.traces import bursts, call, served, spaced, timed_out

VLLM, OLLAMA = {names.ENGINE: "vllm"}, {names.ENGINE: "ollama"}
FAILED = {"server": 0.01, "outcome": "error", "attributes": {names.ERROR_TYPE: "429"}}

CASES = {
    "network": (spaced(10, network=1), "Reuse one client"),
    "pool": (spaced(10, pool_wait=1), "max_connections"),
    "prefill": (spaced(10, prefill=1, attributes={names.ENGINE: "llama.cpp"}), "--cache-reuse"),
    "decode": (spaced(10, attributes={names.ENGINE: "sglang"}), "--speculative-algorithm"),
    "queue": (spaced(10, queue=1), "other clients of the server"),
    "model_load": (
        spaced(10, queue=3, attributes=OLLAMA | {names.REPORTED + "load": 2.9}),
        "OLLAMA_KEEP_ALIVE",
    ),
    "stalls": (
        [call(at=n, decode=0.9, stalls=[(n + 0.1, 0.6)], attributes=VLLM) for n in range(10)],
        "tool-call parser",
    ),
    "reader": (
        spaced(10, decode=5, attributes={names.SLOW_READER: True, names.UNREAD: 4.9}),
        "Read streams promptly",
    ),
    "buffered": (
        spaced(10, prefill=2, source="unknown", attributes={names.BUFFERED: True}),
        "proxy_buffering",
    ),
    "unknown": (spaced(10, prefill=2, source="unknown"), "report its timings"),
    "failing": (spaced(10, **FAILED), "error was HTTP 429"),
    "gave_up": ([*spaced(10), *(timed_out(at=n) for n in range(3))], "3 gave up"),
    "scheduling": ([*spaced(18), *spaced(2, at=1, queue=3)], "the slowest wait long"),
    "too_few": (spaced(9, queue=9), "9 calls, and a diagnosis needs 10"),
}


@pytest.mark.parametrize("kind", CASES)
def test_the_verdict_names_what_bounds_a_tenant_and_what_to_change(kind, report):
    calls, words = CASES[kind]
    read = report(calls)

    assert read["of"]["acme"]["bound_by"] == kind
    assert words in read["diagnosis"] + read["of"]["acme"]["diagnosis"]
    assert kind == "too_few" or set(read["findings"][0]["trace_ids"]) & {
        spans[0]["trace_id"] for spans in calls
    }


def test_waiting_for_a_slot_and_behind_a_prefill_get_different_fixes(report):
    for_slot = report(served([("acme", n / 10, 0.05, 1) for n in range(20)], slots=2))["diagnosis"]
    prefills = [call("globex", n * 100, prefill=3, attributes=VLLM) for n in range(10)]
    behind_prefill = report([*prefills, *spaced(10, at=1, queue=2)])["diagnosis"]

    assert "--max-num-seqs" in for_slot and "--long-prefill-token-threshold" not in for_slot
    assert "--long-prefill-token-threshold" in behind_prefill and "--max-num-seqs" not in behind_prefill


def test_a_noisy_tenant_leads_the_verdict_with_a_predicted_remedy_and_traces(report):
    calls = bursts()
    first = report(calls)["findings"][0]
    tenant_of = {spans[0]["trace_id"]: spans[0]["attributes"][names.TENANT] for spans in calls}

    assert first["headline"] == "initech and acme are slowed by queueing, caused by globex, a noisy tenant."
    assert "Predicted" in first["changes"][0]
    assert [tenant_of[trace_id] == "globex" for trace_id in first["trace_ids"]] == [True, False, False]


@pytest.mark.parametrize(
    ("slo", "kind"),
    [((), "decode"), (("--ttft-slo", "chat"), "prefill"), (("--ttft-slo", "2s"), "within_slo")],
)
def test_the_slo_decides_which_phase_matters(slo, kind, report):
    assert report(spaced(10, prefill=1, decode=9), *slo)["of"]["acme"]["bound_by"] == kind


def test_a_bad_tail_with_no_split_is_not_passed_off_as_decode(report):
    acme = report([*spaced(18, decode=1), *spaced(2, at=9, prefill=3, source="unknown")])["of"]["acme"]

    assert (acme["bottleneck"], acme["bound_by"]) == ("decode", "unknown")


def test_an_estimated_split_is_called_one(report):
    assert "an estimate for 100%" in report(spaced(10, prefill=2, source="estimated"))["diagnosis"]


def test_many_tiny_tenants_are_diagnosed_together(report):
    read = report([call(f"t{n}", n * 9, prefill=2) for n in range(20)])

    assert read["findings"][0]["headline"].startswith("t0, t1, t10 and 17 more: the server takes long")


@pytest.mark.parametrize("queue", [0.004, 0.4])
def test_an_estimated_queue_on_an_idle_server_is_not_queue_bound(queue, report):
    short = {"network": 0.0005, "prefill": 0.001, "decode": 0.001, "source": "estimated"}

    assert report(spaced(20, queue=queue, **short))["of"]["acme"]["bound_by"] == "unknown"
