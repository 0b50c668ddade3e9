"""Calls sent against calls received, through restarts, outages and distance; how long an exit takes; and
for how long 2,000 slow streams stall an event loop.

    python -m benchmarks.delivery [restart] [outage] [distance] [exit] [stall]

All limits are the shipped ones. The LLM is a mock in the app's process. It fails if a target is missed.
"""

import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from textwrap import dedent

import httpx
import psutil

from tests.support.apps import SET_UPS, run_app, started_app, wait_until
from tests.support.receivers import Collector, grpc_receiver, http_receiver
from tests.support.server import Script, refusing_url

WORKERS = 4
OUTAGE_SECONDS = 60
MIN_CALLS_PER_SECOND = 500
MAX_EXIT_SECONDS = 2.0
SERVICE = """
async def app(scope, receive, send):
    if scope["type"] == "http":
        call()
        with open("sent", "ab") as tally:
            tally.write(b".")
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": str(os.getpid()).encode()})
"""


def compare(title, sent, collector):
    received = len(collector.calls())
    print(f"{title}: {sent:,} calls sent, {received:,} received", flush=True)
    return sent == received > 0


def restart(folder):
    return all([restart_workers(folder, *each) for each in SET_UPS.items()])  # noqa: C419  run both


def restart_workers(folder, name, set_up):
    """gunicorn with uvicorn workers, under load. Each worker in turn gets SIGTERM, and then the master."""
    served_by, over = set(), threading.Event()

    def visit(url):
        with httpx.Client(headers={"connection": "close"}, trust_env=False, timeout=60) as client:
            while not over.wait(0.02):
                try:
                    served_by.add(int(client.get(url).text))
                except httpx.TransportError:  # accepted by a worker that was stopping
                    continue

    (folder / "sent").write_bytes(b"")
    with Collector() as collector, socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"-m gunicorn app:app --bind fd://{listener.fileno()} --workers {WORKERS}"
        command += " --worker-class uvicorn_worker.UvicornWorker --no-control-socket"
        options = {"pass_fds": [listener.fileno()], "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        with started_app(folder, set_up + SERVICE, *command.split(), **options) as master:
            with ThreadPoolExecutor() as users:
                try:
                    for _ in range(8):
                        users.submit(visit, f"http://127.0.0.1:{listener.getsockname()[1]}")
                    wait_until(lambda: len(served_by) == WORKERS)
                    for number, worker in enumerate(psutil.Process(master.pid).children(), 1):
                        worker.terminate()
                        wait_until(lambda number=number: len(served_by) == WORKERS + number)
                finally:
                    over.set()
            master.terminate()
            master.wait()
    return compare(
        f"Rolling restart of {WORKERS} workers, {name}", (folder / "sent").stat().st_size, collector
    )


def outage(folder):
    calls = 50 * (OUTAGE_SECONDS + 10)
    code = f"""
        instrument()
        began = time.monotonic()
        print()
        for number in range({calls}):
            time.sleep(max(0, began + number / 50 - time.monotonic()))
            call()
        """
    collector = Collector().__enter__()
    with started_app(folder, code, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) as app:
        app.stdout.readline()
        time.sleep(5)
        collector.__exit__()
        time.sleep(OUTAGE_SECONDS)
        with collector:
            app.wait()
    return compare(f"A {OUTAGE_SECONDS} s outage at 50 calls a second", calls, collector)


def distance(folder):
    """Long enough to overflow the queue, if export did not keep up."""
    calls = 30_000
    code = f"""
        instrument()
        began = time.monotonic()
        for _ in range({calls}):
            call()
        print({calls} / (time.monotonic() - began))
        """
    with (
        Collector(delay=0.3) as collector,
        started_app(folder, code, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) as app,
    ):
        rate, ended_at = float(app.stdout.readline()), time.monotonic()
        app.wait()
        seconds = time.monotonic() - ended_at
    title = f"A collector 300 ms away, {rate:,.0f} calls a second, {seconds:.1f} s to exit"
    return compare(title, calls, collector) and rate > MIN_CALLS_PER_SECOND


def exit_time(folder):
    silent = partial(http_receiver, Script(before_headers=[600.0]))
    cases = [
        ("dead", refusing_url, "http/protobuf", "our export"),
        ("dead", refusing_url, "grpc", "our export"),
        ("silent", silent, "http/protobuf", "our export"),
        ("silent", partial(grpc_receiver, silent=True), "grpc", "our export"),
        ("silent", silent, "http/protobuf", "the app's provider"),
    ]
    times = []
    for state, collector, protocol, name in cases:
        # In an ordinary exit, the app's provider takes its own time.
        for ending in ("SIGTERM", "return") if name == "our export" else ("SIGTERM",):
            times.append(time_exit(folder, collector, protocol, SET_UPS[name], ending))
            print(f"Exit by {ending}, {state} collector, {protocol}, {name}: {times[-1]:.2f} s", flush=True)
    return max(times) < MAX_EXIT_SECONDS


def time_exit(folder, collector, protocol, set_up, ending):
    code = (
        set_up + "for _ in range(300): call()\nprint()\n" + ("time.sleep(600)" if ending == "SIGTERM" else "")
    )
    with collector() as receiver:
        url = getattr(receiver, "url", receiver)
        with started_app(
            folder, code, OTEL_EXPORTER_OTLP_ENDPOINT=url, OTEL_EXPORTER_OTLP_PROTOCOL=protocol
        ) as app:
            app.stdout.readline()
            began = time.monotonic()
            if ending == "SIGTERM":
                app.send_signal(signal.SIGTERM)
            app.wait()
            return time.monotonic() - began


_SLOW_SERVER = """
    import asyncio
    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(b"HTTP/1.1 200 OK\\r\\ncontent-type: text/event-stream\\r\\n\\r\\n")
        for _ in range(32):
            await asyncio.sleep(1)
            writer.write(b'data: {"choices":[{"delta":{"content":"Hi"}}]}\\n\\n')
        writer.close()
    async def main():
        server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2000)
        print(server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()
    asyncio.run(main())
    """


def stall(folder):
    """The loop is watched from when all the streams run, over real sockets, until each is listed twice."""
    code = """
        import aiohttp, asyncio
        async def read(session):
            body = {"model": "m", "stream": True}
            async with session.post(f"http://127.0.0.1:{PORT}/v1/chat/completions", json=body) as response:
                async for _ in response.content:
                    pass
        async def main():
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                calls = []
                for _ in range(2000):
                    calls.append(asyncio.create_task(read(session)))
                    await asyncio.sleep(0.0015)
                longest, until = 0, time.monotonic() + 23
                while (before := time.monotonic()) < until:
                    await asyncio.sleep(0.001)
                    longest = max(longest, time.monotonic() - before)
                print(longest)
                await asyncio.gather(*calls)
        asyncio.run(main())
        """
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with subprocess.Popen([sys.executable, "-c", dedent(_SLOW_SERVER)], stdout=subprocess.PIPE) as server:
        try:
            code = f"PORT = {int(server.stdout.readline())}{dedent(code)}"
            set_ups = "", "instrument(file='stall')\n"
            rounds = [[float(run_app(folder, each + code).stdout) for each in set_ups] for _ in range(3)]
        finally:
            server.terminate()
    without, with_us = map(median, zip(*rounds, strict=True))
    print(
        f"Longest stall with 2,000 streams: {with_us * 1000:.0f} ms, and {without * 1000:.0f} ms without us"
    )
    return with_us <= 2 * without


def main(names):
    parts = {"restart": restart, "outage": outage, "distance": distance, "exit": exit_time, "stall": stall}
    if not set(names) <= set(parts):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in names or parts if not parts[name](Path(folder))]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
