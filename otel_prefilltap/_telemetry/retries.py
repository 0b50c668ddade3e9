"""Link an SDK's retry to its first attempt. An SDK makes all of them in one thread or task."""

from contextvars import ContextVar

from .. import _names as names
from .._types import Attributes

# The attempt that would follow the latest one, as its request and its number; the first's span id and start.
_expected: ContextVar[tuple[object, int, float]] = ContextVar("prefilltap.attempts", default=(None, 0, 0.0))


def link_attempt(request: object, resends: int, span_id: int, started_at: float) -> Attributes:
    """A retry's attributes. It has no link if we did not see all its earlier attempts."""
    if not resends:
        _expected.set(((request, 1), span_id, started_at))
        return {}
    attributes: Attributes = {names.RESEND_COUNT: resends}
    attempt, first_id, first_at = _expected.get()
    if attempt == (request, resends):
        _expected.set(((request, resends + 1), first_id, first_at))
        attributes |= {names.RETRY_OF: f"{first_id:016x}", names.RETRY_ELAPSED: started_at - first_at}
    return attributes
