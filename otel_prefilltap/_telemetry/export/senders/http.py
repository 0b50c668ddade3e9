"""OTLP over HTTP. We post ourselves, as the SDK's exporter tells neither the status nor `Retry-After`."""

import gzip
import logging
import socket
import ssl
import warnings
import zlib
from contextlib import suppress
from typing import Any

import requests
import urllib3

from ...._errors import causes_of
from ...._process.unpatched import private_copy
from ..settings import USER_AGENT, OtlpSettings
from . import NO_ANSWER, ExportError

_RETRYABLE = {408, 429, 502, 503, 504}  # the OTLP specification's, and a proxy's timeout
_TOO_LARGE = 413
_COMPRESSORS: dict[str, Any] = {"gzip": gzip.compress, "deflate": zlib.compress}
_CAUSES = {
    ConnectionRefusedError: "connection refused",
    socket.gaierror: "unknown host",
    ssl.SSLError: "TLS failed",
    TimeoutError: NO_ANSWER,
}
# responses, requests-mock and vcrpy each patch one of these modules, and would record our requests and keys.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that SOCKS is not installed
    _sessions = private_copy("requests.sessions")
    _adapters = private_copy("requests.adapters")
_sessions.HTTPAdapter = _adapters.HTTPAdapter
_pools = private_copy("urllib3.connectionpool")
_pools.log = logging.Logger("unused", logging.CRITICAL)  # our requests stay out of the app's log too
_managers = private_copy("urllib3.poolmanager")
_adapters.PoolManager = _managers.PoolManager
for _pool in _pools.HTTPConnectionPool, _pools.HTTPSConnectionPool:
    _managers.pool_classes_by_scheme[_pool.scheme] = _pool
    # Inside a cassette, even a new copy has vcrpy's class.
    _pool.ConnectionCls = getattr(_pool.ConnectionCls, "_baseclass", _pool.ConnectionCls)


class Client:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._session = settings.load_credentials() or _sessions.Session()
        headers = self._session.headers
        headers.update(
            {"user-agent": USER_AGENT, **settings.headers, "content-type": "application/x-protobuf"}
        )
        headers["content-encoding"] = settings.compression
        # An app that closes all descriptors, as a daemon does, would have the number of ours reused.
        if settings.insecure:  # only TLS makes a new connection dear
            headers["connection"] = "close"

    def __call__(self, body: bytes) -> bytes:
        settings = self._settings
        certificate = settings.client_certificate
        key = settings.client_key
        try:
            response = self._session.post(
                settings.url,
                _COMPRESSORS[settings.compression](body, 1) if settings.compression else body,
                timeout=settings.seconds_allowed(),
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
        return bytes(response.content)


def _name_cause(error: BaseException) -> str:
    known = (words for each in causes_of(error) for kind, words in _CAUSES.items() if isinstance(each, kind))
    return next(known, "connection broken")


def _parse_retry_after(value: str) -> float:
    """The header holds seconds or a date."""
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(value)
    return 0.0
