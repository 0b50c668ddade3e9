"""People keep trace files. Each sample was written by the release of its name, and must never be edited."""

from pathlib import Path

from pytest import approx

from otel_prefilltap._traces.calls import Reading, Stall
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
    records = Files([SAMPLES / "0.1.0.jsonl"]).read(Reading(), lambda _: None)
    [stall] = [record for record in records if isinstance(record, Stall)]

    assert (stall.span_id, stall.seconds) == ("ac32f77a6bf2a7bc", approx(0.6103, abs=1e-4))
