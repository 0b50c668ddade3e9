"""Probe and sweep against engines that count tokens and keep a prefix cache in their own ways."""

import json

import pytest

from tests.e2e import engines
from tests.load.servers import prefilltap


def test_a_sweep_of_llamacpp_has_true_lengths_no_cache_hits_and_a_queue(tmp_path):
    with engines.llamacpp(slots=1, threads=engines.THREADS_IN_TESTS) as url:
        plan = ("--input-lengths", "64,128", "--concurrencies", "1,3", "--samples", 3, "--max-tokens", 6)
        result = prefilltap("sweep", "--base-url", url, *plan, "--output", tmp_path / "s.csv", "--json")
        too_long = prefilltap("probe", "--base-url", url, "--input-length", 2 * engines.CONTEXT_TOKENS)

    rows = json.loads(result.stdout)["rows"]
    assert len(rows) == 4
    for row in rows:
        assert (row["model"], row["engine"], row["errors"]) == (engines.MODEL, "llama.cpp", 0)
        assert row["input_tokens_mean"] == pytest.approx(row["input_length"], rel=0.05)
        assert row["cached_tokens_mean"] <= row["template_tokens"]
        assert row["output_tokens_mean"] == 6
        assert (row["queue_p95_ms"] > row["prefill_p50_ms"]) == (row["concurrency"] == 3)
    assert too_long.exit_code == 1
    assert too_long.stderr.startswith("Error: No call succeeded. The prompt is too long")


def test_a_probe_of_ollama_calibrates_itself_and_notices_a_cut_prompt():
    with engines.ollama(threads=engines.THREADS_IN_TESTS, OLLAMA_CONTEXT_LENGTH="256") as url:
        result = prefilltap("probe", "--base-url", url, "--input-length", 100, "--max-tokens", 6, "--json")
        too_long = prefilltap("probe", "--base-url", url, "--input-length", 400, "--max-tokens", 2)

    summary = json.loads(result.stdout)
    assert (summary["engine"], summary["source"] in ("estimated", "unknown")) == ("ollama", True)
    assert summary["calibration_calls"] > 0
    assert summary["input_tokens"] == pytest.approx(100, rel=0.05)
    assert too_long.exit_code == 1
    assert "which read only" in too_long.stderr
