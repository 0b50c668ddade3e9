"""What each scenario's app starts with, as `from kit import *`. The runner copies it beside the app.

With the library off, its functions do nothing here and it is never imported. The library and httpx are
imported on first use, so that an app decides what comes before them.
"""

import _signal
import gc
import os
import posix
import signal
import sys
import threading
import time
from contextlib import nullcontext

ON = os.environ["HOSTS_LIBRARY"] == "on"
CHAT = {"model": "m", "stream": True}
_URL = "http://llm.invalid/v1/chat/completions"  # only a mock transport sees it
_REPLY = [b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n', b"data: [DONE]\n\n"]


def _public(name, when_off):
    return lambda *arguments, **options: (
        getattr(__import__("otel_prefilltap"), name)(*arguments, **options) if ON else when_off(*arguments)
    )


instrument = _public("instrument", lambda: None)
uninstrument = _public("uninstrument", lambda: None)
flush = _public("flush", lambda timeout: True)
tenant = _public("tenant", nullcontext)
TapTransport = _public("TapTransport", lambda transport: transport)


def instrument_own_provider():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    instrument(tracer_provider=provider)


def say(*words):
    """Print with no buffer and no lock, so that it is safe in a signal handler."""
    posix.write(1, " ".join(map(str, words)).encode() + b"\n")


def call(name="acme", *, stream=False, wrap=lambda transport: transport):
    import httpx

    client = httpx.Client(
        transport=wrap(httpx.MockTransport(lambda _: httpx.Response(200, content=iter(_REPLY))))
    )
    with tenant(name):
        response = client.send(client.build_request("POST", _URL, json=CHAT), stream=stream)
    say("called", name, response.status_code)
    return response


async def async_call(name="acme"):
    import httpx

    async def reply():
        for chunk in _REPLY:
            yield chunk

    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=reply()))
    async with httpx.AsyncClient(transport=transport) as client:
        with tenant(name):
            say("called", name, (await client.post(_URL, json=CHAT)).status_code)


def send(*names):
    """Ask the runner for these signals."""
    say("send", *names)


def idle():
    while True:
        time.sleep(0.05)  # Python overlooks a signal that comes just as a sleep begins.


def until(condition):
    while not condition():
        time.sleep(0.01)


def terminated():
    send("SIGTERM")
    idle()


def in_thread(work, daemon=False):
    thread = threading.Thread(target=work, daemon=daemon)
    thread.start()
    return thread


def after_the_main_thread():
    threading.main_thread().join()
    time.sleep(0.2)  # Python overlooks a signal that comes just as it begins to wait for this thread.


def in_child(work):
    """Fork, do the work in the child, and print how the child ended."""
    if (pid := os.fork()) == 0:
        work()
        os._exit(0)
    say("child ended with", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def thread_count():
    return len(os.listdir("/proc/self/task"))


def signals(kind):
    """The standard signals that the kernel lists as SigCgt (caught), SigBlk (blocked) or SigIgn (ignored)."""
    with open("/proc/self/status") as status:
        mask = int(status.read().split(kind + ":")[1].split()[0], 16)
    return [number for number in range(1, 32) if mask >> number - 1 & 1]


def _functions():
    return {
        (each.__name__, *pair)
        for each in (os, signal, _signal)
        for pair in vars(each).items()
        if callable(pair[1])
    }


_FUNCTIONS_AT_START = _functions()


def say_footprint():
    say("replaced", sorted(f"{module}.{name}" for module, name, _ in _functions() - _FUNCTIONS_AT_START))
    say("caught", signals("SigCgt"), "blocked", signals("SigBlk"), "ignored", signals("SigIgn"))
    say("wake-up descriptor", signal.set_wakeup_fd(-1), "gc callbacks", len(gc.callbacks))
    say("imported though off", not ON and "otel_prefilltap" in sys.modules)
