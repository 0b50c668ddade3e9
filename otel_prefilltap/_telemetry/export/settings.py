"""Where OTLP goes and how, from an option or OpenTelemetry's standard variables."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from ... import _names as names
from ..._process import clock, shutdown
from ..variables import read_variable

Signal = Literal["traces", "metrics"]
Post = Callable[[bytes], bytes]  # sends a request once and returns the answer, or raises ExportError

USER_AGENT = f"otel-prefilltap/{names.VERSION}"
DEFAULT_ENDPOINT = "http://localhost:4318"
WANTED_ENDPOINT = f"an http or https URL, such as {DEFAULT_ENDPOINT!r}, or a gRPC target"
_GRPC_PORT = 4317
_GRPC_TARGET = re.compile(r"(grpcs?|tls|dns|xds|unix):/|(unix-abstract|ipv[46]):")
_DEFAULT_TIMEOUT_SECONDS = 10.0
_MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 0.001, 1e6  # sockets refuse to wait for nothing, or much longer
# An HTTP receiver takes both encodings.
_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http", "http/json": "http"}
_COMPRESSIONS = {"gzip": "gzip", "deflate": "deflate", "none": None}


@dataclass(frozen=True)
class OtlpSettings:
    signal: Signal
    url: str
    is_grpc: bool
    insecure: bool  # gRPC without TLS
    timeout: float
    compression: str | None
    certificate: str | None
    client_certificate: str | None
    client_key: str | None
    headers: dict[str, str] = field(repr=False)
    credential_provider: str | None

    def __str__(self) -> str:
        """The URL, without the parts that may hold a secret."""
        return re.sub(r"[^/]*@|[?#].*", "", self.url)

    def load_client(self) -> Callable[[], Post]:
        """Import the library that sends, and return what connects with it.

        Call this at the first call. Any earlier, and gevent could no longer patch `ssl` under that library.
        And not on our own thread, where a fork by the app could leave the import half done.
        """
        module = import_module(".senders.grpc" if self.is_grpc else ".senders.http", __package__)
        return partial(module.Client, self)

    def load_credentials(self) -> Any:
        """A session or a channel's credentials, from a provider such as Google Cloud's."""
        if self.credential_provider is None:
            return None
        providers = entry_points(group="opentelemetry_otlp_credential_provider")
        return providers[self.credential_provider].load()()

    def seconds_allowed(self) -> float:
        """For one attempt. An exit that could start no thread makes the attempt itself, and must not wait."""
        return max(_MIN_TIMEOUT_SECONDS, min(self.timeout, shutdown.state.get().deadline - clock()))


def read_settings(signal: Signal, endpoint: str | None) -> OtlpSettings | None:
    """None if there is no `endpoint`, and the variable that stands in for it is bad."""
    if endpoint is not None:
        return settings_for(endpoint, "endpoint", signal)
    variable = _variable(signal, "ENDPOINT")
    if not _read(signal, "ENDPOINT"):
        default = f"http://localhost:{_GRPC_PORT}" if _read_protocol(signal) == "grpc" else DEFAULT_ENDPOINT
        return settings_for(default, "endpoint", signal)
    return read_variable(variable, lambda url: settings_for(url, variable, signal), WANTED_ENDPOINT)


def read_every_call_settings(url: str) -> OtlpSettings:
    """The standard variables describe the app's usual receiver, so its keys and protocol go to no other."""
    usual = read_settings("traces", None)
    is_usual = usual is not None and urlsplit(url)[:2] == urlsplit(usual.url)[:2] and bool(urlsplit(url)[1])
    settings = settings_for(url, "every_call", "traces", obeys_protocol=is_usual)
    if not is_usual:
        settings = replace(settings, headers={}, credential_provider=None)
    own_headers = _parse_headers(os.environ.get("OTEL_PYTHON_PREFILLTAP_EVERY_CALL_HEADERS", ""))
    return replace(settings, headers=settings.headers | own_headers)


def settings_for(url: str, given_by: str, signal: Signal, *, obeys_protocol: bool = True) -> OtlpSettings:
    url = url.strip()
    protocol = _read_protocol(signal) if obeys_protocol else None
    # For gRPC, the variables may hold a bare host and port.
    is_bare = "//" not in url and given_by.startswith("OTEL_")
    try:
        parts = urlsplit(url)
        is_http_url = parts.scheme in ("http", "https") and parts.hostname
        has_grpc_port = parts.port == _GRPC_PORT if is_http_url else url.endswith(f":{_GRPC_PORT}")
        is_target = _GRPC_TARGET.match(url)
        is_grpc = protocol == "grpc" or (not protocol and bool(has_grpc_port or is_target))
        if not (is_http_url or (is_grpc and (is_bare or is_target))) or re.search(r"\s", url):
            raise ValueError
    except ValueError:  # the URL may hold a password, so it is not repeated
        raise ValueError(f"{given_by} must be {WANTED_ENDPOINT}") from None
    if not is_grpc and signal.upper() not in given_by:  # a signal's own variable holds the whole URL
        base = parts.path.rstrip("/").removesuffix("/v1/traces")
        url = parts._replace(path=f"{base}/v1/{signal}").geturl()

    says_insecure = (_read(signal, "INSECURE") or "").lower() == "true"
    timeout = read_variable(_variable(signal, "TIMEOUT"), float, "a number of seconds")
    provider = f"OTEL_PYTHON_EXPORTER_OTLP_{'GRPC' if is_grpc else 'HTTP'}_"
    return OtlpSettings(
        signal,
        url,
        is_grpc,
        insecure=parts.scheme == "http" or (says_insecure and parts.scheme not in ("https", "grpcs", "tls")),
        timeout=min(timeout, _MAX_TIMEOUT_SECONDS) if timeout and timeout > 0 else _DEFAULT_TIMEOUT_SECONDS,
        compression=_read_choice(signal, "COMPRESSION", _COMPRESSIONS),
        certificate=_read(signal, "CERTIFICATE"),
        client_certificate=_read(signal, "CLIENT_CERTIFICATE"),
        client_key=_read(signal, "CLIENT_KEY"),
        headers=_parse_headers(_read(signal, "HEADERS") or ""),
        credential_provider=_read(signal, "CREDENTIAL_PROVIDER", provider),
    )


def _variable(signal: Signal, name: str, prefix: str = "OTEL_EXPORTER_OTLP_") -> str:
    """The one that applies: the signal's own, or else the general one."""
    own = f"{prefix}{signal.upper()}_{name}"
    return own if os.environ.get(own, "").strip() else prefix + name


def _read(signal: Signal, *name: str) -> str | None:
    return read_variable(_variable(signal, *name), str, "text")


def _read_choice(signal: Signal, name: str, choices: dict[str, Any]) -> str | None:
    return read_variable(_variable(signal, name), lambda value: choices[value.lower()], " or ".join(choices))


def _read_protocol(signal: Signal) -> str | None:
    return _read_choice(signal, "PROTOCOL", _PROTOCOLS)


def _parse_headers(value: str) -> dict[str, str]:
    """`name=value` pairs between commas. OpenTelemetry's parser would log a malformed one, key and all."""
    pairs = (pair.partition("=") for pair in value.split(","))
    return {unquote(name).strip().lower(): unquote(text).strip() for name, equals, text in pairs if equals}
