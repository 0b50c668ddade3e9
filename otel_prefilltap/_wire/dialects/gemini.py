"""Gemini's generateContent, also on Vertex AI. Every chunk carries usage, so each is parsed in full."""

import re

from ..._types import Json
from ..dialect import Dialect
from ..reply import Output, Reply
from ..values import count, dig, objects

_OTHER_OUTPUT = ("functionCall", "toolCall", "executableCode", "inlineData")


def read_event(event: Json, reply: Reply) -> Output:
    if reply.id is None or reply.model is None:
        reply.identify(event.get("responseId"), event.get("modelVersion"))
    if type(usage := event.get("usageMetadata")) is dict:
        answer = count(usage.get("candidatesTokenCount"))
        thoughts = count(usage.get("thoughtsTokenCount"))
        reply.set_counts(
            input_tokens=usage.get("promptTokenCount"),
            cached_tokens=usage.get("cachedContentTokenCount"),
            reasoning_tokens=thoughts,
            output_tokens=(answer or 0) + (thoughts or 0) or answer,
        )
        if usage.get("toolUsePromptTokenCount"):  # a server-side search or fetch, maybe not in the stream
            reply.worked_unseen = True
    if blocked := dig(event, "promptFeedback", "blockReason"):
        reply.finish(blocked)
        reply.done = True

    output = Output.NONE
    for candidate in objects(event.get("candidates")):
        reason = candidate.get("finishReason")
        reply.finish(reason != "FINISH_REASON_UNSPECIFIED" and reason, candidate.get("index"))
        for part in objects(dig(candidate, "content", "parts")):
            if "codeExecutionResult" in part or "toolResponse" in part:
                reply.ran_tools = True
            if part.get("thought"):  # a summary, written after the thinking itself
                reply.reasoning_hinted = True
                output = max(output, Output.REASONING if part.get("text") else Output.NONE)
            elif part.get("text") or any(map(part.get, _OTHER_OUTPUT)):
                output = Output.ANSWER
    return output


GENERATE_CONTENT = Dialect(
    path=r"/(?P<model>[^/:]+):(?=(?P<stream>stream)?)",
    endings=("generateContent", "streamGenerateContent"),
    operation="generate_content",
    provider="gcp.gemini",
    read_event=read_event,
    media=re.compile(rb'"mime_?[tT]ype"|"file_?[dD]ata"'),
)
