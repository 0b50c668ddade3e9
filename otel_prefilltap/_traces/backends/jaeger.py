"""Jaeger, through its UI's API or through v3. Both are asked for raw traces, or it may shift their times."""

import json
import re
from functools import cached_property, partial
from itertools import pairwise
from urllib.parse import quote

import msgspec

from ... import _names as names
from ..._text import shorten
from ..._types import Fields
from .. import documents
from ..calls import MARGIN_SECONDS, MICROSECONDS, SourceError
from ..documents import Document
from .backend import Backend, Stretch, rfc3339
from .connection import parsed
from .windows import Found, Search

_OUTCOMES = (names.OK, names.ERROR, names.CANCELLED, names.TRUNCATED)  # it searches only by value
# It finds spans by their start. A call that began this much before the window, or more, must be this long to
# reach it. SDKs give up on a call long before the last of these.
_LOOK_BACK_SECONDS = (MARGIN_SECONDS, 300, 3600)

# A search's parameters in the UI's API, and their names in v3.
_IN_V3 = {
    "service": "serviceName",
    "tags": "attributes",
    "operation": "operationName",
    "minDuration": "durationMin",
    "start": "startTimeMin",
    "end": "startTimeMax",
    "limit": "searchDepth",
    "raw": "rawTraces",
}


class _Services(msgspec.Struct):
    data: list[str] | msgspec.UnsetType | None = msgspec.UNSET
    services: list[str] | None = None


class Jaeger(Backend):
    TENANT_HEADER = "x-tenant"
    _TICK_US = 1000
    _PORT = 16686

    def _call_stretches(self, first_us: int, last_us: int) -> list[Stretch]:
        since_us = first_us + MARGIN_SECONDS * MICROSECONDS
        by_outcome = [
            Stretch(search, first_us, last_us)
            for outcome in _OUTCOMES
            for search in self._searches_by_attribute(names.OUTCOME, outcome)
        ]
        # By length alone: on Cassandra, it refuses a search for both that and an attribute.
        return by_outcome + [
            Stretch(search, since_us - far * MICROSECONDS, since_us - near * MICROSECONDS)
            for near, far in pairwise(_LOOK_BACK_SECONDS)
            for search in self._searches(minDuration=f"{near}s")
        ]

    def _listing_searches(self) -> list[Search]:
        return self._searches(operation=names.IN_FLIGHT_SPAN)

    def _searches_by_attribute(self, name: str, value: str) -> list[Search]:
        return self._searches(tags=json.dumps({name: value}))

    def _trace(self, trace_id: str) -> Document:
        response = self._api.get(f"api/traces/{quote(trace_id, safe='')}", {"raw": "true"})
        is_unknown = response.status_code == 404 and "trace not found" in response.text.lower()
        return Document() if is_unknown else self._api.document(response)

    def _searches(self, **wanted: str) -> list[Search]:
        has_ui_api, services = self._api_and_services
        return [partial(self._search, has_ui_api, wanted | {"service": service}) for service in services]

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

    def _search(self, has_ui_api: bool, wanted: Fields, start_us: int, end_us: int, limit: int) -> Found:
        params = wanted | {"start": start_us, "end": end_us, "limit": limit, "raw": "true"}
        if has_ui_api:
            response = self._api.get("api/traces", params)
        else:
            params |= {"start": rfc3339(start_us), "end": rfc3339(end_us)}
            params = {f"query.{_IN_V3[name]}": value for name, value in params.items()}
            # Releases before 2.19 know only the deprecated spellings. Unknown parameters are ignored.
            params |= {re.sub("[A-Z]", r"_\g<0>", name).lower(): value for name, value in params.items()}
            response = self._api.get("api/v3/traces", params | {"query.num_traces": limit})
        if response.status_code == 404 and "no traces found" in response.text.lower():
            return Found(set(), ())
        document = self._api.document(response)
        return Found(document.trace_ids(), documents.records(document, self._reading))
