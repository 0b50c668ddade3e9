"""Engines that order their work in other ways than vLLM, and traces that leave a setting open."""

import random

import numpy as np
import pytest

from otel_prefilltap import _names as names
from tests.load.servers import prefilltap
from tests.support import recordings
from tests.support.floods import flood
from tests.support.predictions import error, measured
from tests.support.traces import call

from .test_whatif import STEP, whatif


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    def traces(name, **options):
        path = folder / f"{name.replace('/', '-')}.jsonl"
        if not path.exists():
            recordings.trace(name, path, workers=4, **options)
        return path

    folder = tmp_path_factory.mktemp("engines")
    return traces


def words(*arguments):
    result = prefilltap(*arguments)
    return " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    ("engine", "rerun", "options"),
    [
        ("sglang", "mixed-chunk", ["--enable-mixed-chunk"]),
        ("sglang", "limit-2", ["--limit", "globex=2"]),
        ("dynamo", "limit-2", ["--limit", "globex=2"]),
    ],
)
def test_a_prediction_matches_the_real_rerun(engine, rerun, options, traces):
    answer = whatif(traces(f"{engine}/bursts"), *options)

    assert error(answer, measured(recordings.load(f"{engine}/{rerun}"))) < 0.06


def test_sglang_is_known_by_its_traffic_and_advised_in_its_own_flags(traces):
    shown = words("whatif", traces("sglang/bursts"), "--tpot-slo", "20ms")

    assert "8,192 tokens a step and prefill before any decoding" in shown
    assert "in sglang: --enable-mixed-chunk" in shown and "vllm" not in shown


def test_smaller_chunks_alone_do_not_speed_up_sglangs_streams(traces):
    for group in whatif(traces("sglang/bursts"), "--chunked-prefill-size", "2048")["groups"]:
        assert group["predicted"]["tpot"]["p95"] > 0.85 * group["now"]["tpot"]["p95"]


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [
        ("sglang/bursts", ["--long-prefill-token-threshold", "512"], "has no --long-prefill-token-threshold"),
        ("sglang/mixed-chunk", ["--enable-mixed-chunk"], "already decodes beside prompts"),
        ("sglang/bursts", ["--prefill-workers", "2"], "no workers for prefill alone"),
    ],
)
def test_a_setting_that_the_engine_lacks_is_refused(name, options, why, traces):
    result = prefilltap("whatif", traces(name), *options)

    assert result.exit_code == 2 and why in " ".join(result.stderr.split())


def test_behind_separate_workers_the_culprit_is_named_and_prefill_is_short(traces):
    shown = words("report", traces("dynamo/bursts"), "--ttft-slo", "500ms")

    assert "caused by globex" in shown and "prefill is short of capacity" in shown


def test_no_shortage_is_claimed_for_a_target_that_an_idle_engine_misses(traces):
    options = "--ttft-slo", "60s", "--tpot-slo", "5ms", "--traffic", "1"

    assert "short of capacity" not in words("whatif", traces("dynamo/bursts"), *options)


def test_the_model_asked_for_may_be_any_adapter_of_an_engine(tmp_path):
    calls = recordings.load("dynamo/bursts")
    for each in calls:
        each["request"]["model"] = each["tenant"]
    recordings.trace(calls, tmp_path / "t.jsonl", workers=4)

    deployment = whatif(tmp_path / "t.jsonl", "--model", "globex", "--limit", "acme=9")["deployment"]

    assert (deployment["model"], deployment["calls"]) == ("globex", len(calls))


def on_slots(slots, *, apart=False, noise=0.0, seed=1):
    """Calls that are much alike hold a slot each. With `apart`, one more worker computes their prompts."""
    rng, at, free_at, prefilled_at, calls = random.Random(seed), 0.0, [0.0] * slots, 0.0, []
    for _ in range(150):
        at, prompt, output = at + rng.expovariate(1.3 * slots), rng.randint(170, 200), rng.randint(55, 65)
        prompt = rng.randint(500, 4000) if apart else prompt
        step = STEP * rng.lognormvariate(0, noise)
        prefill, decode = (1 + apart) * step + 2e-5 * prompt, step * (output - 1)
        began = prefilled_at = max(at, free_at.pop(int(np.argmin(free_at))), prefilled_at * apart)
        prefilled_at += prefill
        free_at.append(began + prefill + decode)
        sizes = {names.INPUT_TOKENS: prompt, names.OUTPUT_TOKENS: output}
        sizes |= {names.LONGEST_GAP: step} if apart else {}
        phases = {"network": 0, "queue": began - at, "prefill": prefill, "decode": decode}
        calls.append(call(rng.choice(["acme", "globex"]), at, attributes=sizes, **phases))
    return calls


def test_behind_separate_workers_with_few_slots_decode_is_short(write):
    shown = words(
        "whatif", write(on_slots(4, apart=True)), "--traffic", "1", "--current", "prefill-workers=1"
    )

    assert "decode is short of capacity" in shown


@pytest.mark.parametrize("seed", range(3))
def test_where_slots_and_a_small_kv_cache_fit_alike_the_range_covers_both(seed, write):
    path = write(on_slots(4, noise=0.05, seed=seed))

    answer = whatif(path, "--max-num-seqs", "8")
    corrected = whatif(path, "--max-num-seqs", "8", "--current", "max-num-seqs=4")

    models = [*answer["deployment"]["replicas"], *answer["deployment"]["alternatives"]]
    assert 4 in [each["slots"] for each in models] and any(each["kv_tokens"] for each in models)
    assert "come within the SLO" not in answer["effect"]
    for group in answer["groups"]:
        low, high = (end["ttft"]["p95"] for end in group["range"].values())
        assert low < group["now"]["ttft"]["p95"] / 2 < high
    assert corrected["slo_met"]["predicted"] > 0.95


def test_an_engine_with_one_slot_is_given_no_setting_that_it_never_showed(traces):
    assert "1 replica, with at most 1 running. " in words("whatif", traces("ollama-steady"), "--traffic", "1")


def test_sglang_on_a_real_gpu_is_predicted_in_spite_of_its_pauses(write):
    answer = whatif(write(flood("a100-sglang", limit=10)), "--without", "excess")

    assert answer["deployment"]["replicas"][0]["prefill_first"]
    assert any("as when an engine pauses" in note for note in answer["notes"])
    for group in (group for group in answer["groups"] if group["predicted"]):
        low, high = (end["tpot"]["p50"] for end in group["range"].values())
        assert low < 0.0138 < high  # as measured behind that limit
