"""One reply in each API, with 11 input tokens (4 cached) and 9 output tokens (2 of reasoning)."""

from dataclasses import dataclass

from .harness import CHAT, STREAM, document, sse

DONE = b"data: [DONE]\n\n"
WORD = 'é{"\\ '  # several bytes, a brace and escapes
MESSAGES = [{"role": "user", "content": "Hi"}]
USAGE = {
    "prompt_tokens": 11,
    "completion_tokens": 9,
    "total_tokens": 20,
    "prompt_tokens_details": {"cached_tokens": 4},
    "completion_tokens_details": {"reasoning_tokens": 2},
}
COUNTS = {"input": 11, "cached": 4, "reasoning": 2, "output": 9}


@dataclass
class Api:
    path: str
    request: dict
    opening: list
    word: object  # text -> event
    closing: list
    whole: dict  # the reply when it is not streamed
    expected: dict
    thought: object = None
    json_lines: bool = False

    def events(self, words=3, thoughts=0):
        thinking = [self.thought(WORD) for _ in range(thoughts)]
        return [*self.opening, *thinking, *(self.word(WORD) for _ in range(words)), *self.closing]

    def frame(self, event):
        return document(event) + b"\n" if self.json_lines else sse(event)

    def reads(self, words=3, thoughts=0):
        return [self.frame(event) for event in self.events(words, thoughts)]

    def facts(self, chunks=None):
        return {"outcome": "ok", **self.expected, **({"chunks": chunks} if chunks else {})}


def chunk(delta=None, finish_reason=None, **top):
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish_reason}
    return {"id": "r1", "object": "chat.completion.chunk", "model": "m", "choices": [choice], **top}


def _text(text, finish_reason=None, **top):
    return {"id": "r1", "model": "m", "choices": [{"text": text, "finish_reason": finish_reason}], **top}


def _block_delta(**delta):
    return {"type": "content_block_delta", "index": 0, "delta": delta}


def _response_delta(kind, text):
    return {"type": f"response.{kind}.delta", "delta": text, "output_index": 0, "content_index": 0}


def gemini(*parts, **candidate):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **candidate}]}


_RESPONSE = {
    "id": "r1",
    "status": "completed",
    "output": [],
    "usage": {
        "input_tokens": 11,
        "output_tokens": 9,
        "input_tokens_details": {"cached_tokens": 4},
        "output_tokens_details": {"reasoning_tokens": 2},
    },
}
_INPUT = {"input_tokens": 6, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 1}
_OUTPUT = {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 2}}
_MESSAGE = {"id": "r1", "type": "message", "role": "assistant", "model": "m", "content": []}
_GEMINI_END = gemini({"text": ""}, finishReason="STOP") | {
    "usageMetadata": {
        "promptTokenCount": 11,
        "cachedContentTokenCount": 4,
        "candidatesTokenCount": 7,
        "thoughtsTokenCount": 2,
    }
}
_OLLAMA_END = {
    "model": "m",
    "done": True,
    "done_reason": "stop",
    "prompt_eval_count": 11,
    "prompt_eval_cached_count": 4,
    "eval_count": 9,
}
_OLLAMA_CHAT_END = _OLLAMA_END | {"message": {"role": "assistant", "content": ""}}
_LLAMACPP_END = {
    "content": "",
    "stop": True,
    "stop_type": "eos",
    "tokens_evaluated": 11,
    "tokens_predicted": 9,
    "timings": {"cache_n": 4, "prompt_n": 7, "predicted_n": 9},
}
_TGI_END = {
    "generated_text": "Hi",
    "details": {"finish_reason": "eos_token", "generated_tokens": 9, "input_length": 11},
}
_SGLANG_END = {
    "text": "",
    "meta_info": {
        "finish_reason": {"type": "stop"},
        "prompt_tokens": 11,
        "cached_tokens": 4,
        "reasoning_tokens": 2,
        "completion_tokens": 9,
    },
}
_NO_REASONING = {"input": 11, "cached": 4, "output": 9}

