"""Embeddings and rerank calls: named, counted, and never decoded."""

import tracemalloc

import ollama
import openai
import pytest
from google import genai

from otel_prefilltap._wire.dialects import dialects_for
from otel_prefilltap._wire.reader import ReplyReader
from otel_prefilltap._wire.request import read_request
from tests.support import server

from .harness import document, facts

VECTOR = [0.25, -0.5]
ASK = {"model": "m", "input": ["Hi"]}
RANK = {"model": "m", "query": "Hi", "documents": ["a"]}
OPENAI = {"data": [{"embedding": VECTOR}], "model": "m", "usage": {"prompt_tokens": 11, "total_tokens": 11}}
OLLAMA = {"model": "m", "embeddings": [VECTOR], "prompt_eval_count": 11}
GEMINI = {"embeddings": [{"values": VECTOR}], "usageMetadata": {"promptTokenCount": 11}}
COHERE = {"embeddings": {"float": [VECTOR]}, "meta": {"billed_units": {"input_tokens": 11}}}
VERTEX = {
    "predictions": [{"embeddings": {"values": VECTOR, "statistics": {"token_count": n}}} for n in (5, 6)]
}
RANKED = {"results": [{"index": 0, "relevance_score": 0.5, "document": {"text": "a"}}]}
TEI_HEADERS = {"x-compute-type": "gpu+optimized", "x-compute-tokens": "11"}
# (operation, path, request, reply, headers)
CASES = {
    "openai": ("embeddings", "/v1/embeddings", ASK, OPENAI, {}),
    "azure": ("embeddings", "/openai/deployments/m/embeddings", {"input": "Hi"}, OPENAI, {}),
    "ollama": ("embeddings", "/api/embed", ASK, OLLAMA, {}),
    "cohere": ("embeddings", "/v2/embed", {"model": "m", "texts": ["Hi"]}, COHERE, {}),
    "tei": ("embeddings", "/embed", {"inputs": ["Hi"]}, [VECTOR], TEI_HEADERS),
    "gemini": ("embeddings", "/v1beta/models/m:batchEmbedContents", {"requests": []}, GEMINI, {}),
    "vertex": ("embeddings", "/publishers/google/models/text-embedding-005:predict", {}, VERTEX, {}),
    "titan": (
        "embeddings",
        "/model/amazon.titan-embed-text-v2%3A0/invoke",
        {"inputText": "Hi"},
        {"embedding": VECTOR, "inputTextTokenCount": 11},
        {},
    ),
    "vllm rerank": ("rerank", "/v1/rerank", RANK, RANKED | {"usage": {"total_tokens": 11}}, {}),
    "tei rerank": ("rerank", "/rerank", {"query": "Hi", "texts": ["a"]}, [{"score": 0.5}], TEI_HEADERS),
    "bedrock rerank": (
        "rerank",
        "/model/cohere.rerank-v3-5:0/invoke",
        RANK,
        RANKED,
        {"x-amzn-bedrock-input-token-count": "11"},
    ),
}


@pytest.mark.parametrize(("operation", "path", "ask", "reply", "headers"), CASES.values(), ids=CASES)
def test_call_has_its_operation_and_tokens_and_no_first_token(tracer, operation, path, ask, reply, headers):
    span = tracer.call([document(reply)], path, ask | {"stream": True}, headers=headers)

    assert (span["gen_ai.operation.name"], facts(span)) == (operation, {"outcome": "ok", "input": 11})
    assert "prefilltap.server.duration" in span
    assert not {"prefilltap.ttft", "gen_ai.request.stream"} & span.keys()


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        (lambda url: openai.OpenAI(base_url=url, api_key="key").embeddings.create(**ASK), OPENAI),
        (lambda url: ollama.Client(url).embed(**ASK), OLLAMA),
        (
            lambda url: (
                client := genai.Client(vertexai=False, api_key="key", http_options={"base_url": url}),
                client.models.embed_content(model="m", contents="Hi"),
            ),
            GEMINI,
        ),
    ],
    ids=["openai", "ollama", "google-genai"],
)
def test_real_sdks(tracer, call, reply):
    with server.serve(server.document(reply)) as running:
        call(running.url)

    [span] = tracer.take()
    assert (span["gen_ai.operation.name"], span["gen_ai.request.model"]) == ("embeddings", "m")
    assert facts(span) == {"outcome": "ok", "input": 11}


@pytest.mark.parametrize(
    ("body", "outcome"),
    [(document(OPENAI)[:-9], "truncated"), (b'{"data": [{"embedding": [NaN]}]}', "ok")],
    ids=["cut", "NaN"],
)
def test_reply_that_is_not_strict_json(tracer, body, outcome):
    assert tracer.call([body], "/v1/embeddings", ASK)["prefilltap.outcome"] == outcome


@pytest.mark.parametrize("length", [1_000, 100_000])
def test_vectors_are_never_decoded(length):
    body = document(OPENAI | {"data": [{"embedding": [0.5] * length}]})
    reader = ReplyReader(read_request(dialects_for("/v1/embeddings"), document(ASK))[0])
    reader.read(body)
    tracemalloc.start()
    reader.end()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert reader.reply.input_tokens == 11
    assert peak < len(body) + 4096  # a copy of the bytes at most, where floats would take six times as much
