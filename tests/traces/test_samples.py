"""People keep trace files. Each sample was written by the release of its name, and must never be edited."""

import json
from pathlib import Path

import pytest
from pytest import approx

from otel_prefilltap._traces.calls import ReadSummary, Stall
from otel_prefilltap._traces.files import Files

SAMPLES = Path(__file__).with_name("samples")


def test_a_file_of_release_0_1_0_opens_whole(report):
    read = report(SAMPLES / "0.1.0.jsonl", "--by", "tenant,model,server,service")
    acme = read["of"]["acme"]
    counts = {
        tenant: [group[key] for key in ("requests", "errors", "cancelled", "gave_up")]
        for tenant, group in read["of"].items()
    }

    assert (read["warnings"], read["complete"], read["seen_share"]) == ([], True, 1)
    assert counts == {"acme": [3, 0, 1, 0], "globex": [3, 3, 0, 1], None: [1, 0, 0, 0]}
    assert [acme[key] for key in ("model", "server", "service")] == ["m", "127.0.0.1:34671", "shop"]
    assert (acme["engine"], acme["output_tokens"], acme["cache_hit_rate"]) == ("vllm", 24, 0.16)
    assert (acme["ttft"]["p50"], acme["tpot"]["p50"]) == approx((0.0514, 0.0201), abs=1e-4)
    assert (acme["stalls"], acme["stall_seconds"]) == approx((1, 0.6103), abs=1e-4)
    assert {phase: seconds for phase, seconds in acme["seconds"].items() if seconds} == approx(
        {"network": 0.0023, "queue": 0.0708, "prefill": 0.04, "unsplit": 0.0711, "decode": 0.8828}, abs=1e-4
    )


def test_a_file_of_release_0_1_0_still_dates_its_stall():
    records = Files([SAMPLES / "0.1.0.jsonl"]).read(ReadSummary(), lambda _: None)
    [stall] = [record for record in records if isinstance(record, Stall)]

    assert (stall.span_id, stall.seconds) == ("ac32f77a6bf2a7bc", approx(0.6103, abs=1e-4))


def test_a_file_of_release_0_2_0_opens_whole_with_the_call_that_was_still_running(report):
    read = report(SAMPLES / "0.2.0.jsonl")
    keys = "requests", "running", "output_tokens"
    counts = {tenant: [group[key] for key in keys] for tenant, group in read["of"].items()}

    assert counts == {"acme": [3, 0, 15], "globex": [1, 1, None], "initech": [1, 0, 330]}
    assert not read["warnings"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_saved_report_opens_whole_and_agrees_with_its_traces(release, report):
    saved_path = SAMPLES / f"{release}-demo-report.json"
    saved = json.loads(saved_path.read_text())
    read = report(SAMPLES / f"{release}-demo.jsonl.gz", "--ttft-slo", "chat", "--compare", saved_path)
    changes = {group["tenant"]: group for group in read["compare"]["groups"]}

    assert saved.keys() <= read.keys() and read["requests"] == saved["requests"]
    assert changes.keys() == {"acme", "globex", "initech"}
    for group in saved["groups"]:
        now, change = read["of"][group["tenant"]], changes[group["tenant"]]
        assert group["slo"] == now["slo"]
        assert change["verdict"] in ("same", "too_few")
        assert change["before"]["queue"] == approx(group["seconds"]["queue"] / group["requests"])
        assert change["before"]["ttft_p95"] == group["ttft"]["p95"] == approx(now["ttft"]["p95"])
