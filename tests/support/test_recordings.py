"""The accuracy figures rest on these tools: evidence that they leave in would flatter the estimator."""

import json
import re

import httpx
import pytest

from tests.support import recordings

EVERY_RECORDING = recordings.names() + recordings.names(shapes=True)
TIMING_FIELD = re.compile(r'"\w+_(ms|duration|per_second)":')
COUNT_FIELD = re.compile(
    r'"((prompt|completion|input|output|cached)_tokens|\w*eval_count|tokens_evaluated)":'
)


def body(call):
    return "".join(text for _, text in call["chunks"])


@pytest.mark.parametrize("name", EVERY_RECORDING)
def test_each_kind_of_evidence_is_removed_and_the_other_stays(name):
    calls = recordings.load(name)
    assert any(TIMING_FIELD.search(body(call)) for call in calls)
    for call in calls:
        silent = recordings.without_timings(call)
        assert not TIMING_FIELD.search(body(silent))
        assert COUNT_FIELD.findall(body(silent)) == COUNT_FIELD.findall(body(call))
        assert not COUNT_FIELD.search(body(recordings.without_usage(silent)))


def test_a_chunk_that_only_carried_figures_goes_with_them():
    call = recordings.load("vllm-steady")[0]

    bare = recordings.without_usage(recordings.without_timings(call))

    assert bare["chunks"] == [chunk for chunk in call["chunks"] if '"usage"' not in chunk[1]]
    assert "stream_options" not in bare["request"]


def test_a_line_split_between_reads_is_still_edited():
    chunks = [[1, 'data: {"a":1}\n\ndata: {"a":2,"timi'], [2, 'ngs":{"prompt_ms":5}}\n\n']]

    assert recordings.without_timings({"chunks": chunks})["chunks"] == [
        [1, 'data: {"a":1}\n\n'],
        [2, 'data: {"a":2}\n\n'],
    ]


@pytest.mark.parametrize(
    ("name", "field", "per_second"),
    [
        ("vllm-steady", "time_to_first_token_ms", 1e3),
        ("llamacpp-steady", "prompt_ms", 1e3),
        ("ollama-steady", "prompt_eval_duration", 1e9),
    ],
)
def test_speed_scales_times_fields_and_truth_alike(name, field, per_second):
    call = recordings.load(name)[1]

    fast = recordings.faster(call, 4)

    [reported] = re.findall(rf'"{field}":([\d.]+)', body(fast))
    assert float(reported) / per_second == pytest.approx(call["truth"]["prefill"] / 4, abs=1e-4)
    assert fast["truth"]["prefill"] == call["truth"]["prefill"] / 4
    assert (fast["sent"], fast["chunks"][-1][0]) == (call["sent"] / 4, call["chunks"][-1][0] / 4)


@pytest.mark.parametrize("name", recordings.names(shapes=True))
def test_replay_gives_each_call_its_own_reply_and_never_early(name):
    calls, speed = recordings.load(name), 200

    with recordings.replay_server(calls, speed=speed) as url:
        responses = recordings.send_all(calls, url, speed=speed)

    for call, response in zip(calls, responses, strict=True):
        assert response.request.headers["x-tenant-id"] == call["tenant"]
        assert json.loads(response.request.content) == call["request"]
        assert (response.status_code, response.text) == (call["status"], body(recordings.faster(call, speed)))
        assert response.elapsed.total_seconds() >= call["chunks"][-1][0] / speed


def test_a_call_is_also_found_by_its_body():
    calls = recordings.load("llamacpp-shapes")

    with recordings.replay_server(calls, speed=1000) as url:
        found = httpx.post(url + calls[2]["path"], json=calls[2]["request"])
        missing = httpx.post(url + calls[2]["path"], json={})

    assert found.json()["id"] == json.loads(body(calls[2]))["id"]
    assert missing.status_code == 404


def test_a_fleet_traces_each_call_once_with_its_recorded_times(tmp_path):
    calls, path = recordings.load("rig/two-replicas")[:80], tmp_path / "traces.jsonl"

    truths = recordings.trace(calls, path, workers=3, replica_header=True)

    assert [truth.id for truth in truths.values()] == [call["id"] for call in calls]
    assert len({truth.attributes["prefilltap.sequence.id"] for truth in truths.values()}) == 3
    for span_id, truth in truths.items():
        assert path.read_text().count(f'"spanId": "{span_id}"') == 1
        assert truth.attributes["prefilltap.ttft"] == pytest.approx(truth.ttft, abs=1e-4)
        assert truth.attributes["prefilltap.source"] in ("estimated", "unknown")
        assert truth.attributes["prefilltap.replica"] == f"10.0.0.{truth.replica + 1}:8000"


def test_a_fleet_keeps_timings_and_samples_when_asked():
    truths = recordings.trace(recordings.load("rig/quiet")[:100], timings=True, sample=0.3)

    sampled = [truth.attributes for truth in truths.values() if truth.attributes]
    assert len(truths) == 100
    assert 15 < len(sampled) < 45
    assert {attributes["prefilltap.source"] for attributes in sampled} == {"server"}
