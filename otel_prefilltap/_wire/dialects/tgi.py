"""Text Generation Inference's own API."""

import re

from ..._types import Json
from ..dialect import Absent, Dialect, Text, plain_event, shape
from ..reply import Output, Reply
from ..values import dig


def read_event(event: Json, reply: Reply) -> Output:
    if event.get("error"):
        reply.fail(event)  # `error_type` is beside `error`, not inside it
    if event.get("generated_text") is not None:
        reply.done = True
        details = event.get("details")
        reply.finish(dig(details, "finish_reason"))
        reply.set_counts(
            input_tokens=dig(details, "input_length"),
            output_tokens=dig(details, "generated_tokens") or event.get("index"),
        )
    return Output.ANSWER if dig(event, "token", "text") else Output.NONE


GENERATE = Dialect(
    path="/(?=(?P<stream>generate_stream)?)",
    endings=("generate", "generate_stream"),
    operation="text_completion",
    provider="tgi",
    read_event=read_event,
    plain=lambda: [(Output.ANSWER, plain_event(token=shape(text=Text), generated_text=Absent))],
    matches_body=lambda body: "inputs" in body,
    media=re.compile(rb"!\[\]\("),
    engine="tgi",
)
