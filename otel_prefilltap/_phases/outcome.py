"""How a call ended."""

from .._names import CANCELLED, ERROR, OK, TRUNCATED
from .._wire.reply import Reply
from .._wire.request import Request
from .timeline import Ending, Timeline


def judge(request: Request, reply: Reply, timeline: Timeline, followed: bool) -> tuple[str, str | None]:
    """Return the outcome and the error's type."""
    status = timeline.status or 0
    if status >= 400:
        return ERROR, str(status)
    if reply.error:
        return ERROR, reply.error
    if reply.done or status >= 300:  # what happens to the connection after that does not touch the reply
        return OK, None
    if timeline.ending is Ending.FAILED:
        return ERROR, timeline.exception
    if len(reply.finish_reasons) >= max(request.choices, reply.sequences):
        return OK, None
    if timeline.ending is Ending.STOPPED:
        return CANCELLED, None
    return (TRUNCATED, TRUNCATED) if followed else (OK, None)
