"""Run the demo with its metrics served to Prometheus, beside tenants that each trip one alert, or none.

    python -m tests.e2e.prometheus_feed PORT

OpenTelemetry's own Prometheus exporter turns our names into Prometheus's, in the Collector's place.
"""

import asyncio
import sys
import threading
import time

import httpx
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import start_http_server

from otel_prefilltap._cli.app import app
from otel_prefilltap._demo.simulator import MODEL, simulated_server
from tests.e2e.programs import HOST
from tests.support.server import CHAT, DONE, FINISH, ROLE, Script, event, paced, serve

USAGE = {"stream_options": {"include_usage": True}}
# By tenant: the settings of a server of its own, and what it adds to each request.
EXTRAS = {
    "healthy": ({"step_s": 0.005}, USAGE),
    "slow-tokens": ({"step_s": 0.08}, USAGE),
    "slow-chunks": ({"step_s": 0.08}, {}),
    "failing": ({}, {"model": "missing"}),
    "": ({}, {"model": "missing"}),
}
REASONED = {
    "prompt_tokens": 10,
    "completion_tokens": 53,
    "completion_tokens_details": {"reasoning_tokens": 50},
}
# The demo's calls may be unsplit only before the first scrape, and their queue varies with the load.
SCRIPTS = {
    "reasoning": Script([ROLE, 0.02, *paced(3, 0.005), FINISH, event(choices=[], usage=REASONED), DONE]),
    "queued": Script(before_headers=[0.7], headers={"x-queue-time": "650"}),
}


def keep_calling(tenant, settings, fields):
    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 4, "stream": True, **fields}
    with simulated_server(**settings) as base_url, httpx.Client() as client:
        while not done.wait(0.1):
            client.post(
                f"{base_url}/completions", json=body, headers={"x-tenant-id": tenant} if tenant else {}
            )


def keep_replaying(tenant, script):
    with serve(script) as server, httpx.Client() as client:
        while not done.wait(0.1):
            client.post(server.chat_url, json=CHAT, headers={"x-tenant-id": tenant})


async def keep_blocking_the_loop():
    with serve(Script(before_headers=[0.05])) as server:
        async with httpx.AsyncClient(headers={"x-tenant-id": "lagging"}) as client:
            while not done.is_set():
                asyncio.get_running_loop().call_later(0.03, time.sleep, 0.7)
                await client.post(server.chat_url, json=CHAT)


async def leave_waiting():
    with serve(Script(before_headers=[3600.0])) as server:
        async with httpx.AsyncClient(headers={"x-tenant-id": "stuck"}, timeout=None) as client:
            await asyncio.sleep(10)  # until the demo has turned tracing on
            await asyncio.gather(*(client.post(server.chat_url, json=CHAT) for _ in range(20)))


metrics.set_meter_provider(MeterProvider(metric_readers=[PrometheusMetricReader()]))
start_http_server(int(sys.argv[1]), HOST)
done = threading.Event()
for tenant, options in EXTRAS.items():
    threading.Thread(target=keep_calling, args=(tenant, *options)).start()
for pair in SCRIPTS.items():
    threading.Thread(target=keep_replaying, args=pair).start()
for work in (keep_blocking_the_loop, leave_waiting):
    threading.Thread(target=asyncio.run, args=(work(),), daemon=True).start()
try:
    app(["demo", "--seconds", "30"], standalone_mode=False)
finally:
    done.set()
print("fed", flush=True)
sys.stdin.read()  # stay up to be scraped
