import asyncio
import contextvars
import enum
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import anyio
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from opentelemetry import baggage, context

from otel_prefilltap import TenantMiddleware, instrument, tenant
from tests.support.clients import MOCK_URL, mock_call, mock_client
from tests.support.server import CHAT
from tests.support.spans import Spans


def tenants(spans):
    return [tree.get("prefilltap.tenant") for tree in spans.trees()]


@pytest.mark.parametrize("first", range(5))
def test_the_first_way_that_names_a_tenant_wins(first):
    ways = ["block", "function", "header", "baggage", None]
    block, function, header, in_baggage = [way if at >= first else None for at, way in enumerate(ways[:4])]
    spans = Spans()
    instrument(tracer_provider=spans.provider, tenant_header="X-Org", tenant_from=lambda request: function)
    token = context.attach(baggage.set_baggage("tenant.id", in_baggage))
    with tenant(block) if block else nullcontext():
        mock_call(headers={"x-ORG": header or "", "x-tenant-id": "not this one"})
    context.detach(token)

    assert tenants(spans) == [ways[first]]


def test_blocks_nest_and_end_with_an_exception(spans):
    with tenant("outer"):
        with pytest.raises(LookupError), tenant("inner"):
            mock_call()
            raise LookupError
        mock_call()
    mock_call(headers={"X-Tenant-Id": "header"})
    mock_call()

    assert tenants(spans) == ["inner", "outer", "header", None]


def test_the_tenant_is_bound_at_sending(spans):
    with mock_client() as client:
        with tenant("sender"):
            response = client.send(client.build_request("POST", MOCK_URL, json=CHAT), stream=True)
        with tenant("reader"):
            response.read()

    assert tenants(spans) == ["sender"]


def test_tasks_keep_their_own_tenant_even_through_one_block_object(async_flavour, spans):
    async def scenario(caller):
        async def call(number):
            with blocks[number % 3]:
                await anyio.sleep(0.001 * (number % 4))
                await caller.post(MOCK_URL, json={**CHAT, "model": f"t{number % 3}"})

        async with anyio.create_task_group() as tasks:
            for number in range(30):
                tasks.start_soon(call, number)

    blocks = [tenant(f"t{number}") for number in range(3)]
    async_flavour.run(scenario, transport=async_flavour.mock())

    assert [tree["gen_ai.request.model"] for tree in spans.trees()] == tenants(spans)
    assert len(tenants(spans)) == 30


def test_a_reused_thread_does_not_inherit_from_a_generator_left_suspended(spans):
    def generator():
        with tenant("inner"):
            yield

    def first_request():
        with tenant("outer"):
            next(suspended)

    suspended = generator()
    with ThreadPoolExecutor(1) as pool:
        for work in (first_request, mock_call, suspended.close, mock_call):
            pool.submit(work).result()

    assert tenants(spans) == [None, None]


def test_a_generator_that_ends_elsewhere_leaves_that_places_tenant_alone(spans):
    def generator():
        with tenant("acme"):
            yield

    suspended = generator()
    contextvars.copy_context().run(next, suspended)
    with tenant("acme"):
        suspended.close()
        mock_call()

    assert tenants(spans) == ["acme"]


class Plan(str, enum.Enum):
    FREE = "free"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (0, "0"),
        (uuid.UUID(int=1), str(uuid.UUID(int=1))),
        (Plan.FREE, "free"),
        (b"caf\xc3\xa9\xff", "café\ufffd"),
        ("x" * 10_000, "x" * 256),
        ("lone \ud800", "lone ?"),
        ("", None),
        (None, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_name_becomes_text_that_can_be_exported(spans, name, expected):
    with tenant(name):
        mock_call()

    assert tenants(spans) == [expected]


def test_a_name_or_a_function_that_raises_is_passed_over(contained_faults):
    spans = Spans()
    instrument(tracer_provider=spans.provider, tenant_from=lambda request: request.headers["missing"])
    with tenant(type("Unprintable", (), {"__str__": lambda self: 1 / 0})()):
        mock_call(headers={"x-tenant-id": "acme"})

    assert tenants(spans) == ["acme"]
    assert [fault.split()[0] for fault in contained_faults] == ["ZeroDivisionError", "KeyError"]
    contained_faults.clear()


def test_the_middleware_reaches_threads_streaming_responses_and_websockets(spans):
    app = FastAPI()
    app.add_middleware(TenantMiddleware, header="X-Org")

    @app.get("/thread")
    def in_thread():
        mock_call()

    @app.get("/stream")
    async def streamed():
        return StreamingResponse(mock_call().content for _ in range(2))

    async def socket(websocket):
        await websocket.accept()
        mock_call()
        await websocket.send_text("done")

    app.router.add_websocket_route("/socket", socket)
    with TestClient(app) as client:
        client.get("/thread", headers={"x-org": "a"})
        client.get("/stream", headers={"x-org": "b"})
        with client.websocket_connect("/socket", headers={"x-org": "c"}) as websocket:
            websocket.receive_text()
        client.get("/thread")

    assert tenants(spans) == ["a", "b", "b", "c", None]


def test_a_request_served_in_an_earlier_ones_context_does_not_inherit(spans):
    async def app(scope, receive, send):
        mock_call()

    with tenant("earlier"):
        asyncio.run(TenantMiddleware(app)({"type": "http", "headers": []}, None, None))

    assert tenants(spans) == [None]
