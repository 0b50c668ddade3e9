"""OTLP over gRPC."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped]
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from ...._process.threads import without_blocking_greenlets
from ..settings import USER_AGENT, OtlpSettings
from . import NO_ANSWER, ExportError

_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
# By the OTLP specification. RESOURCE_EXHAUSTED is retryable only if the server names a delay.
_RETRYABLE = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
# With connections of its own, a new channel does not inherit an old one's wait before reconnecting.
_OPTIONS = (("grpc.primary_user_agent", USER_AGENT), ("grpc.use_local_subchannel_pool", 1))
_COMPRESSIONS = {
    None: grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}


class Client:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._channel: Any = None

    def __call__(self, request: bytes) -> bytes:
        return bytes(without_blocking_greenlets(lambda: self._export(request)))

    def _export(self, request: bytes) -> Any:
        settings = self._settings
        self._channel = self._channel or _open_channel(settings)
        try:
            export = self._channel.unary_unary(_METHODS[settings.signal])
            return export(request, settings.seconds_allowed(), tuple(settings.headers.items()))
        except grpc.RpcError as error:
            self._channel.close()  # left open, it would wait up to two minutes before it reconnects
            self._channel = None
            code = error.code().name
            delay = _find_retry_delay(dict(error.trailing_metadata() or ()))
            raise ExportError(
                NO_ANSWER if code == "DEADLINE_EXCEEDED" else f"gRPC {code}",
                retry=code in _RETRYABLE or delay is not None,
                retry_after=delay or 0.0,
                too_large=code == "RESOURCE_EXHAUSTED" and delay is None,
            ) from None


def _open_channel(settings: OtlpSettings) -> Any:
    address = urlsplit(settings.url).netloc or settings.url  # such as `unix:///path`, which gRPC reads itself
    compression = _COMPRESSIONS[settings.compression]
    if settings.insecure:
        return grpc.insecure_channel(address, _OPTIONS, compression)
    files = (settings.certificate, settings.client_key, settings.client_certificate)
    credentials = settings.load_credentials() or grpc.ssl_channel_credentials(
        *(file and Path(file).read_bytes() for file in files)
    )
    return grpc.secure_channel(address, credentials, _OPTIONS, compression)


def _find_retry_delay(trailers: Mapping[str, bytes]) -> float | None:
    info = RetryInfo()
    details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
    if any(detail.Unpack(info) for detail in details):
        return float(info.retry_delay.ToTimedelta().total_seconds())
    return None
