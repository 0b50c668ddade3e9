import asyncio
import subprocess
import sys

import httpx
import openai
import pytest

from otel_prefilltap._demo.simulator import MODEL, Settings, simulated_server
from otel_prefilltap._demo.simulator.engine import Engine, Generation

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK on text completions

USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def client():
    with simulated_server(step_s=0.001, context_tokens=100) as base_url:
        yield connect(base_url)


def connect(base_url):
    return openai.OpenAI(base_url=base_url, api_key="key", max_retries=0, timeout=30)


def chat(client, words=3, model=MODEL, **options):
    messages = [{"role": "user", "content": "word " * words}]
    return client.chat.completions.create(model=model, messages=messages, **options)


def test_chat_stream_is_a_role_then_a_chunk_per_token_then_usage(client):
    role, *tokens, last = chat(client, words=7, max_tokens=4, **USAGE)

    assert (role.choices[0].delta.role, role.choices[0].delta.content) == ("assistant", "")
    assert "".join(chunk.choices[0].delta.content for chunk in tokens) == "This reply is simulated, "
    assert [chunk.choices[0].finish_reason for chunk in tokens] == [None, None, None, "length"]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (7, 4)


def test_stream_has_no_usage_or_metrics_unless_asked(client):
    chunks = list(client.completions.create(model=MODEL, prompt="Hi", max_tokens=2, stream=True))

    assert [chunk.choices[0].text for chunk in chunks] == ["This ", "reply "]
    assert not any(chunk.usage or "metrics" in chunk.model_extra for chunk in chunks)


def test_whole_replies(client):
    assert chat(client, max_completion_tokens=2).choices[0].message.content == "This reply "
    assert client.completions.create(model=MODEL, prompt="Hi", max_tokens=1).choices[0].text == "This "


def test_metrics_can_be_switched_off(client):
    with simulated_server(step_s=0, report_metrics=False) as base_url:
        assert "metrics" not in chat(connect(base_url)).model_extra
    assert "metrics" in chat(client).model_extra


def test_lists_its_model(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, 100)]


def test_refusals(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 100"):
        chat(client, words=99, max_tokens=2, stream=True)
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        chat(client, max_tokens=0)
    with pytest.raises(openai.NotFoundError, match="`other`"):
        chat(client, model="other")


def test_long_prompt_costs_prefill_and_stalls_a_running_stream():
    async def run():
        engine = Engine(Settings(step_s=0.001, prefill_s_per_token=0.001))
        short, long = Generation(1, 500), Generation(100, 1)
        with engine.running(short):
            await short.tokens.acquire()
            with engine.running(long):
                for _ in range(499):
                    await short.tokens.acquire()
        return short.job, long.job

    short, long = asyncio.run(run())

    assert long.first_token_at - long.started_at >= 0.1
    assert short.ended_at - short.first_token_at >= 0.499 + 0.099


def test_call_waits_for_a_slot_until_its_holder_hangs_up():
    with simulated_server(slots=1, step_s=0.01) as base_url:
        client = connect(base_url)
        holder = chat(client, max_tokens=8000, stream=True)
        next(holder)
        waiter = chat(client, max_tokens=1, **USAGE)
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{base_url}/completions", json={"model": MODEL, "max_tokens": 8000}, timeout=0.2)
        holder.close()

        assert list(waiter)[-1].metrics["queue_time_ms"] >= 200
        assert chat(client, max_tokens=1).usage.completion_tokens == 1  # the call that timed out took no slot


def test_the_command_serves_replicas_in_turn_at_the_given_speed():
    options = ["--port", "0", "--replicas", "2", "--speed", "0.25", "--slots", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "otel_prefilltap", "simulate", *options], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            client = connect(process.stdout.readline().split()[-1]).with_raw_response
            replies = [chat(client, max_tokens=3) for _ in range(3)]
        finally:
            process.terminate()

    assert [each.headers["x-upstream-addr"] for each in replies] == ["replica-1", "replica-2", "replica-1"]
    assert replies[0].parse().metrics["generation_time_ms"] >= 2 * 40 - 0.01
