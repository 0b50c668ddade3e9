"""What reading Jaeger and reading Tempo share: the connection, its errors, and the walk through time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from typing import Any, ClassVar, TypeVar

import httpx
import msgspec

from ..._text import shorten
from .. import documents
from ..calls import Reading, SourceError, TracedCall
from ..documents import Document, Record
from ..files import Progress
from .windows import Refused, Search, Walk

_TIMEOUT = httpx.Timeout(120, connect=10)
_EPOCH = datetime.fromtimestamp(0, timezone.utc)
_Reply = TypeVar("_Reply")


@dataclass(kw_only=True)
class Backend(ABC):
    url: str
    since: datetime
    until: datetime
    service: str | None = None
    headers: Mapping[str, str] | None = None
    traces_per_query: int = 1000

    TENANT_HEADER: ClassVar[str]
    _TICK_US: ClassVar[int]  # the narrowest window
    _PORT: ClassVar[int]

    def __str__(self) -> str:
        url = httpx.URL(self.url)  # Without the password, which may be in either of these parts.
        return f"{type(self).__name__} at {url.copy_with(userinfo=b'', query=None)}"

    def between(self, since: datetime, until: datetime) -> "Backend":
        return replace(self, since=since, until=until)

    def find(self, *, trace_id: str | None = None, response_id: str | None = None) -> list[TracedCall]:
        records = self.read(Reading(), lambda _: None)
        return documents.calls_among(records, trace_id=trace_id, response_id=response_id)

    def read(self, reading: Reading, progress: Progress) -> Iterator[Record]:
        first_us, last_us = (round(moment.timestamp() * 1e6) for moment in (self.since, self.until))
        reading.notes.append(
            f"Searched from {self.since:%Y-%m-%d %H:%M:%S} to {self.until:%Y-%m-%d %H:%M:%S} UTC."
        )
        crowded_us = set()
        with httpx.Client(base_url=self.url, headers=self.headers, timeout=_TIMEOUT) as self._client:
            searches = self._searches(reading)
            for done, search in enumerate(searches):
                walk = Walk(search, first_us, last_us, self._TICK_US, self.traces_per_query)
                for share, records in walk:
                    yield from records
                    progress(min((done + share) / len(searches), 0.99))
                crowded_us |= walk.crowded_us
        if crowded_us:
            reading.cut_off.append(
                f"{self} has more traces than it will return in {len(crowded_us):,} of its narrowest time "
                f"windows, first at {rfc3339(min(crowded_us))}. Raise its limit on search results."
            )

    @abstractmethod
    def _searches(self, reading: Reading) -> list[Search]: ...

    def _get(self, path: str, params: Mapping[str, Any] | None = None) -> httpx.Response:
        try:
            return self._client.get(path, params=params)
        except httpx.HTTPError as error:
            raise SourceError(f"Cannot reach {self}: {str(error) or type(error).__name__}") from error

    def _refusal(self, response: httpx.Response) -> Refused:
        status = response.status_code
        if status in (401, 403):
            hint = "Give credentials with --token or --header, or a storage tenant with --org-id."
        elif status < 400 or status in (404, 405):
            hint = f"Is this the URL of its query API, usually on port {self._PORT}?"
        else:
            hint = "If a limit is the cause, lower --traces-per-query or narrow --since."
        said = " ".join(response.text.split())
        said = "a web page" if said.lower().startswith(("<!doctype", "<html")) else shorten(said, 200)
        return Refused(f"{self} answered {status} for {response.url.path}: {said or 'no body'}. {hint}")

    def _document(self, response: httpx.Response) -> Document:
        document = documents.decode(response.content) if response.is_success else None
        if not isinstance(document, Document) or document.errors:
            raise self._refusal(response)
        return document


def parsed(response: httpx.Response, kind: type[_Reply]) -> _Reply | None:
    try:
        return msgspec.json.decode(response.content, type=kind, strict=False) if response.is_success else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def rfc3339(moment_us: int) -> str:
    return f"{_EPOCH + timedelta(microseconds=moment_us):%Y-%m-%dT%H:%M:%S.%fZ}"
