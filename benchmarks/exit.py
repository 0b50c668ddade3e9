"""How long an exit takes, and what is lost, with the collector healthy, slow, silent or down.

python -m benchmarks.exit
"""

import os
import statistics
import subprocess
import sys
import time

from tests.support.receivers import ACCEPT, grpc_receiver, http_receiver
from tests.support.server import Script, refusing_url

CALLS = 5000
ROUNDS = 3
APP = f"""
import sys, httpx
from otel_prefilltap import instrument

instrument(endpoint=sys.argv[1])
reply = [b'data: {{"choices":[{{"delta":{{"content":"Hi"}}}}]}}\\n\\n', b"data: [DONE]\\n\\n"]
client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=iter(reply))))
url, body = "http://llm.invalid/v1/chat/completions", {{"model": "m", "stream": True}}
burst = [client.send(client.build_request("POST", url, json=body), stream=True) for _ in range({CALLS})]
for response in burst:
    response.read()
print(flush=True)
"""


def answering_after(seconds):
    return http_receiver(Script([], headers=ACCEPT.headers, before_headers=[seconds]))


COLLECTORS = [
    ("healthy", "http/protobuf", http_receiver),
    ("healthy", "grpc", grpc_receiver),
    ("answers in 0.1 s", "http/protobuf", lambda: answering_after(0.1)),
    ("answers in 0.5 s", "http/protobuf", lambda: answering_after(0.5)),
    ("silent", "http/protobuf", lambda: answering_after(600.0)),
    ("silent", "grpc", lambda: grpc_receiver(silent=True)),
    ("down", "http/protobuf", refusing_url),
    ("down", "grpc", refusing_url),
]


def measure(protocol, collector):
    """Seconds from the app's last line to the end of its process, calls received, and lines logged."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with collector() as receiver:
        command = [sys.executable, "-c", APP, getattr(receiver, "url", receiver)]
        variables["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as app:
            app.stdout.readline()
            started_at = time.perf_counter()
            _, logged = app.communicate()
            seconds = time.perf_counter() - started_at
        return seconds, 0 if isinstance(receiver, str) else len(receiver.calls()), len(logged.splitlines())


def main():
    print(f"A burst of {CALLS:,} calls, then exit; {ROUNDS} rounds.\n")
    print("| Collector | Protocol | Exit, median | Exit, longest | Fewest calls received | Most log lines |")
    print("|---|---|---|---|---|---|")
    for name, protocol, collector in COLLECTORS:
        seconds, received, lines = zip(*(measure(protocol, collector) for _ in range(ROUNDS)), strict=True)
        times = f"{statistics.median(seconds):.1f} s | {max(seconds):.1f} s"
        print(f"| {name} | {protocol} | {times} | {min(received):,} | {max(lines)} |", flush=True)


if __name__ == "__main__":
    main()
