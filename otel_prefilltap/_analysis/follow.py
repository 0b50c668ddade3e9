"""Report again and again on the last few minutes of a source that is growing."""

import time
from collections.abc import Iterator
from dataclasses import replace

from .._traces.calls import SourceError
from .._traces.recent import RecentCalls
from .._traces.source import Source
from .options import Options
from .report import analyse
from .result import Report

WINDOW_SECONDS = 300  # long enough for a verdict, and short enough to show that an incident is over
_PAUSE_SECONDS = 2.0  # between reports; calls are exported every second


def follow(source: Source, options: Options) -> Iterator[Report | SourceError]:
    """Never ends. An error, such as a backend that is down or a file that is still empty, may pass.

    The window is as long as `options.since` is old, and ends with the latest call.
    """
    seconds = time.time() - options.since.timestamp() if options.since else WINDOW_SECONDS
    recent = RecentCalls(str(source), seconds)
    read_new = source.watch()
    while True:
        try:
            recent.add(read_new)
            yield analyse(recent, replace(options, since=recent.since, until=None))
        except SourceError as error:
            yield error
        time.sleep(_PAUSE_SECONDS)
