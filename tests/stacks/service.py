"""A FastAPI service that relays an engine's streams, for gunicorn to run."""

import os

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from openai import AsyncOpenAI
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor

from otel_prefilltap import TenantMiddleware, instrument
from tests.stacks.common import keep_to_loopback, set_own_provider
from tests.stacks.frameworks import MODEL, QUESTION

keep_to_loopback()
set_own_provider()
instrument(file=os.getenv("TRACE_FILE"))

app = FastAPI()
app.add_middleware(TenantMiddleware, header="x-tenant-id")
FastAPIInstrumentor.instrument_app(app, excluded_urls="health")
client = AsyncOpenAI(base_url=os.environ["LLM_BASE_URL"], api_key="unused", max_retries=0)


@app.get("/health")
async def health():
    return os.getpid()


@app.post("/relay")
async def relay(max_tokens: int):
    async def words():
        async with await client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": QUESTION}],
            max_tokens=max_tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        ) as chunks:
            async for chunk in chunks:
                if chunk.choices and chunk.choices[0].delta.content:
                    yield chunk.choices[0].delta.content

    return StreamingResponse(words(), headers={"x-worker": str(os.getpid())})
