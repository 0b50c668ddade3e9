"""OTLP over HTTP. We post ourselves, as the SDK's exporter tells neither the status nor `Retry-After`."""

from __future__ import annotations

import gzip
import socket
import ssl
import time
import zlib
from collections.abc import Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import Any

import requests

from ..settings import USER_AGENT, OtlpSettings
from ..spans import PlainSpan
from . import NO_ANSWER, ExportError
from .protobuf import count_rejected_spans, encode_request

_RETRYABLE = {408, 429, 502, 503, 504}  # the OTLP specification's, and a proxy's timeout
_TOO_LARGE = 413
_COMPRESSORS = {"gzip": lambda body: gzip.compress(body, 1), "deflate": lambda body: zlib.compress(body, 1)}
_CAUSES: dict[type[BaseException], str] = {
    ConnectionRefusedError: "connection refused",
    socket.gaierror: "unknown host",
    ssl.SSLError: "TLS failed",
    TimeoutError: NO_ANSWER,
}


class HttpSender:
    def __init__(self, settings: OtlpSettings, resource: Mapping[str, Any]) -> None:
        self._settings = settings
        self._resource = resource
        self._session: requests.Session = settings.load_credentials() or requests.Session()
        self._session.headers.update({"user-agent": USER_AGENT, **settings.headers})
        self._session.headers["content-type"] = "application/x-protobuf"
        if settings.compression:
            self._session.headers["content-encoding"] = settings.compression

    def __call__(self, spans: Sequence[PlainSpan]) -> int:
        settings, body = self._settings, encode_request(self._resource, spans)
        certificate, key = settings.client_certificate, settings.client_key
        try:
            response = self._session.post(
                settings.url,
                _COMPRESSORS[settings.compression](body) if settings.compression else body,
                timeout=settings.timeout,
                verify=settings.certificate or True,
                cert=(certificate, key) if certificate and key else certificate,
            )
        except requests.RequestException as error:
            raise ExportError(_name_cause(error), retry=True) from None
        # A redirect to a login page turns the POST into a GET, which succeeds.
        status = (response if response.request.method == "POST" else response.history[0]).status_code
        if status >= 300:
            raise ExportError(
                f"HTTP {status}",
                retry=status in _RETRYABLE,
                retry_after=_parse_retry_after(response.headers.get("retry-after", "")),
                too_large=status == _TOO_LARGE,
            )
        if "text/html" in response.headers.get("content-type", "") and response.content:
            raise ExportError("a web page answered")  # Jaeger's UI answers 200 to anything
        return count_rejected_spans(response.content)


def _name_cause(error: BaseException | None) -> str:
    while error is not None:
        for kind, cause in _CAUSES.items():
            if isinstance(error, kind):
                return cause
        error = error.__cause__ or error.__context__
    return "connection broken"


def _parse_retry_after(value: str) -> float:
    """The header holds seconds or a date."""
    try:
        return float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0.0
