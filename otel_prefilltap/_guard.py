"""Keep our own bugs, and our log lines, from becoming the app's problem."""

from __future__ import annotations

import logging
import select
import sys
import threading
import traceback
from contextlib import suppress

MAX_WARNINGS = 100  # distinct messages, so that one which holds a varying value cannot flood the log

log = logging.getLogger("otel_prefilltap")

_warned: set[str] = set()


def warn(message: str) -> None:
    """Log, unless stderr is full or broken: a line that is stuck there would hold up the app's exit."""
    with suppress(AttributeError):  # Windows has no `poll`
        (stderr := select.poll()).register(2, select.POLLOUT)
        if dict(stderr.poll(0)).get(2, select.POLLERR) & select.POLLERR:
            return
    known = vars(threading)["_active"]
    this_thread = threading.get_ident()
    was_known = this_thread in known
    log.warning("otel-prefilltap: %s", message)
    if not was_known:  # `logging` has listed our thread among the app's, where joining it would raise
        known.pop(this_thread, None)


def warn_once(message: str) -> None:
    if message not in _warned and len(_warned) < MAX_WARNINGS:
        _warned.add(message)
        warn(message)


def warnings_so_far() -> list[str]:
    return sorted(_warned)


def log_internal_error(doing: str) -> None:
    """Call from `except Exception` around our own work.

    It logs the exception's type and place, and never its message, which may quote a prompt.
    """
    kind, _, frames = sys.exc_info()
    frame, line = list(traceback.walk_tb(frames))[-1]
    place = f"{frame.f_globals.get('__name__')}:{line}"
    warn_once(f"{kind and kind.__name__} at {place} while {doing}; the app's calls are not affected")
