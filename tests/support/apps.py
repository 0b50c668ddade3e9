"""Run a small app in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from textwrap import dedent

PRELUDE = """
import os, sys, time
import httpx
from otel_prefilltap import flush, instrument, tenant

URL = "http://llm.invalid/v1/chat/completions"
REPLY = [b'data: {"choices":[{"delta":{"content":"Hi"}}]}\\n\\n', b"data: [DONE]\\n\\n"]
client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=iter(REPLY))))

def call(name="acme", stream=False):
    with tenant(name):
        request = client.build_request("POST", URL, json={"model": "m", "stream": True})
        return client.send(request, stream=stream)
"""


# For tests that are not about the time limit, so that a busy machine is not taken for a silent collector.
PATIENT_PRELUDE = (
    PRELUDE + "from otel_prefilltap._process import shutdown; shutdown._State.seconds_left = 30\n"
)
SET_UPS = {
    "our export": "instrument()\n",
    "the app's provider": """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
instrument(tracer_provider=provider)
""",
}


def run_app(folder, code, *, prelude=PATIENT_PRELUDE, launcher=(), timeout=50, **variables):
    """It runs in `folder`, and must succeed."""
    (folder / "app.py").write_text(prelude + dedent(code))
    result = subprocess.run(
        [*launcher, sys.executable, "-W", "ignore::DeprecationWarning", "app.py"],  # of forking with threads
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stderr
    return result


@contextmanager
def started_app(folder, code, *arguments, prelude=PRELUDE, pass_fds=(), **variables):
    """Write `app.py`, and start Python with the arguments or else with that. It is killed at the end."""
    (folder / "app.py").write_text(prelude + dedent(code))
    with subprocess.Popen(
        [sys.executable, "-u", "-W", "ignore::DeprecationWarning", *(arguments or ["app.py"])],
        cwd=folder,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        pass_fds=pass_fds,
        start_new_session=True,
    ) as app:
        try:
            yield app
        finally:
            with suppress(ProcessLookupError):
                os.killpg(app.pid, signal.SIGKILL)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result
