"""Our recordings of vLLM, llama.cpp and Ollama, replayed on loopback."""

import pytest

from tests.support import recordings

from .harness import facts
from .reference import expect

LONGEST_CALL_SECONDS = 0.4


@pytest.mark.parametrize("name", recordings.names() + recordings.names(shapes=True))
def test_every_call_gives_the_engines_prefill_and_counts(tracer, name):
    calls = [call | {"sent": 0.0, "tenant": call["id"]} for call in recordings.load(name)]
    speed = max(call["chunks"][-1][0] for call in calls) / LONGEST_CALL_SECONDS
    with recordings.replay_server(calls, speed=speed) as url:
        recordings.send_all(calls, url)
    spans = {span["prefilltap.tenant"]: span for span in tracer.take()}

    assert spans.keys() == {call["id"] for call in calls}
    for call in calls:
        span, truth = spans[call["id"]], call["truth"]
        found = facts(span)
        assert found["outcome"] == ("ok" if call["status"] == 200 else "error"), call["id"]
        if "embed" in call["path"]:
            assert span["gen_ai.operation.name"] == "embeddings"
            assert call["status"] != 200 or found["input"] > 0
            continue
        if truth:
            prefill = truth["prefill"] / speed
            assert span["prefilltap.source"] == "server", call["id"]
            assert span["prefilltap.reported.prefill"] == pytest.approx(prefill, rel=0.01), call["id"]
            assert span["prefilltap.prefill.duration"] == pytest.approx(prefill, rel=0.01), call["id"]
            counts = {"input": "prompt_tokens", "cached": "cached_tokens", "output": "output_tokens"}
            expected = {fact: truth.get(key) for fact, key in counts.items()}
        else:
            said, _ = expect(call["path"], call["status"], "".join(text for _, text in call["chunks"]))
            expected = {fact: said.get(fact) for fact in ("input", "cached", "output", "chunks")}
        assert {fact: found.get(fact) for fact in expected} == expected, call["id"]
