"""Where a server is, and what proves to it who we are."""

import os
from base64 import b64encode
from contextlib import suppress
from functools import cached_property
from ssl import SSLContext
from urllib.request import getproxies, proxy_bypass

import httpx

from ... import _names as names
from ..._errors import BadValue
from ..._urls import http_url, without_secrets

CONNECT_SECONDS = 10.0
_TIMEOUT = httpx.Timeout(None, connect=CONNECT_SECONDS)  # the sender limits the call as a whole
_CHAT = "/chat/completions"
_OPENAI_HOST = "api.openai.com"  # and its regions, such as eu.api.openai.com


class Address:
    """A base URL as people type it: with or without a scheme, `/v1` or `/chat/completions`.

    No error repeats the URL or the key, and `str()` leaves out a password and a query.
    """

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        url = http_url(str(base_url))
        path = url.raw_path.partition(b"?")[0].decode().rstrip("/")
        path = path.removesuffix(_CHAT) if path.endswith(_CHAT) else path or "/v1"
        self._base = url.copy_with(username=None, password=None, fragment=None)
        self._path = path
        self.chat_url = self.url(_CHAT)
        self.hangs_up = False  # it has been seen to close a connection right after a reply
        self.tls = url.scheme == "https"
        self.server = (url.host, url.port or (443 if self.tls else 80))

        key = (_key_from_environment(url) if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise BadValue("The API key must be one line of plain ASCII.")
        login = b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
        self.headers = {"user-agent": f"prefilltap/{names.VERSION}", "accept-encoding": "identity"}
        if login or key:
            self.headers["authorization"] = f"Basic {login}" if login else f"Bearer {key}"
        secrets = (key, login, url.password, *url.params.values())
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def __str__(self) -> str:
        return without_secrets(self.url(""))

    def url(self, path: str) -> httpx.URL:
        return self._base.copy_with(path=self._path + path)

    def engine_url(self, path: str) -> httpx.URL:
        """Engines keep their own endpoints beside `/v1`."""
        return self._base.copy_with(path=self._path.removesuffix("/v1") + path)

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            # A placeholder such as "x" would otherwise be struck out of every word.
            if len(secret) >= 4:
                text = text.replace(secret, "***")
        return text

    @cached_property
    def proxied(self) -> bool:
        proxies = getproxies()
        return (self._base.scheme in proxies or "all" in proxies) and not proxy_bypass(self.server[0])

    @cached_property
    def ssl_context(self) -> SSLContext:
        """httpx's, so that SSL_CERT_FILE means here what it means to the app. It is slow to make."""
        return httpx.create_ssl_context()

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(headers=self.headers, verify=self.ssl_context, timeout=_TIMEOUT)


def _key_from_environment(url: httpx.URL) -> str:
    """OPENAI_API_KEY is set in many shells, so it goes only where the openai SDK would send it."""
    is_its_server = url.scheme == "https" and f".{url.host}".endswith(f".{_OPENAI_HOST}")
    with suppress(ValueError):
        own = http_url(os.environ.get("OPENAI_BASE_URL", ""))
        is_its_server |= (url.scheme, url.host, url.port) == (own.scheme, own.host, own.port)
    return (is_its_server and os.environ.get("OPENAI_API_KEY")) or os.environ.get("PREFILLTAP_API_KEY", "")
