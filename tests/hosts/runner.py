"""Run a scenario's app in a process of its own, with the library off or on."""

import os
import re
import select
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from textwrap import dedent

import grpc
import trustme

from tests.support.receivers import Received, Traces, grpc_receiver, http_receiver, read_file
from tests.support.server import Script, refusing_url, serve

HUNG = "hung"
HUNG_AFTER_SECONDS = 20  # without a line of output
SECONDS_BETWEEN_SIGNALS = 0.3
ROOT = Path(__file__).parents[2]
# With these, only a flush or an exit exports, and an exit that waits for a silent collector hangs.
PATIENT = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}


@dataclass
class Scenario:
    name: str
    code: str  # It can use all that is in kit.py.
    status: int = 0
    arrive: str | None = None  # The tenants whose calls must arrive, between spaces.
    warns: str = ""  # One of our warnings must hold these words.
    collector: str = "http"  # A key of COLLECTORS.
    variables: dict = field(default_factory=dict)  # "{address}" stands for the collector's host and port.
    first: str = ""  # Code that runs before the kit is imported.
    llm: str = ""  # "http" or "https" starts a real server, at the variable LLM_URL.
    needs_python_312: bool = False
    max_exit_seconds: float = 2.0  # Only benchmarks/exits.py checks it.

    @property
    def python(self):
        return os.environ.get("HOSTS_PYTHON_312") if self.needs_python_312 else sys.executable


@dataclass
class Outcome:
    status: int | str
    stdout: list
    stderr: list  # Our warnings are left out.
    warnings: list
    calls: list
    tenants: list
    exit_seconds: float  # From the app's last line, which may be its request for a signal.


@contextmanager
def _over_http(folder, *scripts):
    with http_receiver(*scripts) as receiver:
        yield receiver.url, {}, lambda: receiver


@contextmanager
def _over_grpc(folder, silent=False):
    with grpc_receiver(silent) as receiver:
        yield receiver.url, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, lambda: receiver


@contextmanager
def _over_unix_socket(folder):
    def export(body, context):
        requests.append((Traces.FromString(body), None, {}))
        return b""

    requests, url = [], f"unix://{folder}/otlp"
    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService",
        {"Export": grpc.unary_unary_rpc_method_handler(export)},
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    server.add_insecure_port(url)
    server.start()
    try:
        yield url, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, lambda: Received(url, requests)
    finally:
        server.stop(0).wait()


@contextmanager
def _refusing(folder):
    with refusing_url() as url:
        yield url, {}, Received


@contextmanager
def _to_file(folder):
    path = folder / "traces.jsonl"
    with refusing_url() as url:
        variables = {"OTEL_PYTHON_PREFILLTAP_FILE": str(path)}
        yield url, variables, lambda: read_file(path) if path.exists() else Received()


# Each gives an endpoint, more variables, and a function that returns what has arrived.
COLLECTORS = {
    "http": _over_http,
    "grpc": _over_grpc,
    "unix": _over_unix_socket,
    "file": _to_file,
    "refusing": _refusing,
    "silent": lambda folder: _over_http(folder, Script(before_headers=[600.0])),
    "silent grpc": lambda folder: _over_grpc(folder, silent=True),
}


def run(scenario, folder, *, on):
    """The app imports the library from PYTHONPATH if it is there, and else from this checkout."""
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("kit.py"), folder)
    parts = (scenario.first, "from kit import *", scenario.code, "say('the last line')")
    (folder / "app.py").write_text("\n".join(map(dedent, parts)))
    with ExitStack() as stack:
        url, variables, read_received = stack.enter_context(COLLECTORS[scenario.collector](folder))
        address = url.partition("://")[2]
        environment = {
            **{name: value for name, value in os.environ.items() if _is_inherited(name)},
            **PATIENT,
            **variables,
            **(stack.enter_context(_llm(scenario.llm, folder)) if scenario.llm else {}),
            "HOSTS_LIBRARY": "on" if on else "off",
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "PYTHONPYCACHEPREFIX": _bytecode_folder().name,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            **{name: value.format(address=address) for name, value in scenario.variables.items()},
        }
        status, stdout, exit_seconds = _run_to_end(scenario.python, folder, environment)
        received = read_received()
    stderr = _lines((folder / "stderr").read_bytes(), folder)
    warnings = [line for line in stderr if "otel-prefilltap:" in line]
    stderr = [line for line in stderr if line not in warnings]
    calls, tenants = ([], []) if scenario.arrive is None else (received.calls(), received.tenants())
    return Outcome(status, _lines(stdout, folder), stderr, warnings, calls, tenants, exit_seconds)


def _is_inherited(variable):
    return not re.fullmatch(r"OTEL_.*|.*_PROXY|PYTHONUNBUFFERED|PYTHONDONTWRITEBYTECODE", variable.upper())


@cache
def _bytecode_folder():
    """The apps share it, as compiling what they import would take most of their time."""
    return tempfile.TemporaryDirectory()


@contextmanager
def _llm(scheme, folder):
    tls, variables = None, {}
    if scheme == "https":
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        variables = {"REQUESTS_CA_BUNDLE": str(folder / "ca.pem")}
    with serve(tls=tls) as server:
        yield {"LLM_URL": server.chat_url, **variables}


def _run_to_end(python, folder, environment):
    """The app has ended once it has exited and no child of its own still holds its stdout."""
    with (
        open(folder / "stderr", "wb") as stderr,
        subprocess.Popen(
            [python, "app.py"],
            cwd=folder,
            env=environment,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        ) as app,
    ):
        status, stdout, last_line_at = HUNG, b"", time.monotonic()
        try:
            while select.select([app.stdout], [], [], HUNG_AFTER_SECONDS)[0]:
                if not (line := app.stdout.readline()):
                    with suppress(subprocess.TimeoutExpired):
                        status = app.wait(HUNG_AFTER_SECONDS)
                    break
                stdout, last_line_at = stdout + line, time.monotonic()
                if line.startswith(b"send "):
                    _send_signals(app, line.decode().split()[1:])
            return status, stdout, time.monotonic() - last_line_at
        finally:
            with suppress(ProcessLookupError):
                os.killpg(app.pid, signal.SIGKILL)


def _send_signals(app, names):
    for index, name in enumerate(names):
        with suppress(subprocess.TimeoutExpired):
            app.wait(SECONDS_BETWEEN_SIGNALS if index else 0)
        app.send_signal(signal.Signals[name])


def _lines(output, folder):
    text = output.decode(errors="replace").replace(str(folder), ".")
    return re.sub(r"pid=\d+|0x[0-9a-f]{6,}", "N", text).splitlines()
