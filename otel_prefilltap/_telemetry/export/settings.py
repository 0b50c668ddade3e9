"""Where OTLP goes and how, from an option or OpenTelemetry's standard variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from ... import _names as names

Signal = Literal["traces", "metrics"]

USER_AGENT = f"otel-prefilltap/{names.VERSION}"
DEFAULT_ENDPOINT = "http://localhost:4318"
_GRPC_PORT = 4317
_DEFAULT_TIMEOUT_SECONDS = 10.0
_MAX_TIMEOUT_SECONDS = 1e6  # sockets refuse to wait much longer


@dataclass(frozen=True)
class OtlpSettings:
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
        url = urlsplit(self.url if "//" in self.url else f"//{self.url}")
        return url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl().lstrip("/")

    def load_credentials(self) -> Any:
        """A session or a channel's credentials, from a provider such as Google Cloud's."""
        if self.credential_provider is None:
            return None
        providers = entry_points(group="opentelemetry_otlp_credential_provider")
        return providers[self.credential_provider].load()()


def read_settings(signal: Signal, endpoint: str | None) -> OtlpSettings:
    variable, protocol = _read(signal, "PROTOCOL")
    protocol = protocol.lower()
    if protocol not in ("", "grpc", "http/protobuf", "http/json"):  # an HTTP receiver takes both encodings
        raise ValueError(f"{variable} must be 'http/protobuf' or 'grpc', not {protocol!r}")
    if endpoint is not None:
        return _settings(signal, "endpoint", endpoint, protocol)
    variable, url = _read(signal, "ENDPOINT")
    default = f"http://localhost:{_GRPC_PORT}" if protocol == "grpc" else DEFAULT_ENDPOINT
    return _settings(signal, variable, url or default, protocol)


def read_every_call_settings(url: str) -> OtlpSettings:
    """The standard variables describe the app's usual receiver, so its keys and protocol go to no other."""
    settings, usual = _settings("traces", "every_call", url, ""), read_settings("traces", None)
    if urlsplit(url)[:2] == urlsplit(usual.url)[:2]:
        settings = read_settings("traces", url)
    else:
        settings = replace(settings, headers={}, credential_provider=None)
    own_headers = _parse_headers(os.environ.get("OTEL_PYTHON_PREFILLTAP_EVERY_CALL_HEADERS", ""))
    return replace(settings, headers=settings.headers | own_headers)


def _settings(signal: Signal, given_by: str, url: str, protocol: str) -> OtlpSettings:
    url = url.strip()
    # For gRPC, the variables may hold a bare host and port.
    is_grpc = protocol == "grpc" or url.endswith(f":{_GRPC_PORT}")
    is_bare = "//" not in url and given_by.startswith("OTEL_") and is_grpc
    try:
        parts = urlsplit(f"https://{url}" if is_bare else url)
        is_grpc = protocol == "grpc" or (parts.port == _GRPC_PORT and not protocol)
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"\s", url):
            raise ValueError
    except ValueError:  # the URL may hold a password, so it is not repeated
        raise ValueError(f"{given_by} must be an http or https URL, such as {DEFAULT_ENDPOINT!r}") from None
    if not is_grpc and signal.upper() not in given_by:  # a signal's own variable holds the whole URL
        base = parts.path.rstrip("/").removesuffix("/v1/traces")
        url = parts._replace(path=f"{base}/v1/{signal}").geturl()

    provider = f"OTEL_PYTHON_EXPORTER_OTLP_{'GRPC' if is_grpc else 'HTTP'}_"
    return OtlpSettings(
        url,
        is_grpc,
        insecure=_read(signal, "INSECURE")[1].lower() == "true" if is_bare else parts.scheme == "http",
        timeout=_read_timeout(signal),
        compression=_read_compression(signal),
        certificate=_read(signal, "CERTIFICATE")[1] or None,
        client_certificate=_read(signal, "CLIENT_CERTIFICATE")[1] or None,
        client_key=_read(signal, "CLIENT_KEY")[1] or None,
        headers=_parse_headers(_read(signal, "HEADERS")[1]),
        credential_provider=_read(signal, "CREDENTIAL_PROVIDER", provider)[1] or None,
    )


def _read(signal: Signal, name: str, prefix: str = "OTEL_EXPORTER_OTLP_") -> tuple[str, str]:
    """The variable that applies, the signal's own or else the general one, and its value."""
    own = f"{prefix}{signal.upper()}_{name}"
    variable = own if os.environ.get(own, "").strip() else prefix + name
    return variable, os.environ.get(variable, "").strip()


def _read_timeout(signal: Signal) -> float:
    variable, value = _read(signal, "TIMEOUT")
    try:
        return min(max(0.0, float(value or 0)) or _DEFAULT_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS)
    except ValueError:
        raise ValueError(f"{variable} must be a number of seconds, not {value!r}") from None


def _read_compression(signal: Signal) -> str | None:
    variable, value = _read(signal, "COMPRESSION")
    if value.lower() not in ("", "none", "gzip", "deflate"):
        raise ValueError(f"{variable} must be 'gzip', 'deflate' or 'none', not {value!r}")
    return None if value.lower() in ("", "none") else value.lower()


def _parse_headers(value: str) -> dict[str, str]:
    """`name=value` pairs between commas. OpenTelemetry's parser would log a malformed one, key and all."""
    pairs = (pair.partition("=") for pair in value.split(","))
    return {unquote(name).strip().lower(): unquote(text).strip() for name, equals, text in pairs if equals}