APIS = {
    "chat": Api(
        CHAT,
        STREAM,
        opening=[chunk({"role": "assistant", "content": ""})],
        thought=lambda text: chunk({"content": None, "reasoning_content": text}),
        word=lambda text: chunk({"content": text}, usage=None),
        closing=[chunk(finish_reason="stop"), {"choices": [], "usage": USAGE}, DONE],
        whole={"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "usage": USAGE},
        expected={"finish": ("stop",), **COUNTS},
    ),
    "completions": Api(
        "/v1/completions",
        STREAM,
        opening=[_text("")],
        word=_text,
        closing=[_text("", "length"), {"choices": [], "usage": USAGE}, DONE],
        whole=_text("Hi", "length", usage=USAGE),
        expected={"finish": ("length",), **COUNTS},
    ),
    "responses": Api(
        "/v1/responses",
        STREAM,
        opening=[
            {"type": "response.created", "response": {"id": "r1", "status": "in_progress", "output": []}},
            {"type": "response.output_item.added", "item": {"type": "message"}},
            {"type": "keepalive"},
        ],
        thought=lambda text: _response_delta("reasoning_text", text),
        word=lambda text: _response_delta("output_text", text),
        closing=[{"type": "response.completed", "response": _RESPONSE}],
        whole=_RESPONSE,
        expected={"finish": ("completed",), **COUNTS},
    ),
    "messages": Api(
        "/v1/messages",
        STREAM | {"messages": MESSAGES},
        opening=[
            {"type": "message_start", "message": _MESSAGE | {"usage": _INPUT | {"output_tokens": 1}}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "ping"},
        ],
        thought=lambda text: _block_delta(type="thinking_delta", thinking=text),
        word=lambda text: _block_delta(type="text_delta", text=text),
        closing=[
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": _OUTPUT},
            {"type": "message_stop"},
        ],
        whole=_MESSAGE | {"stop_reason": "end_turn", "usage": _INPUT | _OUTPUT},
        expected={"finish": ("end_turn",), **COUNTS},
    ),
    "gemini": Api(
        "/v1beta/models/m:streamGenerateContent",
        {"contents": []},
        opening=[],
        thought=lambda text: gemini({"text": text, "thought": True}),
        word=lambda text: gemini({"text": text}),
        closing=[_GEMINI_END],
        whole=_GEMINI_END,
        expected={"finish": ("STOP",), **COUNTS},
    ),
    "ollama-chat": Api(
        "/api/chat",
        STREAM,
        opening=[],
        thought=lambda text: {"model": "m", "message": {"content": "", "thinking": text}, "done": False},
        word=lambda text: {"model": "m", "message": {"role": "assistant", "content": text}, "done": False},
        closing=[_OLLAMA_CHAT_END],
        whole=_OLLAMA_CHAT_END,
        expected={"finish": ("stop",), **_NO_REASONING},
        json_lines=True,
    ),
    "ollama-generate": Api(
        "/api/generate",
        STREAM,
        opening=[],
        thought=lambda text: {"model": "m", "response": "", "thinking": text, "done": False},
        word=lambda text: {"model": "m", "response": text, "done": False},
        closing=[_OLLAMA_END | {"response": ""}],
        whole=_OLLAMA_END | {"response": "Hi"},
        expected={"finish": ("stop",), **_NO_REASONING},
        json_lines=True,
    ),
    "llamacpp": Api(
        "/completion",
        {"prompt": "Hi", "stream": True},
        opening=[{"content": "", "stop": False, "prompt_progress": {"total": 11, "processed": 4}}],
        word=lambda text: {"content": text, "stop": False},
        closing=[_LLAMACPP_END],
        whole=_LLAMACPP_END,
        expected={"finish": ("eos",), **_NO_REASONING},
    ),
    "tgi": Api(
        "/generate_stream",
        {"inputs": "Hi"},
        opening=[b":\n\n"],
        word=lambda text: {"token": {"text": text}, "generated_text": None, "details": None},
        closing=[_TGI_END | {"token": {"text": ""}}],
        whole=_TGI_END,
        expected={"finish": ("eos_token",), "input": 11, "output": 9},
    ),
    "sglang": Api(
        "/generate",
        {"text": "Hi", "sampling_params": {}, "stream": True},
        opening=[],
        word=lambda text: {"text": text, "meta_info": {"finish_reason": None, "prompt_tokens": 11}},
        closing=[_SGLANG_END, DONE],
        whole=_SGLANG_END,
        expected={"finish": ("stop",), **COUNTS},
    ),
}


def unstreamed(api):
    """The path and request that ask an API for one document."""
    path = api.path.replace("streamGenerate", "generate").removesuffix("-with-response-stream")
    path = path.removesuffix("_stream").removesuffix("-stream")
    return path, api.request | {"stream": False}
