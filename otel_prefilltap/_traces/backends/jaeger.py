"""Jaeger, through its UI's API or through v3. Both are asked for raw traces, or it may shift their times."""

import json
import re
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from ... import _names as names
from ..._text import shorten
from ..._types import Fields, known
from .. import documents
from ..calls import MARGIN_SECONDS, MICROSECONDS, ReadSummary, SourceError
from ..documents import Document
from .backend import Backend, Stretch, rfc3339
from .connection import parsed
from .windows import Found, Search

_OUTCOMES = (names.OK, names.ERROR, names.CANCELLED, names.TRUNCATED)  # it searches only by value
# It finds spans by their start. A call that began this much before the window, or more, must be this long to
# reach it. SDKs give up on a call long before the last of these.
_LOOK_BACK_SECONDS = (MARGIN_SECONDS, 300, 3600)


class _Services(msgspec.Struct):
    data: list[str] | msgspec.UnsetType | None = msgspec.UNSET
    services: list[str] | None = None


class _Filter(NamedTuple):
    attributes: dict[str, str] | None = None
    span_name: str | None = None
    min_seconds: int | None = None


class Jaeger(Backend):
    TENANT_HEADER = "x-tenant"
    _TICK_US, _PORT = 1000, 16686

    def _call_stretches(self, reading: ReadSummary, first_us: int, last_us: int) -> list[Stretch]:
        since_us = first_us + MARGIN_SECONDS * MICROSECONDS
        wanted = [(_Filter({names.OUTCOME: outcome}), first_us, last_us) for outcome in _OUTCOMES]
        # By length alone: on Cassandra, it refuses a search for both that and an attribute.
        wanted += [
            (_Filter(min_seconds=near), since_us - far * MICROSECONDS, since_us - near * MICROSECONDS)
            for near, far in pairwise(_LOOK_BACK_SECONDS)
        ]
        return [
            Stretch(search, start_us, end_us)
            for condition, start_us, end_us in wanted
            for search in self._searches(reading, condition)
        ]

    def _listing_searches(self, reading: ReadSummary) -> list[Search]:
        return self._searches(reading, _Filter(span_name=names.IN_FLIGHT_SPAN))

    def _searches_by_attribute(self, reading: ReadSummary, name: str, value: str) -> list[Search]:
        return self._searches(reading, _Filter({name: value}))

    def _trace(self, trace_id: str) -> Document:
        response = self._api.get(f"api/traces/{quote(trace_id, safe='')}", {"raw": "true"})
        is_unknown = response.status_code == 404 and "trace not found" in response.text.lower()
        return Document() if is_unknown else self._api.document(response)

    def _searches(self, reading: ReadSummary, wanted: _Filter) -> list[Search]:
        has_ui_api, services = self._api_and_services
        search = self._search_ui if has_ui_api else self._search_v3
        return [partial(search, reading, service, wanted) for service in services]

    @cached_property
    def _api_and_services(self) -> tuple[bool, list[str]]:
        # Every release that has the UI's API answers it alike, which is not so of v3. The later ones that
        # have only v3 can all filter by attribute, which spares reading a service's other traces.
        for path, is_ui_api in (("api/services", True), ("api/v3/services", False)):
            response = self._api.get(path)
            listing = parsed(response, _Services)
            if listing is not None and not (is_ui_api and listing.data is msgspec.UNSET):
                services = listing.data or listing.services or []
                if self.service is not None and self.service not in services:
                    have = shorten(", ".join(sorted(services)), 300) or "none"
                    raise SourceError(f"{self} has no service {self.service}. It has: {have}.")
                return is_ui_api, services if self.service is None else [self.service]
        raise self._api.refusal(response)

    def _search_ui(
        self, reading: ReadSummary, service: str, wanted: _Filter, start_us: int, end_us: int, limit: int
    ) -> Found:
        params = {
            "service": service,
            "tags": wanted.attributes and json.dumps(wanted.attributes),
            "operation": wanted.span_name,
            "minDuration": wanted.min_seconds and f"{wanted.min_seconds}s",
            "start": start_us,
            "end": end_us,
            "limit": limit,
            "raw": "true",
        }
        return self._found("api/traces", params, reading)

    def _search_v3(
        self, reading: ReadSummary, service: str, wanted: _Filter, start_us: int, end_us: int, limit: int
    ) -> Found:
        params = {
            "query.serviceName": service,
            "query.attributes": wanted.attributes and json.dumps(wanted.attributes),
            "query.operationName": wanted.span_name,
            "query.durationMin": wanted.min_seconds and f"{wanted.min_seconds}s",
            "query.startTimeMin": rfc3339(start_us),
            "query.startTimeMax": rfc3339(end_us),
            "query.searchDepth": limit,
            "query.rawTraces": "true",
        }
        # Releases before 2.19 know only the deprecated spellings. Unknown parameters are ignored.
        params |= {re.sub("[A-Z]", r"_\g<0>", name).lower(): value for name, value in params.items()}
        return self._found("api/v3/traces", params | {"query.num_traces": limit}, reading)

    def _found(self, path: str, params: Fields, reading: ReadSummary) -> Found:
        response = self._api.get(path, known(params))
        if response.status_code == 404 and "no traces found" in response.text.lower():
            return Found(set(), ())
        document = self._api.document(response)
        return Found(document.trace_ids(), documents.records(document, reading))
