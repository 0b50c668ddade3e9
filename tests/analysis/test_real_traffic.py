"""The report on what real engines did, and on what the library really writes."""

import httpx
import pytest

from otel_prefilltap import _names as names
from otel_prefilltap import flush, instrument, tenant, uninstrument
from otel_prefilltap._demo.simulator import MODEL, simulated_server
from tests.support import recordings
from tests.support.traces import call


def as_the_engine_timed_them(name):
    """Built from each call's `truth`, so that no clock is involved. benchmarks/verdicts.py replays them."""
    calls = []
    for recorded in recordings.load(name):
        truth, total = recorded["truth"], recorded["chunks"][-1][0]
        phases = {phase: truth[phase] for phase in (names.PREFILL, names.DECODE)}
        queue, usage = max(total - sum(phases.values()), 0), {names.INPUT_TOKENS: truth["prompt_tokens"]}
        calls.append(
            call(recorded["tenant"], recorded["sent"], network=0, queue=queue, attributes=usage, **phases)
        )
    return calls


@pytest.mark.parametrize("name", ["vllm-burst", "llamacpp-burst", "vllm-seqs4"])
def test_bursts_of_long_prompts_are_blamed_on_their_sender(name, report):
    verdict = report(as_the_engine_timed_them(name))["findings"][0]

    assert (verdict["about"][0], sorted(verdict["about"][1:])) == ("globex", ["acme", "initech"])
    assert "slowed by queueing" in verdict["headline"]


@pytest.mark.parametrize("name", ["vllm-steady", "llamacpp-steady", "ollama-steady"])
def test_tenants_that_are_alike_have_no_noisy_one(name, report):
    read = report(as_the_engine_timed_them(name))

    assert read["blame"] and "noisy" not in read["diagnosis"]


def test_the_librarys_own_file_is_understood(report, tmp_path):
    path = tmp_path / "traces.jsonl"
    body = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}], "stream": True, "max_tokens": 3}
    body["stream_options"] = {"include_usage": True}
    instrument(file=str(path))
    try:
        with (
            simulated_server(slots=1) as url,
            httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
        ):
            with tenant("initech"):
                client.post("chat/completions", json=body)
            with (
                tenant("globex"),
                client.stream("POST", "chat/completions", json=body | {"max_tokens": 8000}) as hog,
            ):
                lines = hog.iter_lines()
                for _ in range(6):
                    next(lines)
                with tenant("acme"), pytest.raises(httpx.ReadTimeout):
                    client.post("chat/completions", json=body, timeout=httpx.Timeout(60, read=0.2))
        assert flush(60)
    finally:
        uninstrument()
    read = report(path, "--ttft-slo", "60s")
    counts = {
        name: (it["errors"], it["cancelled"], it["gave_up"], it["output_tokens"])
        for name, it in read["of"].items()
    }

    assert counts == {"initech": (0, 0, 0, 3), "globex": (0, 1, 0, None), "acme": (1, 0, 1, None)}
    assert (read["of"]["acme"]["slo"]["ttft"]["share"], read["seen_share"]) == (0, 1)
