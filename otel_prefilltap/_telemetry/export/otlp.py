"""Where OTLP goes and how, from an option or the standard variables."""

from __future__ import annotations

import logging
import os
import re
import socket
from dataclasses import dataclass
from importlib import import_module
from threading import current_thread
from typing import Any, Literal
from urllib.parse import urlsplit
from uuid import uuid4

from opentelemetry.sdk.resources import (
    HOST_NAME,
    PROCESS_PARENT_PID,
    PROCESS_PID,
    SERVICE_INSTANCE_ID,
    SERVICE_NAME,
    Resource,
)

from ... import _process as process
from ..._wire.values import text

Signal = Literal["traces", "metrics"]

THREAD_NAME = "prefilltap-export"
DEFAULT_ENDPOINT = "http://localhost:4318"
_GRPC_PORT = 4317
_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}


@dataclass(frozen=True)
class Target:
    url: str
    exporter_class: Any

    def __str__(self) -> str:
        url = urlsplit(self.url if "//" in self.url else f"//{self.url}")
        return url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl().lstrip("/")

    def exporter(self) -> Any:
        """The exporter reads the other variables itself: headers, certificates, compression, timeout."""
        return self.exporter_class(endpoint=self.url)


def find_target(signal: Signal, endpoint: str | None) -> Target:
    exact_variable = f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT"
    given_by, url = "endpoint", endpoint
    if url is None:
        given_by = exact_variable if os.environ.get(exact_variable) else "OTEL_EXPORTER_OTLP_ENDPOINT"
        url = os.environ.get(given_by) or None
    protocol = _protocol(signal)
    if url is None:
        url = f"http://localhost:{_GRPC_PORT}" if protocol == "grpc" else DEFAULT_ENDPOINT
    url = url.strip()

    # For gRPC, the variables may hold a bare host and port.
    bare = "//" not in url and endpoint is None and (protocol == "grpc" or url.endswith(f":{_GRPC_PORT}"))
    try:
        parts = urlsplit(f"http://{url}" if bare else url)
        port = parts.port
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"\s", url):
            raise ValueError
    except ValueError:  # the URL may hold a password, so it is not repeated
        raise ValueError(f"{given_by} must be an http or https URL, such as {DEFAULT_ENDPOINT!r}") from None

    grpc = protocol == "grpc" or (protocol is None and port == _GRPC_PORT)
    if not grpc and given_by != exact_variable:
        base = parts.path.rstrip("/").removesuffix("/v1/traces")
        url = parts._replace(path=f"{base}/v1/{signal}").geturl()
    module, name = _EXPORTERS[signal]
    exporters = import_module(f"opentelemetry.exporter.otlp.proto.{'grpc' if grpc else 'http'}.{module}")
    _quieten_exporters()
    return Target(url, getattr(exporters, name))


class _Resource(Resource):
    def __hash__(self) -> int:
        """Encoders hash the resource of every span, and the SDK's hash writes it out as JSON."""
        return 0


def process_resource(service_name: str | None) -> process.PerProcess[Resource]:
    """Detectors run now, as at exit they could start no thread. A forked child gets ids of its own."""
    name = text(service_name)
    found, pid = Resource.create({SERVICE_NAME: name} if name else {}), os.getpid()
    # Without the host, a report could not tell one machine's `localhost:8000` from another's.
    attributes = {HOST_NAME: socket.gethostname(), **found.attributes}

    def make() -> Resource:
        own = dict(attributes)
        if os.getpid() != pid:
            ids: dict[str, Any] = {
                SERVICE_INSTANCE_ID: str(uuid4()),
                PROCESS_PID: os.getpid(),
                PROCESS_PARENT_PID: os.getppid(),
            }
            own |= {key: value for key, value in ids.items() if key in own}
        return _Resource(own, found.schema_url)

    return process.PerProcess(make)


def _protocol(signal: Signal) -> str | None:
    for variable in (f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := os.environ.get(variable, "").strip().lower():
            if protocol not in ("grpc", "http/protobuf", "http/json"):  # an HTTP receiver takes both
                raise ValueError(f"{variable} must be 'http/protobuf' or 'grpc', not {protocol!r}")
            return protocol
    return None


def _not_ours(record: logging.LogRecord) -> bool:
    return current_thread().name != THREAD_NAME


def _quieten_exporters() -> None:
    """They log every retry. On our threads that is dropped, and we say once what it comes to."""
    for name in list(logging.Logger.manager.loggerDict):
        if name.startswith("opentelemetry.exporter."):
            logging.getLogger(name).addFilter(_not_ours)
