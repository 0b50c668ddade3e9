"""Anthropic's Messages API, also on Vertex AI."""

from typing import Any, Literal

from ..._types import Json
from ..dialect import Dialect, Text, plain_event, shape
from ..reply import Output, Reply
from ..values import code, count, dig

_MISS_REASON = ("diagnostics", "cache_miss_reason", "type")


def read_event(event: Json, reply: Reply) -> Output:
    kind = event.get("type")
    if kind == "content_block_delta":
        delta = event.get("delta")
        if dig(delta, "thinking"):
            reply.reasoning_streamed = True
            return Output.REASONING
        # Even an empty piece of a tool's input says that the model has written the tool's name.
        if dig(delta, "text") or dig(delta, "partial_json") is not None:
            return Output.ANSWER
    elif kind == "content_block_start":
        return _read_block(event.get("content_block"), reply)
    elif kind == "message_stop":
        reply.done = True
    else:  # message_start, message_delta, or a whole message
        message = event.get("message", event)
        reply.identify(dig(message, "id"), dig(message, "model"))
        reply.finish(event.get("stop_reason") or dig(event, "delta", "stop_reason"))
        reply.cache_miss_reason = reply.cache_miss_reason or code(dig(message, *_MISS_REASON))
        _read_input(dig(message, "usage"), reply)
        # The output count inside message_start is a placeholder, which a stream cut short would be left with.
        reply.set_counts(
            output_tokens=dig(event, "usage", "output_tokens"),
            reasoning_tokens=dig(event, "usage", "output_tokens_details", "thinking_tokens"),
        )
    return Output.NONE


def _read_block(block: Any, reply: Reply) -> Output:
    kind = dig(block, "type")
    if kind in ("thinking", "redacted_thinking"):
        reply.reasoning_hinted = True
    elif kind == "compaction":  # the server first writes a summary of the conversation
        reply.worked_unseen = True
    elif type(kind) is str and kind.endswith("_tool_result"):
        reply.ran_tools = True
    # A block that comes whole has no delta.
    return Output.ANSWER if dig(block, "text") or dig(block, "input") else Output.NONE


def _read_input(usage: Any, reply: Reply) -> None:
    uncached = count(dig(usage, "input_tokens"))
    cached = dig(usage, "cache_read_input_tokens")
    written = dig(usage, "cache_creation_input_tokens")
    if uncached or cached or written:  # gateways fill in zeros for what they do not know yet
        reply.set_input(uncached, cached, written)


def _plain() -> list[tuple[Output, Any]]:
    kind = Literal["content_block_delta"]
    return [
        (Output.ANSWER, plain_event(type=kind, delta=shape(text=Text))),
        (Output.REASONING, plain_event(type=kind, delta=shape(thinking=Text))),
        (Output.ANSWER, plain_event(type=kind, delta=shape(partial_json=str))),
    ]


MESSAGES = Dialect(
    path=r"(?:/publishers/anthropic/models/(?!count-tokens)(?P<model>[^/:]+):|/)",
    endings=("messages", "rawPredict", "streamRawPredict"),
    operation="chat",
    provider="anthropic",
    read_event=read_event,
    plain=_plain,
    matches_body=lambda body: "messages" in body and ("model" in body or "max_tokens" in body),
)
