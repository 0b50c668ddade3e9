"""Keep our own bugs, and our log lines, from becoming the app's problem."""

from __future__ import annotations

import logging
import sys
import traceback

MAX_WARNINGS = 100  # distinct messages, so that one which holds a varying value cannot flood the log

log = logging.getLogger("otel_prefilltap")

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned and len(_warned) < MAX_WARNINGS:
        _warned.add(message)
        log.warning("otel-prefilltap: %s", message)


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
