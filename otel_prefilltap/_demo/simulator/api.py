"""The OpenAI API in front of the simulated engine. As in vLLM, a stream's headers leave before it queues."""

import time
import uuid
from contextlib import suppress
from itertools import cycle
from typing import Annotated

import msgspec
from aiohttp import web

from ..._types import Json
from .engine import Engine, Generation
from .settings import MODEL, Settings

_WORDS = ("This ", "reply ", "is ", "simulated, ", "and ", "no ", "model ", "wrote ", "it. ")
_DEFAULT_OUTPUT_TOKENS = 16
_Count = Annotated[int, msgspec.Meta(ge=1)]


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class _Body(msgspec.Struct):
    model: str
    messages: list[_Message] = []
    prompt: str = ""
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    priority: int = 0
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def prompt_tokens(self) -> int:
        texts = [self.prompt]
        for content in (message.content or "" for message in self.messages):
            texts += [content] if isinstance(content, str) else [part.text for part in content]
        return sum(len(text.split()) for text in texts)


def build_app(settings: Settings) -> web.Application:
    replicas = cycle(enumerate([Engine(settings) for _ in range(settings.replicas)], start=1))

    async def models(request: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "owned_by": MODEL, "max_model_len": settings.context_tokens}
        return web.json_response({"object": "list", "data": [{**model, "created": 0}]})

    async def complete(request: web.Request) -> web.StreamResponse:
        try:
            body = msgspec.json.decode(await request.read(), type=_Body)
        except msgspec.DecodeError as error:
            return _error(400, "BadRequestError", str(error))
        if body.model != MODEL:
            return _error(404, "NotFoundError", f"The model `{body.model}` does not exist.")
        output_tokens = body.max_completion_tokens or body.max_tokens or _DEFAULT_OUTPUT_TOKENS
        call = Generation(body.prompt_tokens(), output_tokens, body.priority)
        if call.prompt_tokens + call.output_tokens > settings.context_tokens:
            return _error(
                400,
                "BadRequestError",
                f"The maximum context length is {settings.context_tokens} tokens, but the request has "
                f"{call.prompt_tokens} in its prompt and asks for {call.output_tokens} more.",
            )
        number, engine = next(replicas)
        headers = {"x-upstream-addr": f"replica-{number}"} if settings.replicas > 1 else {}
        reply = _Reply(call, headers, chat="/chat/" in request.path, report_metrics=settings.report_metrics)
        with engine.running(call):
            if body.stream:
                return await reply.stream(request, body.stream_options or _StreamOptions())
            return await reply.whole()

    app = web.Application(client_max_size=64 * 2**20)
    app.router.add_get("/v1/models", models)
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_post("/v1/completions", complete)
    return app


def _error(status: int, kind: str, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "type": kind, "code": status}}, status=status)


class _Reply:
    def __init__(
        self, call: Generation, headers: dict[str, str], *, chat: bool, report_metrics: bool
    ) -> None:
        self._call = call
        self._headers = headers
        self._words = cycle(_WORDS)
        self._chat = chat
        self._report_metrics = report_metrics
        self._head = {"id": f"simulated-{uuid.uuid4().hex}", "created": int(time.time()), "model": MODEL}

    async def whole(self) -> web.Response:
        text = "".join([await self._next_word() for _ in range(self._call.output_tokens)])
        output = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        kind = "chat.completion" if self._chat else "text_completion"
        return web.json_response(
            {**self._head, "object": kind, **_choice(output, "length"), **self._totals()},
            headers=self._headers,
        )

    async def stream(self, request: web.Request, options: _StreamOptions) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"content-type": "text/event-stream; charset=utf-8", **self._headers}
        )
        head = {**self._head, "object": "chat.completion.chunk" if self._chat else "text_completion"}

        async def send(fields: Json) -> None:
            await response.write(b"data: %b\n\n" % msgspec.json.encode({**head, **fields}))

        with suppress(ConnectionError):  # the client hung up
            await response.prepare(request)
            for left in range(self._call.output_tokens, 0, -1):
                word = await self._next_word()
                if self._chat and left == self._call.output_tokens:
                    await send(_choice({"delta": {"role": "assistant", "content": ""}}, None))
                output: Json = {"delta": {"content": word}} if self._chat else {"text": word}
                await send(_choice(output, "length" if left == 1 else None))
            if options.include_usage:
                await send({"choices": [], **self._totals()})
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _next_word(self) -> str:
        await self._call.tokens.acquire()
        return next(self._words)

    def _totals(self) -> Json:
        call = self._call
        job = call.job
        usage = {
            "prompt_tokens": call.prompt_tokens,
            "completion_tokens": call.output_tokens,
            "total_tokens": call.prompt_tokens + call.output_tokens,
        }
        metrics = {
            "queue_time_ms": (job.started_at - call.arrived_at) * 1000,
            "time_to_first_token_ms": (job.first_token_at - job.started_at) * 1000,
            "generation_time_ms": (job.ended_at - job.first_token_at) * 1000,
        }
        return {"usage": usage, "metrics": metrics} if self._report_metrics else {"usage": usage}


def _choice(output: Json, finish_reason: str | None) -> Json:
    return {"choices": [{"index": 0, **output, "finish_reason": finish_reason}]}
