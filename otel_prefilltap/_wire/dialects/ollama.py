"""Ollama's own API."""

import re
from dataclasses import replace

from ..._types import Json
from ..dialect import Absent, Blank, Dialect, Text, plain_event, shape
from ..reply import Output, Reply


def read_event(event: Json, reply: Reply) -> Output:
    reply.identify(None, event.get("model"))
    if event.get("done"):
        reply.done = True
        reply.finish(event.get("done_reason"))
        reply.set_counts(
            input_tokens=event.get("prompt_eval_count"),
            cached_tokens=event.get("prompt_eval_cached_count"),
            output_tokens=event.get("eval_count"),
        )
    message = event["message"] if type(event.get("message")) is dict else event
    if message.get("content") or message.get("response") or message.get("tool_calls"):
        return Output.ANSWER
    if message.get("thinking"):
        reply.reasoning_streamed = True
        return Output.REASONING
    return Output.NONE


CHAT = Dialect(
    path="/api/",
    endings=("chat",),
    operation="chat",
    provider="ollama",
    read_event=read_event,
    plain=lambda: [
        (Output.ANSWER, plain_event(message=shape(content=Text))),
        (Output.REASONING, plain_event(message=shape(thinking=Text, content=Blank, tool_calls=Absent))),
    ],
    ends_with_flag=True,
    matches_body=lambda body: "model" in body,
    media=re.compile(rb'"images":\s*\[\s*"|"context":\s*\[\s*\d'),
    engine="ollama",
    json_lines=True,
)
GENERATE = replace(
    CHAT,
    endings=("generate",),
    operation="text_completion",
    plain=lambda: [
        (Output.ANSWER, plain_event(response=Text)),
        (Output.REASONING, plain_event(thinking=Text, response=Blank)),
    ],
)
