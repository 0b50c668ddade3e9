"""`instrument()` and the openai SDK against SGLang's own server. `make bench-engines` runs this."""

import asyncio
import random

import httpx
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from benchmarks.rig.servers import replica
from benchmarks.rig.workload import MODEL, WORDS
from otel_prefilltap import _names as names
from otel_prefilltap import instrument, uninstrument

STEP_S = 0.007  # of the 8b pace, for one stream


@pytest.fixture(scope="module", params=[1, 4], ids="{}-tokens-a-chunk".format)
def url(request):
    with replica("8b", "--stream-interval", str(request.param), engine="sglang") as server:
        yield server.url


@pytest.fixture
def last_call():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(tracer_provider=provider)
    yield lambda: [it.attributes for it in exporter.get_finished_spans() if names.OUTCOME in it.attributes][
        -1
    ]
    uninstrument()


def request(prompt_tokens=300, **fields):
    prompt = " ".join(random.Random().choices(WORDS, k=prompt_tokens))
    usual = {"model": MODEL, "max_tokens": 60, "stream": True, "extra_body": {"ignore_eos": True}}
    return usual | {"messages": [{"role": "user", "content": prompt}]} | fields


def chat(url, fields):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).chat.completions.create(
        **fields
    )


def test_counts_cached_tokens_and_pace_are_the_servers(url, last_call):
    fields = request(stream_options={"include_usage": True})
    for is_cached in False, True:
        *_, last = chat(url, fields)
        span = last_call()

        assert (span[names.OUTCOME], span[names.RESPONSE_ID]) == (names.OK, last.id)
        assert (span[names.INPUT_TOKENS], span[names.OUTPUT_TOKENS]) == (last.usage.prompt_tokens, 60)
        assert (span.get(names.CACHED_TOKENS, 0) > 300) == is_cached
        assert span[names.TPOT] == pytest.approx(STEP_S, rel=0.2)
        assert not span.get(names.BUFFERED)


def test_without_usage_no_count_is_made_up(url, last_call):
    async def read():
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused")
        return [chunk async for chunk in await client.chat.completions.create(**request())]

    chunks = asyncio.run(read())
    span = last_call()

    assert span[names.CHUNKS] == sum(bool(chunk.choices[0].delta.content) for chunk in chunks)
    assert names.OUTPUT_TOKENS not in span and names.TPOT not in span


def test_a_reply_that_is_not_streamed_has_its_counts(url, last_call):
    reply = chat(url, request(stream=False))

    assert last_call()[names.OUTPUT_TOKENS] == reply.usage.completion_tokens == 60


@pytest.mark.parametrize("stream", [True, False])
def test_a_prompt_that_is_too_long_is_an_error(url, last_call, stream):
    with pytest.raises(openai.APIError):
        list(chat(url, request(40_000, stream=stream)))

    assert (last_call()[names.OUTCOME], last_call()[names.ERROR_TYPE]) == (names.ERROR, "400")


def test_a_stream_that_the_server_aborts_is_an_error(url, last_call):
    stream = chat(url, request(max_tokens=3000))
    httpx.post(f"{url}/abort_request", json={"rid": next(stream).id}).raise_for_status()
    try:
        assert [chunk.choices[0].finish_reason for chunk in stream if chunk.choices][-1] == "abort"
    except openai.APIError as error:
        assert "abort" in str(error).lower()

    assert last_call()[names.OUTCOME] == names.ERROR


def test_its_own_api_names_the_engine(url, last_call):
    body = {"text": "the sea", "stream": True, "sampling_params": {"max_new_tokens": 20, "ignore_eos": True}}
    httpx.post(f"{url}/generate", json=body).raise_for_status()

    assert (last_call()[names.ENGINE], last_call()[names.OUTPUT_TOKENS]) == ("sglang", 20)
