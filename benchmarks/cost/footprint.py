"""What is too small or too slow for paired rounds: delays, memory, import time."""

import gc
import json
import statistics
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import httpx

from otel_prefilltap import flush, instrument, tenant, uninstrument

from . import contenders, replies

BODY = {
    "model": "bench",
    "stream": True,
    "messages": [{"role": "user", "content": "".join(replies.words(900))}],
}


def _paired_microseconds(url, measure, rounds=51):
    ours, differences = contenders.ours(url), []
    for _ in range(rounds):
        off = measure()
        with ours.on():
            differences.append(measure() - off)
        ours.flush()
    return statistics.median(differences) * 1e6


def other_request(url):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200)))
    request = client.build_request("POST", "http://shop.test/api/v2/orders/1234", json={"items": [1, 2]})

    def measure():
        started = time.perf_counter()
        for _ in range(500):
            client.send(request)
        return (time.perf_counter() - started) / 500

    return f"{_paired_microseconds(url, measure):.1f} µs added to a POST that is no LLM call"


def first_token_delay(url):
    client = httpx.Client()

    def once():
        started = time.perf_counter()
        with client.stream("POST", f"{url}/chat/2/0/v1/chat/completions", json=BODY) as response:
            reads = response.iter_bytes()
            next(reads), next(reads)
            seconds = time.perf_counter() - started
            list(reads)
        return seconds

    microseconds = _paired_microseconds(url, lambda: statistics.median(once() for _ in range(21)))
    return f"{microseconds:.0f} µs added before the first token"


def stream_memory(url):
    """All that a call holds, from before it is sent. The reads are made here: no socket buffer counts."""

    def reply(request):
        return httpx.Response(200, content=(event.encode() for event in events))

    def most_held():
        flush()
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        with client.stream("POST", "http://llm.test/v1/chat/completions", json=BODY) as response:
            return max(tracemalloc.get_traced_memory()[0] for _ in response.iter_bytes()) - before

    def settled():
        """The first call fills what all streams to a server share."""
        tracemalloc.start()
        _, held = most_held(), most_held()
        tracemalloc.stop()
        return held

    events, client = replies.chat(20_000), httpx.Client(transport=httpx.MockTransport(reply))
    off = settled()
    instrument(endpoint=url)
    on = settled()
    uninstrument()
    return f"{(on - off) / 1024:.1f} KiB held at most by a stream of 20,000 chunks"


def soak(url):
    events = [event.encode() for event in replies.chat(4)]
    client = httpx.Client(
        transport=httpx.MockTransport(lambda request: httpx.Response(200, content=iter(events)))
    )
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    instrument(endpoint=url, meter_provider=MeterProvider([InMemoryMetricReader()]))
    httpx.get(f"{url}/spans", timeout=60)  # those of earlier measurements
    sizes, spans = [], 0
    for number in range(1, 50_001):
        body = {**BODY, "model": f"model-{number % 10_000}", "messages": [{"content": f"{number} " * 50}]}
        with tenant(f"tenant-{number * 7 % 10_000}"):
            client.post("http://llm.test/v1/chat/completions", json=body)
        if number % 5_000 == 0:
            flush(60)
            spans += httpx.get(f"{url}/spans", timeout=60).json()
            gc.collect()
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4 // 1024)
    uninstrument()
    return f"resident MiB after each 5,000 of 50,000 calls: {sizes}; {spans:,} spans received"


def import_time(url):
    program = (
        "from time import perf_counter as now; a = now(); from otel_prefilltap import instrument; b = now();"
        f"instrument(endpoint={url!r}); print([b - a, now() - b])"
    )
    runs = [json.loads(subprocess.check_output([sys.executable, "-c", program])) for _ in range(7)]
    importing, starting = (statistics.median(column) * 1000 for column in zip(*runs, strict=True))
    return f"{importing:.0f} ms to import, and {starting:.0f} ms for instrument(endpoint=...)"


def main(url, options):
    for measure in (other_request, first_token_delay, stream_memory, import_time, soak):
        if not options.only or measure.__name__ in options.only:
            print(measure(url), flush=True)
