"""SGLang's own API. Each of its chunks carries counts, so none is plain."""

import re

from ..._types import Json
from ..dialect import Dialect
from ..reply import Output, Reply
from ..values import dig


def read_event(event: Json, reply: Reply) -> Output:
    meta = event.get("meta_info")
    reply.identify(dig(meta, "id"), None)
    reply.set_counts(
        input_tokens=dig(meta, "prompt_tokens"),
        cached_tokens=dig(meta, "cached_tokens"),
        reasoning_tokens=dig(meta, "reasoning_tokens"),
    )
    reply.reasoning_streamed = True  # this API returns the raw text
    reason = dig(meta, "finish_reason", "type")
    reply.finish(reason, event.get("index"))
    if reason in ("abort", "server_interrupted"):
        reply.fail({"code": reason})
    # The text is cumulative, so only the count tells whether a chunk adds to it.
    is_new = reply.set_choice_tokens(event.get("index"), dig(meta, "completion_tokens"))
    return Output.ANSWER if is_new and (event.get("text") or event.get("output_ids")) else Output.NONE


GENERATE = Dialect(
    path="/",
    endings=("generate",),
    operation="text_completion",
    provider="sglang",
    read_event=read_event,
    matches_body=lambda body: (
        "sampling_params" in body or "input_ids" in body or {"text", "stream"} <= body.keys()
    ),
    media=re.compile(rb'"(?:image|audio|video)_data"'),
    engine="sglang",
)
