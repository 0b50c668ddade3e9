"""Link an SDK's retry to its first attempt. An SDK makes all of them in one thread or task."""

from __future__ import annotations

from contextvars import ContextVar

import msgspec

from .tree import Opening, Retry


class _Attempts(msgspec.Struct, gc=False):
    first_span_id: int
    first_started_at: float
    request: tuple[str, tuple[str, int]]  # the span's name, and the server
    resends: int


_latest: ContextVar[_Attempts | None] = ContextVar("prefilltap.attempts", default=None)


def link_attempt(opening: Opening, server: tuple[str, int], span_id: int, started_at: float) -> Retry | None:
    """None for a first attempt, and for a retry whose earlier attempts we did not see."""
    request = opening.name, server
    if not opening.resends:
        _latest.set(_Attempts(span_id, started_at, request, 0))
        return None
    latest = _latest.get()
    if latest is None or (latest.request, latest.resends) != (request, opening.resends - 1):
        return None
    _latest.set(msgspec.structs.replace(latest, resends=opening.resends))
    return Retry(f"{latest.first_span_id:016x}", started_at - latest.first_started_at)
