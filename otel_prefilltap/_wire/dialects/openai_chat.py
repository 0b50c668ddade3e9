"""OpenAI's chat and text completions, and the many servers that follow them."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from ..._types import Json
from ..dialect import AZURE_DEPLOYMENT, Absent, Blank, Dialect, Text, plain_event, shape
from ..fields import read_body_fields
from ..reply import Output, Reply
from ..values import code, count, dig, objects, text
from . import llamacpp

_FAILED = ("error", "abort", "aborted", "server_interrupted", "insufficient_system_resource")
# Fast paths: most events have no extensions, only text in their delta, and only counts in their usage.
_EXTENSIONS = frozenset({"system_fingerprint", "prompt_token_ids", "x_groq", "timings", "sglext", "nvext"})
_TEXT_ONLY = frozenset({"role", "content"})
_COUNTS_ONLY = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_WHOLE = ("chat.completion", "text_completion")
_FINGERPRINTS = {
    "vllm": re.compile(r"vllm\b"),
    "ollama": re.compile(r"fp_ollama$"),
    "llama.cpp": re.compile(r"b\d+-[0-9a-f]{7,12}$"),
    "tgi": re.compile(r"\d+\.\d+\.\d+(-\w+)?-(native|sha-[0-9a-f]+)"),
}


def read_event(event: Json, reply: Reply) -> Output:
    if reply.id is None or reply.model is None:
        reply.identify(event.get("id"), event.get("model"))
    if not _EXTENSIONS.isdisjoint(event):
        _read_extensions(event, reply)
    if type(usage := event.get("usage")) is dict:
        _read_usage(usage, reply)
    if event.get("object") == "error":
        reply.fail(event)

    choices = event.get("choices")
    if type(choices) is not list:
        if "stop" in event:  # llama.cpp serves its own API at /completions too
            return llamacpp.read_event(event, reply)
        return Output.ANSWER if event.get("value") else Output.NONE  # Writer's streams
    output = Output.NONE
    for choice in choices:
        if type(choice) is dict and (found := _read_choice(choice, reply)) > output:
            output = found
    return output


def _read_extensions(event: Json, reply: Reply) -> None:
    if reply.engine is None:
        reply.engine = _engine(event)
    if groq := event.get("x_groq"):
        if error := dig(groq, "error"):
            reply.fail(error)
        if not event.get("usage"):  # beside the usual one, Groq's holds only figures of its hardware
            event["usage"] = dig(groq, "usage")
    if type(worker := dig(event, "nvext", "worker_id", "decode_worker_id")) is int:  # Dynamo's
        reply.replica = reply.replica or code(worker)
    if "timings" in event:
        llamacpp.read_counts(event["timings"], reply)
    if "sglext" in event and type(tiers := dig(event, "sglext", "cached_tokens_details")) is dict:
        reply.set_counts(
            cached_tokens=sum(count(tiers.get(tier)) or 0 for tier in ("device", "host", "storage"))
        )


def _engine(event: Json) -> str | None:
    # TensorRT-LLM has this member too, but only in a reply that is not streamed.
    if "prompt_token_ids" in event and ("prompt_logprobs" in event or event.get("object") not in _WHOLE):
        return "vllm"
    fingerprint = text(event.get("system_fingerprint")) or ""
    return next((engine for engine, pattern in _FINGERPRINTS.items() if pattern.match(fingerprint)), None)


def _read_choice(choice: Json, reply: Reply) -> Output:
    reason = choice.get("finish_reason")
    index = choice.get("index")
    if reason or index:
        reply.finish(reason, index)
        if reason in _FAILED:
            reply.fail(choice.get("error") or {"code": reason})
        if type(usage := choice.get("usage")) is dict:  # Moonshot's
            _read_usage(usage, reply)
    if "matched_stop" in choice or "meta_info" in choice:
        reply.engine = "sglang"
        read_body_fields(choice, reply)

    delta = choice.get("delta")
    if type(delta) is not dict or not delta:
        return Output.ANSWER if choice.get("text") else Output.NONE
    content = delta.get("content")
    if type(content) is str and _TEXT_ONLY.issuperset(delta) and not content.startswith("<think>"):
        return Output.ANSWER if content else Output.NONE
    return _read_delta(delta, content, reply)


def _read_delta(delta: Json, content: Any, reply: Reply) -> Output:
    reasoning = delta.get("reasoning_content") or delta.get("reasoning")
    if type(content) is list:  # Mistral's parts
        parts = objects(content)
        content = any(part.get("text") for part in parts)
        reasoning = reasoning or any(part.get("thinking") for part in parts)
    summarised = False
    for detail in objects(delta.get("reasoning_details")):  # OpenRouter's and Snowflake's
        reasoning = reasoning or detail.get("text") or detail.get("summary")
        summarised = summarised or detail.get("type") != "reasoning.text"
    if summarised:
        reply.reasoning_hinted = True
    elif reasoning or (not reply.answered and type(content) is str and content.startswith("<think>")):
        reply.reasoning_streamed = True

    reply.ran_tools = reply.ran_tools or bool(delta.get("executed_tools"))  # Groq's
    if content or delta.get("tool_calls") or delta.get("refusal") or _has_other_output(delta):
        return Output.ANSWER
    return Output.REASONING if reasoning else Output.NONE


def _has_other_output(delta: Json) -> bool:
    # Some servers send these objects on every chunk, with all their fields empty.
    return bool(delta.get("executed_tools") or delta.get("images")) or any(
        type(part := delta.get(key)) is dict and any(part.values()) for key in ("function_call", "audio")
    )


def _read_usage(usage: Json, reply: Reply) -> None:
    prompt = count(usage.get("prompt_tokens"))
    output = count(usage.get("completion_tokens"))
    if not prompt and not output:  # a placeholder, which Ollama puts on every chunk
        return
    if prompt is not None:
        reply.input_tokens = prompt
    reasoning = None if _COUNTS_ONLY.issuperset(usage) else _read_usage_details(usage, reply)
    total = count(usage.get("total_tokens"))
    if total and prompt and output is not None and total > prompt + output:
        if total - prompt - output == reasoning:  # xAI counts reasoning apart from the completion
            output = total - prompt
        elif not reasoning:  # Gemini counts it in the total alone
            reply.worked_unseen = True
    if output is not None:
        reply.output_tokens = output


def _read_usage_details(usage: Json, reply: Reply) -> int | None:
    """Return the count of reasoning tokens."""
    details = usage.get("prompt_tokens_details")
    cached = dig(details, "cached_tokens")
    for other_name in ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens"):
        if cached is None:
            cached = usage.get(other_name)
    output_details = usage.get("completion_tokens_details")
    accepted = count(dig(output_details, "accepted_prediction_tokens")) or 0
    if predicted := accepted + (count(dig(output_details, "rejected_prediction_tokens")) or 0):
        reply.set_counts(drafted_tokens=predicted, accepted_tokens=accepted)
    reasoning = count(dig(output_details, "reasoning_tokens"))
    if reasoning is None:
        reasoning = count(usage.get("reasoning_tokens"))
    written = dig(details, "cache_write_tokens")
    reply.set_counts(cached_tokens=cached, cache_write_tokens=written, reasoning_tokens=reasoning)
    return reasoning


def _chunk(**choice: Any) -> Any:
    choices = tuple[shape(index=(Literal[0], 0), finish_reason=Blank, meta_info=Absent, **choice)]  # type: ignore[misc, valid-type]
    return plain_event(choices=choices, x_groq=Absent)


def _plain_chat() -> list[tuple[Output, Any]]:
    calls = Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1)]
    no_answer = {"content": Blank, "refusal": Blank, "tool_calls": Absent, "function_call": Absent}
    return [
        (Output.ANSWER, _chunk(delta=shape(content=Text))),
        (Output.REASONING, _chunk(delta=shape(reasoning_content=Text, **no_answer))),
        (Output.REASONING, _chunk(delta=shape(reasoning=Text, **no_answer))),
        (Output.ANSWER, _chunk(delta=shape(tool_calls=calls))),
    ]


CHAT = Dialect(
    path=AZURE_DEPLOYMENT + "/chat/",
    endings=("completions",),
    operation="chat",
    provider="openai",
    read_event=read_event,
    plain=_plain_chat,
)
COMPLETIONS = replace(
    CHAT,
    path=AZURE_DEPLOYMENT + "(?<!/chat)/",
    operation="text_completion",
    plain=lambda: [(Output.ANSWER, _chunk(text=Text, delta=Absent))],
    media=None,
)
