"""llama.cpp's own API."""

import re
from typing import Any

from ..._types import Json
from ..dialect import Dialect, Text, plain_event
from ..reply import Output, Reply
from ..values import count, dig


def read_event(event: Json, reply: Reply) -> Output:
    if event.get("stop"):
        reply.identify(None, event.get("model"))
        reply.finish(event.get("stop_type") or "stop", event.get("index"))
        read_counts(event.get("timings"), reply)
        reply.set_counts(input_tokens=event.get("tokens_evaluated"))
        reply.set_choice_tokens(event.get("index"), event.get("tokens_predicted"))
    return Output.ANSWER if event.get("content") else Output.NONE


def read_counts(timings: Any, reply: Reply) -> None:
    """`timings` holds the token counts of a stream that did not ask for usage."""
    computed = count(dig(timings, "prompt_n"))
    cached = count(dig(timings, "cache_n"))
    if computed is not None:
        reply.set_counts(
            input_tokens=computed + (cached or 0),
            cached_tokens=cached,
            output_tokens=dig(timings, "predicted_n"),
        )


COMPLETION = Dialect(
    path="/",
    endings=("completion", "infill"),
    operation="text_completion",
    provider="llama.cpp",
    read_event=read_event,
    plain=lambda: [(Output.ANSWER, plain_event(content=Text))],
    ends_with_flag=True,
    matches_body=lambda body: "prompt" in body or "input_prefix" in body,
    media=re.compile(rb'"(?:multimodal|image)_data"'),
    engine="llama.cpp",
)
