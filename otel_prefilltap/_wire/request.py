"""What a request asks for."""

from collections.abc import Callable
from typing import Any, TypedDict

import msgspec

from .._types import Json
from .dialect import Dialect
from .dialects import Candidates
from .prompt import KIND_OF_MEMBER, Prompt
from .values import NOT_JSON, count, integer, loads, number, text

# These tell which API a body is for, and are never cached.
_OTHER_INPUTS = ("query", "documents", "texts", "content", "singleEmbeddingParams")
_NESTED_SETTINGS = (
    "generationConfig",
    "inferenceConfig",
    "textGenerationConfig",
    "options",
    "parameters",
    "sampling_params",
)
_STATE_ON_SERVER = ("previous_response_id", "conversation", "cachedContent")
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
# Each setting's field of `Request`, and how it is read. Of two names for one field, the later counts.
_SETTINGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **dict.fromkeys(reversed(_MAX_TOKENS), ("max_tokens", count)),
    **dict.fromkeys(("candidateCount", "n"), ("choices", lambda value: count(value) or None)),
    **dict.fromkeys(("topP", "top_p"), ("top_p", number)),
    "temperature": ("temperature", number),
    "seed": ("seed", integer),
}
_OTHER_MEMBERS = ("model", "input_type", "cache_control", "stream")

# The prompt is skipped over, never decoded or copied.
_Body = TypedDict(  # type: ignore[misc]
    "_Body",
    dict.fromkeys((*KIND_OF_MEMBER, *_OTHER_INPUTS), msgspec.Raw)
    | dict.fromkeys((*_SETTINGS, *_OTHER_MEMBERS, *_NESTED_SETTINGS, *_STATE_ON_SERVER), Any),
    total=False,
)
_decode = msgspec.json.Decoder(_Body).decode


class Request(msgspec.Struct, gc=False):
    dialect: Dialect
    model: str | None
    stream: bool
    size_bytes: int | None
    opaque: bool  # its size does not predict its tokens: it has media, or refers to state on the server
    needs_marker: bool  # in its prompt, for any of that to be cached
    choices: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None


def read_request(candidates: Candidates, content: bytes | None) -> tuple[Request, Prompt] | None:
    """Return the request and its prompt, or None if it is no LLM call.

    `content` is None for JSON that cannot be looked at, such as a streamed upload.
    """
    try:
        body: Any = {} if content is None else _decode(content)
    except NOT_JSON:
        body = loads(content or b"")
    if type(body) is not dict:
        return None
    for dialect, from_path in candidates:
        if dialect.matches_body(body):
            return _describe(dialect, from_path, body, content)
    return None


def _describe(
    dialect: Dialect, from_path: dict[str, str | None], body: Json, content: bytes | None
) -> tuple[Request, Prompt]:
    prompt = {key: body[key] for key in KIND_OF_MEMBER if type(body.get(key)) is msgspec.Raw}
    model = text(body.get("model")) or text(from_path.get("model"))
    stream = from_path.get("stream") or body.get("stream")
    stream = dialect.json_lines if stream is None else bool(stream) and dialect.generates

    settings = body
    for key in _NESTED_SETTINGS:
        if type(body.get(key)) is dict:
            settings = body[key] | body
    opaque = (
        not (prompt and dialect.generates)
        or any(map(body.get, _STATE_ON_SERVER))
        or bool(content and dialect.media and dialect.media.search(content))
    )
    needs_marker = dialect.provider in ("anthropic", "aws.bedrock") and "cache_control" not in body
    request = Request(dialect, model, stream, None if content is None else len(content), opaque, needs_marker)
    for key, (field, read) in _SETTINGS.items():
        if key in settings and (value := read(settings[key])) is not None:
            setattr(request, field, value)
    return request, prompt
