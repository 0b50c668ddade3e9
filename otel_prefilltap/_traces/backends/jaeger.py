"""Jaeger, through its UI's API or through v3."""

import json
from functools import partial

import msgspec

from ... import _names as names
from ..._text import shorten
from .. import documents
from ..calls import Reading, SourceError
from .backend import Backend, parsed, rfc3339
from .windows import Found, Search

_OUTCOMES = ("ok", "error", "cancelled", "truncated")  # it can only search for an attribute by value


class _Services(msgspec.Struct):
    data: list[str] | msgspec.UnsetType | None = msgspec.UNSET
    services: list[str] | None = None


class Jaeger(Backend):
    TENANT_HEADER = "x-tenant"
    _TICK_US, _PORT = 1000, 16686

    def _searches(self, reading: Reading) -> list[Search]:
        # Every release that has the UI's API answers it alike, which is not so of v3. The later ones that
        # have only v3 can all filter by attribute, which spares reading a service's other traces.
        for path, search in (("api/services", self._search_ui), ("api/v3/services", self._search_v3)):
            response = self._get(path)
            listing = parsed(response, _Services)
            if listing is not None and (search == self._search_v3 or listing.data is not msgspec.UNSET):
                known = listing.data or listing.services or []
                if self.service is not None and self.service not in known:
                    have = shorten(", ".join(sorted(known)), 300) or "none"
                    raise SourceError(f"{self} has no service {self.service}. It has: {have}.")
                services = known if self.service is None else [self.service]
                filters = [json.dumps({names.OUTCOME: outcome}) for outcome in _OUTCOMES]
                return [partial(search, reading, service, tags) for service in services for tags in filters]
        raise self._refusal(response)

    def _search_ui(
        self, reading: Reading, service: str, tags: str, start_us: int, end_us: int, limit: int
    ) -> Found:
        params = {"service": service, "tags": tags, "start": start_us, "end": end_us, "limit": limit}
        document = self._document(self._get("api/traces", params))
        return Found(document.trace_ids(), documents.records(document, reading))

    def _search_v3(
        self, reading: Reading, service: str, tags: str, start_us: int, end_us: int, limit: int
    ) -> Found:
        params = {
            "query.service_name": service,
            "query.attributes": tags,
            "query.start_time_min": rfc3339(start_us),
            "query.start_time_max": rfc3339(end_us),
            "query.num_traces": limit,
        }
        response = self._get("api/v3/traces", params)
        if response.status_code == 404 and "no traces found" in response.text.lower():
            return Found(set(), ())
        document = self._document(response)
        return Found(document.trace_ids(), documents.records(document, reading))
