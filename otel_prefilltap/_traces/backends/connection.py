"""GET from a backend's query API, with retries while it is overloaded, and errors that say what to do."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
import msgspec

from ..._text import shorten
from ..._wire.values import NOT_JSON
from .. import documents
from ..calls import SourceError
from ..documents import Document
from .windows import Refused

_Reply = TypeVar("_Reply")

TIMEOUT = httpx.Timeout(120, connect=10)
_RETRY_PAUSES_SECONDS = (0.1, 0.5, 2, 4, 8)  # a quarter of a minute in all
_MAX_RETRY_AFTER_SECONDS = 60


@dataclass
class Connection:
    _client: httpx.Client
    _name: str
    _usual_port: int

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> httpx.Response:
        pauses = list(_RETRY_PAUSES_SECONDS)
        while _is_overloaded(response := self._get_once(path, params)):
            if not pauses:
                raise self.refusal(response)
            asked = response.headers.get("retry-after", "")
            pause = pauses.pop(0)
            time.sleep(min(int(asked), _MAX_RETRY_AFTER_SECONDS) if asked.isdecimal() else pause)
        return response

    def document(self, response: httpx.Response) -> Document:
        document = documents.decode(response.content) if response.is_success else None
        if not isinstance(document, Document) or document.has_errors:
            raise self.refusal(response)
        return document

    def refusal(self, response: httpx.Response) -> Refused:
        status = response.status_code
        if status in (401, 403):
            hint = "Give credentials with --token or --header, or a storage tenant with --org-id."
        elif status < 400 or status in (404, 405):
            hint = f"Is this the URL of its query API, usually on port {self._usual_port}?"
        else:
            hint = "If a limit is the cause, lower --traces-per-query or narrow --since."
        said = " ".join(response.text.split())
        said = "a web page" if said.lower().startswith(("<!doctype", "<html")) else shorten(said, 200)
        return Refused(f"{self._name} answered {status} for {response.url.path}: {said or 'no body'}. {hint}")

    def _get_once(self, path: str, params: Mapping[str, Any] | None) -> httpx.Response:
        try:
            return self._client.get(path, params=params)
        except httpx.HTTPError as error:
            raise SourceError(f"Cannot reach {self._name}: {str(error) or type(error).__name__}") from error


def _is_overloaded(response: httpx.Response) -> bool:
    is_over_limit = response.is_server_error and "search depth" in response.text  # Jaeger says so with a 500
    return response.status_code == 429 or (response.is_server_error and not is_over_limit)


def parsed(response: httpx.Response, kind: type[_Reply]) -> _Reply | None:
    try:
        return msgspec.json.decode(response.content, type=kind, strict=False) if response.is_success else None
    except NOT_JSON:
        return None
