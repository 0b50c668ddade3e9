"""Embeddings and rerank. They generate no text, but take an engine's time from the calls that do."""

from dataclasses import replace
from typing import Any, TypedDict

import msgspec

from ..._types import Json
from ..dialect import AZURE_DEPLOYMENT, Dialect
from ..fields import BODY_ROOTS
from ..reply import Output, Reply
from ..values import NOT_JSON, count, dig, objects

_TOKEN_COUNTS = (
    ("usage", "prompt_tokens"),
    ("usage", "total_tokens"),  # Jina and Voyage
    ("prompt_eval_count",),  # Ollama
    ("meta", "tokens", "input_tokens"),  # Cohere
    ("meta", "billed_units", "input_tokens"),
    ("usageMetadata", "promptTokenCount"),  # Gemini
    ("inputTextTokenCount",),  # Titan
)


class _Embedding(TypedDict, total=False):
    statistics: Any


class _Prediction(TypedDict, total=False):
    embeddings: _Embedding


# msgspec skips every member that is not named here, so no vector is ever decoded.
_Summary = TypedDict(  # type: ignore[misc]
    "_Summary",
    dict.fromkeys(("id", "model", "error", *(path[0] for path in _TOKEN_COUNTS), *BODY_ROOTS), Any)
    | {"predictions": list[_Prediction]},
    total=False,
)
_decode = msgspec.json.Decoder(_Summary | list[msgspec.Raw]).decode


def read_summary(body: bytes) -> Json | None:
    try:
        summary = _decode(body)
    except NOT_JSON:  # complete all the same, if only a NaN in a vector is to blame
        return {} if b"NaN" in body and body.rstrip().endswith((b"}", b"]")) else None
    return {} if isinstance(summary, list) else dict(summary)


def read_event(summary: Json, reply: Reply) -> Output:
    reply.identify(summary.get("id"), summary.get("model"))
    totals = [count(dig(summary, *path)) for path in _TOKEN_COUNTS]
    predictions = objects(summary.get("predictions"))  # Vertex AI counts each text apart
    totals.append(
        sum(count(dig(each, "embeddings", "statistics", "token_count")) or 0 for each in predictions)
    )
    reply.set_counts(input_tokens=next(filter(None, totals), None))
    return Output.NONE


OPENAI = Dialect(
    path=AZURE_DEPLOYMENT + "/",
    endings=("embeddings",),
    operation="embeddings",
    provider="openai",
    read_event=read_event,
    read_document=read_summary,
    matches_body=lambda body: "input" in body or {"model", "messages"} <= body.keys(),
    generates=False,
)
OLLAMA = replace(
    OPENAI,
    path="/api/",
    endings=("embed", "embeddings"),
    provider="ollama",
    matches_body=lambda body: "model" in body and ("input" in body or "prompt" in body),
    engine="ollama",
)
LLAMACPP = replace(
    OPENAI,
    endings=("embedding", "embeddings"),
    provider="llama.cpp",
    matches_body=lambda body: "content" in body or "input" in body,
)
COHERE = replace(
    OPENAI,
    endings=("embed",),
    provider="cohere",
    matches_body=lambda body: "model" in body and ("texts" in body or "inputs" in body),
)
TEI = replace(COHERE, provider="tei", matches_body=lambda body: "inputs" in body)
GEMINI = replace(
    OPENAI,
    path="/(?P<model>[^/:]+):",
    endings=("embedContent", "batchEmbedContents"),
    provider="gcp.gemini",
    matches_body=lambda body: True,
)
VERTEX = replace(GEMINI, path="/models/(?P<model>[^/:]*embedding[^/:]*):", endings=("predict",))
RERANK = replace(
    OPENAI,
    endings=("rerank", "reranking"),
    operation="rerank",
    provider="cohere",  # whose API the others follow
    matches_body=lambda body: "query" in body and ("documents" in body or "texts" in body),
)
