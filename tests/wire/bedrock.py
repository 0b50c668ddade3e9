"""Bedrock's replies, each with 11 input tokens (4 cached) and 9 output tokens."""

import base64
import json
import struct
import zlib

from .harness import document
from .streams import APIS, MESSAGES, WORD, Api

EVENT_STREAM = {"content-type": "application/vnd.amazon.eventstream"}
MODEL = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.vendor.m-v1:0"
COUNTS = {"input": 11, "cached": 4, "output": 9}
METRICS = {
    "amazon-bedrock-invocationMetrics": {
        "inputTokenCount": 7,
        "cacheReadInputTokenCount": 4,
        "outputTokenCount": 9,
    }
}


def frame(kind, payload, message_type="event"):
    fields = {
        f":{message_type}-type": kind,
        ":content-type": "application/json",
        ":message-type": message_type,
    }
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    rest = headers + json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(rest), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + rest
    return message + struct.pack(">I", zlib.crc32(message))


class Converse(Api):
    def frame(self, event):
        [(kind, payload)] = event.items()
        return frame(kind, payload)


class Invoke(Api):
    def frame(self, event):
        return frame("chunk", {"bytes": base64.b64encode(document(event)).decode()})


def _delta(**delta):
    return {"contentBlockDelta": {"contentBlockIndex": 0, "delta": delta}}


def _invoke(request, word, last, reason, whole=None, opening=(), closing=(), counts=COUNTS):
    path, expected = "/model/m/invoke-with-response-stream", {"finish": (reason,), **counts}
    return Invoke(path, request, [*opening], word, [*closing, last | METRICS], whole or last, expected)


_USAGE = {
    "inputTokens": 6,
    "cacheReadInputTokens": 4,
    "cacheWriteInputTokens": 1,
    "outputTokens": 9,
    "totalTokens": 20,
}
_END = {"usage": _USAGE, "metrics": {"latencyMs": 0}}
TURNS = [{"role": "user", "content": [{"text": "Hi"}]}]

CONVERSE = Converse(
    "/model/m/converse-stream",
    {"messages": TURNS, "inferenceConfig": {"maxTokens": 9}},
    opening=[{"messageStart": {"role": "assistant"}}],
    thought=lambda text: _delta(reasoningContent={"text": text}),
    word=lambda text: _delta(text=text),
    closing=[
        {"contentBlockStop": {"contentBlockIndex": 0}},
        {"messageStop": {"stopReason": "end_turn"}},
        {"metadata": _END},
    ],
    whole={
        "output": {"message": {"role": "assistant", "content": [{"text": WORD}]}},
        "stopReason": "end_turn",
    }
    | _END,
    expected={"finish": ("end_turn",), **COUNTS},
)
_CLAUDE, _CHAT = APIS["messages"], APIS["chat"]
FAMILIES = {
    "claude": _invoke(
        {"messages": MESSAGES, "max_tokens": 9},
        _CLAUDE.word,
        _CLAUDE.closing[-1],
        "end_turn",
        _CLAUDE.whole,
        _CLAUDE.opening,
        _CLAUDE.closing[:-1],
        COUNTS | {"reasoning": 2},
    ),
    "nova": _invoke(
        CONVERSE.request,
        CONVERSE.word,
        {"metadata": {"usage": {"inputTokens": 7, "cacheReadInputTokenCount": 4, "outputTokens": 9}}},
        "end_turn",
        CONVERSE.whole,
        CONVERSE.opening,
        CONVERSE.closing[:-1],
    ),
    "openai": _invoke({"messages": MESSAGES}, _CHAT.word, _CHAT.closing[0], "stop", opening=_CHAT.opening),
    "titan": _invoke(
        {"inputText": "Hi"},
        lambda text: {"outputText": text, "completionReason": None},
        {"outputText": "", "completionReason": "FINISH"},
        "FINISH",
        {"results": [{"outputText": WORD, "completionReason": "FINISH"}]},
    ),
    "llama": _invoke(
        {"prompt": "Hi"},
        lambda text: {"generation": text, "stop_reason": None},
        {"generation": "", "stop_reason": "stop"},
        "stop",
    ),
    "mistral": _invoke(
        {"prompt": "Hi"},
        lambda text: {"outputs": [{"text": text, "stop_reason": None}]},
        {"outputs": [{"text": "", "stop_reason": "stop"}]},
        "stop",
    ),
    "mistral chat": _invoke(
        {"messages": MESSAGES},
        lambda text: {
            "object": "chat.completion.chunk",
            "choices": [{"index": 0, "message": {"content": text}}],
        },
        {"object": "chat.completion.chunk", "choices": [{"message": {"content": ""}, "stop_reason": "stop"}]},
        "stop",
    ),
    "jamba": _invoke(
        {"messages": MESSAGES},
        lambda text: {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}]},
        "stop",
    ),
    "cohere": _invoke(
        {"message": "Hi"},
        lambda text: {"event_type": "text-generation", "text": text, "is_finished": False},
        {"event_type": "stream-end", "finish_reason": "COMPLETE", "is_finished": True},
        "COMPLETE",
    ),
}
BEDROCK = {"converse": CONVERSE, **FAMILIES}
