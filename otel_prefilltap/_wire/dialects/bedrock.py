"""Amazon Bedrock: Converse, and InvokeModel, which passes on each model family's own format."""

import re
from dataclasses import replace
from typing import Any

from ..._types import Json
from ..dialect import TYPED_MEDIA, Dialect
from ..fields import read_body_fields
from ..reply import Output, Reply
from ..values import dig, objects
from . import anthropic, embeddings, openai_chat

# Where Titan, Llama, Cohere, Mistral and Claude's text completions put their text, and why they stopped.
_TEXT_KEYS = ("outputText", "generation", "text", "completion")
_REASON_KEYS = ("completionReason", "stop_reason", "finish_reason")
_EMBEDDED = frozenset({"inputText", "texts", "input_type", "singleEmbeddingParams"})  # Titan, Cohere, Nova
_CHOICE_LISTS = ("results", "generations", "outputs", "choices")


def read_converse_event(event: Json, reply: Reply) -> Output:
    if block := event.get("contentBlockDelta"):
        return _read_delta(dig(block, "delta"), reply)
    if start := dig(event, "contentBlockStart", "start"):
        reply.ran_tools = reply.ran_tools or dig(start, "toolResult") is not None
        return Output.ANSWER if dig(start, "toolUse") else Output.NONE  # the model wrote the tool's name
    reply.finish(event.get("stopReason") or dig(event, "messageStop", "stopReason"))
    if type(metadata := event.get("metadata")) is dict:  # a stream's last event
        reply.done = True
        read_body_fields(metadata, reply)
    if usage := event.get("usage") or dig(metadata, "usage"):
        _read_counts(dig(usage, "inputTokens"), dig(usage, "outputTokens"), usage, reply)
    return Output.NONE


def _read_delta(delta: Any, reply: Reply) -> Output:
    if dig(delta, "text") or dig(delta, "toolUse", "input") or dig(delta, "image"):
        return Output.ANSWER
    if dig(delta, "reasoningContent", "text"):
        reply.reasoning_streamed = True
        return Output.REASONING
    if dig(delta, "reasoningContent"):  # a signature, or encrypted reasoning
        reply.reasoning_hinted = True
    return Output.NONE


def _read_counts(uncached: Any, output_tokens: Any, usage: Any, reply: Reply) -> None:
    """Converse and Nova name the cached tokens differently."""
    cached, written = (
        dig(usage, f"cache{use}InputTokens") or dig(usage, f"cache{use}InputTokenCount")
        for use in ("Read", "Write")
    )
    reply.set_input(uncached, cached, written)
    reply.set_counts(output_tokens=output_tokens)


def read_invoke_event(event: Json, reply: Reply) -> Output:
    """A model id can be an opaque ARN, so the family is told from each event's keys."""
    if "type" in event and "completion" not in event:
        output = anthropic.read_event(event, reply)
    elif "choices" in event:  # OpenAI's shape, though Mistral streams a `message` and not a `delta`
        output = openai_chat.read_event(event, reply) or _read_text_event(event, reply)
    else:  # Nova's events are Converse's
        output = read_converse_event(event, reply) or _read_text_event(event, reply)
    if metrics := event.get("amazon-bedrock-invocationMetrics"):  # on a stream's last event
        reply.done = True
        if reply.input_tokens is None:  # the model's own counts say more, so they come first
            _read_counts(dig(metrics, "inputTokenCount"), dig(metrics, "outputTokenCount"), metrics, reply)
        elif reply.output_tokens is None:
            reply.set_counts(output_tokens=dig(metrics, "outputTokenCount"))
    return output


def _read_text_event(event: Json, reply: Reply) -> Output:
    output = Output.NONE
    choices = [choice for key in _CHOICE_LISTS for choice in objects(event.get(key))]
    for index, choice in enumerate(choices or [event]):
        reply.finish(next(filter(None, map(choice.get, _REASON_KEYS)), None), choice.get("index", index))
        if any(map(choice.get, _TEXT_KEYS)) or dig(choice, "message", "content"):
            output = Output.ANSWER
    return output


def _path(model: str, stream_ending: str) -> str:
    return f"/model/(?P<model>{model})/(?=(?P<stream>{stream_ending}/?$)|[a-z]+/?$)"


CONVERSE = Dialect(
    path=_path(".+", "converse-stream"),
    endings=("converse", "converse-stream"),
    operation="chat",
    provider="aws.bedrock",
    read_event=read_converse_event,
    media=re.compile(rb'"(?:image|document|video|audio)":\s*\{|' + TYPED_MEDIA.pattern),
    aws_frames=True,
)
INVOKE_CHAT = replace(
    CONVERSE,
    path=_path(".+", "invoke-with-response-stream"),
    endings=("invoke", "invoke-with-response-stream"),
    read_event=read_invoke_event,
    matches_body=lambda body: "messages" in body or "message" in body,
)
INVOKE_COMPLETION = replace(
    INVOKE_CHAT,
    path=_path(r"(?!.*stability\.).+", "invoke-with-response-stream"),  # its image models take a prompt too
    operation="text_completion",
    matches_body=lambda body: "prompt" in body or "inputText" in body,
)
# An inference profile's ARN does not name its model, so these go by the body too.
INVOKE_EMBEDDINGS = replace(
    embeddings.OPENAI,
    path="/model/(?P<model>.*embed.*)/",
    endings=("invoke",),
    provider="aws.bedrock",
    matches_body=lambda body: True,
)
INVOKE_ARN_EMBEDDINGS = replace(
    INVOKE_EMBEDDINGS,
    path="/model/(?P<model>arn:(?!.*titan-t).*)/",  # unless it does name one of Titan's text models
    matches_body=lambda body: not _EMBEDDED.isdisjoint(body) and "textGenerationConfig" not in body,
)
INVOKE_RERANK = replace(
    INVOKE_EMBEDDINGS,
    path="/model/(?P<model>.+)/",
    operation="rerank",
    matches_body=embeddings.RERANK.matches_body,
)
