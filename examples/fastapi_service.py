"""A service whose LLM calls get the tenant of the request that caused them.

uvicorn examples.fastapi_service:app --port 8080
curl -N -X POST -H 'x-tenant-id: acme' 'http://127.0.0.1:8080/stream?question=Why'
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from openai import OpenAI

from otel_prefilltap import TenantMiddleware, instrument

instrument(file="traces.jsonl")


app = FastAPI()
app.add_middleware(TenantMiddleware, header="x-tenant-id")

client = OpenAI(
    base_url=os.getenv("LLM_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("LLM_API_KEY", "unused"),
)
pool = ThreadPoolExecutor()


def answer(question: str) -> Iterator[str]:
    with client.chat.completions.create(
        model=os.getenv("LLM_MODEL", "simulated"),
        messages=[{"role": "user", "content": question}],
        max_tokens=32,
        stream=True,
        stream_options={"include_usage": True},
    ) as chunks:
        yield from (chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


@app.post("/stream")
async def stream(question: str) -> StreamingResponse:
    # The call is sent after this handler has returned, from one of FastAPI's threads, and keeps its tenant.
    return StreamingResponse(answer(question), media_type="text/plain")


@app.post("/batch")
def batch(questions: list[str]) -> list[str]:
    # A pool of your own does not carry the context over, so each job takes a copy.
    jobs = [pool.submit(copy_context().run, "".join, answer(question)) for question in questions]
    return [job.result() for job in jobs]
