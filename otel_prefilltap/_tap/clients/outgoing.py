"""Describe a request of aiohttp or urllib3, whose headers are text, in the terms that `Tap` takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..._types import Header, HostAndPort
from ..tap import Outgoing


def describe(
    url: str, server: HostAndPort, path: str, headers: Any, body: object, *, is_async: bool
) -> Outgoing:
    pairs = encode_headers(headers.items())
    if isinstance(body, str):
        body = body.encode("utf-8", "replace")
    content = bytes(body) if isinstance(body, (bytes, bytearray, memoryview)) else None

    def as_httpx_request() -> object:
        """So that one `tenant_from` serves every library."""
        import httpx

        return httpx.Request("POST", url, headers=pairs, content=content)

    return Outgoing(url, server, path, dict(pairs), content, as_httpx_request, is_async)


def encode_headers(headers: Iterable[tuple[Any, Any]]) -> list[Header]:
    return [(_encode(name).lower(), _encode(value)) for name, value in headers]


def _encode(text: object) -> bytes:
    return text if isinstance(text, bytes) else str(text).encode("utf-8", "replace")
