"""A service for gunicorn to run: it relays chat calls, and samples its traces as production does."""

import os

import httpx
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from otel_prefilltap import TenantMiddleware, instrument

provider = TracerProvider()  # the OTEL_* variables give its name, sampler and endpoint
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
instrument(every_call=os.environ["EVERY_CALL"])

app = FastAPI()
app.add_middleware(TenantMiddleware, header="x-tenant-id")
llm = httpx.AsyncClient(base_url=os.environ["LLM_URL"], timeout=120, trust_env=False)


@app.get("/health")
async def health():
    return os.getpid()


@app.post("/chat")
async def chat(request: Request):
    body = await request.json()

    async def relay():
        async with llm.stream("POST", "/v1/chat/completions", json=body) as reply:
            async for data in reply.aiter_raw():
                yield data

    return StreamingResponse(relay())
