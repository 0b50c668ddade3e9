"""Block a client at random while it calls an idle server, and see where that time is recorded.

Over the calls that a block overlapped, against the server's own clock:
  on server   what queue, prefill, decode, server and stalls hold beyond the truth, over the blocked time
  on network  all of pool_wait and network, over the blocked time
  as lag      the share of what delayed the first token or the end that client_lag holds
  too low     what those phases lack of the truth, over the blocked time
It exits with 1 if over 5% is on the server, or under 90% is recorded as lag.
"""

import argparse
import statistics
import subprocess
import sys
from collections import Counter

import httpx2
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_prefilltap import _names as names
from otel_prefilltap import instrument

from .app import App, Scenario, compute_in_python, hold_the_gil

SCENARIOS = {
    "asyncio": Scenario("asyncio"),
    "uvloop": Scenario("uvloop"),
    "trio": Scenario("trio"),
    "asyncio, aiohttp": Scenario("asyncio", library="aiohttp"),
    "asyncio, TLS": Scenario("asyncio", tls=True),
    "asyncio, HTTP/2": Scenario("asyncio", tls=True, http2=True),
    "asyncio, GIL held": Scenario("asyncio", hold_the_gil),
    "threads, GIL held": Scenario("threads", hold_the_gil),
    "threads, urllib3, GIL held": Scenario("threads", hold_the_gil, library="urllib3"),
    "threads, TLS, GIL held": Scenario("threads", hold_the_gil, tls=True),
    "threads, HTTP/2, GIL held": Scenario("threads", hold_the_gil, tls=True, http2=True),
    "threads, GIL shared": Scenario("threads", compute_in_python),
    "asyncio, GIL shared": Scenario("asyncio", compute_in_python),
}
MAX_ON_SERVER, MIN_AS_LAG = 0.05, 0.9
MIN_DELAY = 0.05  # of one call; less is what any call spends in the client


def score(app, truths, spans):
    sums, ttft_errors = Counter(), []
    for span in spans:
        sent_at, first_seen_at, end_seen_at = app.seen[span[names.REQUEST_MODEL]]
        received_at, first_at, last_at = truths[span[names.REQUEST_MODEL]]
        blocked = sum(max(0, min(end, end_seen_at) - max(start, sent_at)) for start, end in app.blocks)
        if not blocked:
            continue
        phase = {name: span.get(key, 0) for name, key in names.DURATION.items()}
        wait = phase["queue"] + phase["prefill"] + phase["server"] + phase["unsplit"]
        errors = wait - (first_at - received_at), phase["decode"] - (last_at - first_at)
        delay = received_at - sent_at + max(first_seen_at - first_at, end_seen_at - last_at)
        sums.update(
            calls=1,
            blocked=blocked,
            on_server=sum(max(0, error) for error in errors) + span.get(names.STALL_DURATION, 0),
            on_network=phase["network"] + phase["pool_wait"],
            too_low=-min(0, sum(errors)),
            streams=names.CHUNKS in span,
            flags=any(name in span for name in (names.BUFFERED, names.SLOW_READER, names.STALL_COUNT)),
        )
        if delay > MIN_DELAY:
            sums.update(delay=delay, as_lag=min(delay, span.get(names.CLIENT_LAG, 0)))
        if names.TTFT in span:
            ttft_errors.append(abs(span[names.TTFT] - (first_at - received_at)))
    return sums, ttft_errors


def measure(title, urls, options):
    exporter, provider, scenario = InMemorySpanExporter(), TracerProvider(), SCENARIOS[title]
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(tracer_provider=provider)
    plain, tls, authority = urls
    url = f"{tls if scenario.tls else plain}/v1/chat/completions"
    app = App(scenario, url, authority, options.seconds, options.seed)
    app.run()
    calls = [span.attributes for span in exporter.get_finished_spans() if names.OUTCOME in span.attributes]
    sums, ttft_errors = score(app, httpx2.get(plain).json(), calls)
    on_server, on_network, too_low = (
        sums[key] / sums["blocked"] for key in ("on_server", "on_network", "too_low")
    )
    as_lag = sums["as_lag"] / sums["delay"] if sums["delay"] else 1.0
    print(
        f"{title:26}{sums['calls']:6}{on_server:11.1%}{on_network:12.1%}{as_lag:8.1%}{too_low:9.1%}"
        f"{sums['flags']:13}{len(ttft_errors) / sums['streams']:12.0%}"
        f"{statistics.quantiles(ttft_errors, n=20, method='inclusive')[-1] * 1000:12.0f} ms",
        flush=True,
    )
    return on_server <= MAX_ON_SERVER and as_lag >= MIN_AS_LAG


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.lag", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=20, help="for each scenario")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS, metavar="SCENARIO")
    options = parser.parse_args()
    print(f"{'':26} calls  on server  on network  as lag  too low  false flags  TTFT given  its p95 error")
    command = [sys.executable, "-m", f"{__package__}.server"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = server.stdout.readline().split()
            results = [measure(title, urls, options) for title in options.only]
        finally:
            server.terminate()
    sys.exit(not all(results))


main()
