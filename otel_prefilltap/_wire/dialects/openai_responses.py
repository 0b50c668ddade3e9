"""OpenAI's Responses API."""

from typing import Any, Literal

from ..._types import Json
from ..dialect import AZURE_DEPLOYMENT, Dialect, Text, plain_event
from ..fields import read_body_fields
from ..reply import Output, Reply
from ..values import code, dig

_TERMINAL = ("response.completed", "response.incomplete", "response.failed", "response.done")
_CLIENT_TOOL_CALLS = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "mcp_approval_request",
)


def read_event(event: Json, reply: Reply) -> Output:
    kind = event.get("type")
    if type(kind) is not str:
        _read_response(event, reply)
        reply.deferred = event.get("status") in ("queued", "in_progress")
    elif kind.endswith(".delta"):
        return _read_delta(kind, reply) if event.get("delta") else Output.NONE
    elif kind in ("error", "response.error"):
        reply.fail(event)
    elif type(response := event.get("response")) is dict:
        _read_response(response, reply)
        read_body_fields(response, reply)
        reply.done = reply.done or kind in _TERMINAL
        if kind == "response.failed":
            reply.fail(response.get("error"))
    elif item := dig(event, "item", "type"):
        if item == "reasoning":
            reply.reasoning_hinted = reply.reasoning_hinted or not reply.answered
        elif item in _CLIENT_TOOL_CALLS or dig(event, "item", "execution") == "client":
            # Some kinds of call have no delta, nor has one with no arguments.
            return Output.ANSWER if kind.endswith(".done") and not reply.answered else Output.NONE
        elif item != "message" and reply.answered:
            reply.ran_tools = True
        elif item != "message":
            reply.worked_unseen = True
    return Output.NONE


def _read_delta(kind: str, reply: Reply) -> Output:
    if "reasoning" not in kind:
        return Output.ANSWER
    if "summary" in kind:
        reply.reasoning_hinted = True
    else:
        reply.reasoning_streamed = True
    return Output.REASONING


def _read_response(response: Json, reply: Reply) -> None:
    reply.identify(response.get("id"), response.get("model"))
    status = response.get("status")
    if status == "failed":
        reply.fail(response.get("error"))
    elif status in ("completed", "incomplete", "cancelled"):
        reply.finish(dig(response, "incomplete_details", "reason") or status)
    reply.cache_miss_reason = code(dig(response, "prompt_cache_diagnostics", "reason"))
    usage = response.get("usage")
    if dig(usage, "input_tokens") or dig(usage, "output_tokens"):
        reply.set_counts(
            input_tokens=dig(usage, "input_tokens"),
            output_tokens=dig(usage, "output_tokens"),
            cached_tokens=dig(usage, "input_tokens_details", "cached_tokens"),
            cache_write_tokens=dig(usage, "input_tokens_details", "cache_write_tokens"),
            reasoning_tokens=dig(usage, "output_tokens_details", "reasoning_tokens"),
        )


def _plain() -> list[tuple[Output, Any]]:
    answer = Literal["response.output_text.delta", "response.function_call_arguments.delta"]
    reasoning = Literal["response.reasoning_text.delta", "response.reasoning_summary_text.delta"]
    return [
        (Output.ANSWER, plain_event(type=answer, delta=Text)),
        (Output.REASONING, plain_event(type=reasoning, delta=Text)),
    ]


RESPONSES = Dialect(
    path=AZURE_DEPLOYMENT + "/",
    endings=("responses",),
    operation="chat",
    provider="openai",
    read_event=read_event,
    plain=_plain,
    matches_body=lambda body: "model" in body or "input" in body or "prompt" in body,
)
