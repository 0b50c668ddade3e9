"""Run a small app in a process of its own."""

import os
import subprocess
import sys
from textwrap import dedent

PRELUDE = """
import os, sys, time
import httpx
from otel_prefilltap import flush, instrument, tenant
from otel_prefilltap import _process as process
from otel_prefilltap._telemetry.export import outbox

# So that a busy machine is not taken for a slow collector.
USUAL_EXIT_SECONDS, process.EXIT_SECONDS, outbox._PRECARIOUS_SECONDS = process.EXIT_SECONDS, 30, 30

URL = "http://llm.invalid/v1/chat/completions"
REPLY = [b'data: {"choices":[{"delta":{"content":"Hi"}}]}\\n\\n', b"data: [DONE]\\n\\n"]
client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=iter(REPLY))))

def call(name="acme", stream=False):
    with tenant(name):
        request = client.build_request("POST", URL, json={"model": "m", "stream": True})
        return client.send(request, stream=stream)
"""


def run_app(folder, code, *, prelude=PRELUDE, launcher=(), timeout=50, **variables):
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
