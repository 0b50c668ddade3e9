"""What a request asks for."""

from __future__ import annotations

from typing import Any, TypedDict

import msgspec

from .dialect import Dialect
from .dialects import Candidates
from .values import NOT_JSON, count, integer, loads, number, text

# In the order in which engines lay them out, so that a shared prefix of these is a shared prefix of tokens.
_PROMPT = (
    "tools",
    "toolConfig",
    "system",
    "systemInstruction",
    "instructions",
    "chat_history",
    "messages",
    "message",
    "contents",
    "input",
    "prompt",
    "inputs",
    "text",
    "input_ids",
    "input_prefix",
    "input_suffix",
    "inputText",
    "query",
    "documents",
    "texts",
    "content",
    "singleEmbeddingParams",
)
_NESTED_SETTINGS = (
    "generationConfig",
    "inferenceConfig",
    "textGenerationConfig",
    "options",
    "parameters",
    "sampling_params",
)
_STATE_ON_SERVER = frozenset({"previous_response_id", "conversation", "cachedContent"})
_MAX_TOKENS = (
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "maxOutputTokens",
    "max_new_tokens",
    "num_predict",
    "n_predict",
    "maxTokens",
    "maxTokenCount",
    "max_gen_len",
)
_SETTINGS = ("model", "input_type", "stream", "n", "temperature", "top_p", "seed", *_MAX_TOKENS)

# The prompt is skipped over, never decoded or copied.
_Body = TypedDict(  # type: ignore[misc]
    "_Body",
    dict.fromkeys(_PROMPT, msgspec.Raw)
    | dict.fromkeys((*_SETTINGS, *_NESTED_SETTINGS, *_STATE_ON_SERVER), Any),
    total=False,
)
_decode = msgspec.json.Decoder(_Body).decode


class Request(msgspec.Struct, gc=False):
    dialect: Dialect
    model: str | None
    stream: bool
    choices: int
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    size_bytes: int | None
    opaque: bool  # its size does not predict its tokens: it has media, or refers to state on the server


def read_request(candidates: Candidates, content: bytes | None) -> tuple[Request, list[memoryview]] | None:
    """Return the request and views of its prompt's JSON, or None if it is no LLM call.

    `content` is None for JSON that cannot be looked at, such as a streamed upload.
    """
    body = {} if content is None else _parse(content)
    if body is None:
        return None
    for dialect, from_path in candidates:
        if dialect.matches_body(body):
            return _describe(dialect, from_path, body, content)
    return None


def _parse(content: bytes) -> dict[str, Any] | None:
    try:
        return _decode(content)  # type: ignore[return-value]
    except NOT_JSON:
        body = loads(content)
        return body if type(body) is dict else None


def _describe(
    dialect: Dialect, from_path: dict[str, str | None], body: dict[str, Any], content: bytes | None
) -> tuple[Request, list[memoryview]]:
    prompt = [memoryview(part) for key in _PROMPT if type(part := body.get(key)) is msgspec.Raw]
    model = text(body.get("model")) or text(from_path.get("model"))
    stream = from_path.get("stream") or body.get("stream")
    stream = dialect.json_lines if stream is None else bool(stream) and dialect.generates

    settings = body
    for key in _NESTED_SETTINGS:
        if type(body.get(key)) is dict:
            settings = body[key] | body
    limits = (count(settings[key]) for key in _MAX_TOKENS if key in settings)

    opaque = stream and (
        not prompt
        or any(body[key] for key in _STATE_ON_SERVER.intersection(body))
        or bool(content and dialect.media and dialect.media.search(content))
    )
    request = Request(
        dialect=dialect,
        model=model,
        stream=stream,
        choices=count(settings.get("n") or settings.get("candidateCount")) or 1,
        max_tokens=next((limit for limit in limits if limit is not None), None),
        temperature=number(settings.get("temperature")),
        top_p=number(settings.get("top_p", settings.get("topP"))),
        seed=integer(settings.get("seed")),
        size_bytes=None if content is None else len(content),
        opaque=opaque,
    )
    return request, prompt
