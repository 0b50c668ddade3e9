"""When a reply's first token and its end really arrived, if this process was late to read them.

Each lies in a window: after we last found nothing to read, and before the kernel last received anything.
Inside it, the pace of the rest of the stream dates the backlog. With no such evidence each side gets the
benefit of the doubt: the server's wait ends at the earliest moment, and the lag begins at the latest.
"""

import msgspec

from .stream.cadence import Cadence
from .timeline import Timeline

_MIN_DELAY = 0.02  # less is within the precision of the kernel's clock, and of a busy machine's scheduler
_EXACT = 0.002  # a window this narrow needs no dating
_MAX_DOUBT_SHARE = 0.25  # of the wait; a wider window must be dated for the wait to be split
_MAX_DOUBT_SECONDS = 0.25
_PACE_ERROR_CHUNKS = 2  # if the pace points further outside the window, the backlog did not come at it


class FirstToken(msgspec.Struct, gc=False):
    at: float
    is_known: bool  # else it came at or after that time
    lag: float  # for which it is known to have lain unread because of a pause
    unread: float  # or because the app had not asked for it


def date_first_token(timeline: Timeline, cadence: Cadence, min_server_seconds: float) -> FirstToken:
    """`min_server_seconds` is what the server says that it spent before this token."""
    seen_at = cadence.first_at
    received_by = timeline.first_token_by
    latest = received_by if received_by and seen_at - received_by > _MIN_DELAY else seen_at
    latest = max(latest, timeline.sent_at or timeline.started_at)
    earliest = min(latest, max(timeline.first_token_since, timeline.network_ended_at + min_server_seconds))
    if latest - earliest < _EXACT:
        at = latest
        is_known = True
    elif (by_pace := cadence.first_by_pace) and by_pace > earliest - _PACE_ERROR_CHUNKS * (
        cadence.interval or 0
    ):
        at = min(max(by_pace, earliest), latest)
        is_known = True
    else:
        max_doubt = min(_MAX_DOUBT_SHARE * (earliest - timeline.earliest_at_server), _MAX_DOUBT_SECONDS)
        at = earliest
        is_known = latest - earliest <= max(_MIN_DELAY, max_doubt)
    if timeline.first_token_lagged or timeline.first_token_since == seen_at:  # the app was asking for it
        return FirstToken(at, is_known, lag=seen_at - (at if is_known else latest), unread=0.0)
    return FirstToken(at, is_known, lag=0.0, unread=seen_at - at)


def date_end(timeline: Timeline, cadence: Cadence | None, is_whole: bool) -> float:
    """When the last of the reply arrived. Of one that is not whole, the last that we know of the server."""
    seen_at = timeline.ended_at
    earliest = timeline.end_since
    if earliest is None:
        return seen_at
    if is_whole and timeline.end_by:
        at = timeline.end_by
        if not cadence and timeline.headers_lagged and timeline.headers_by and timeline.headers_at:
            # The rest of a large document could not come until we had emptied the socket's buffer.
            at = min(at, seen_at - (timeline.headers_at - timeline.headers_by))
    else:
        at = max(earliest, (cadence and cadence.last_by_pace) or earliest)
    return max(at, timeline.sent_at or timeline.started_at) if seen_at - at > _MIN_DELAY else seen_at
