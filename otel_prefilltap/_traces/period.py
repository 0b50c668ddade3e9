"""Pass over the parts of a trace file that cannot hold a call of the wanted time, without parsing them.

A file that was last written before that time is read no further than its second line. In any other, each line
is searched for its times, at about a gigabyte a second. None is skipped unseen: lines come in any order.
"""

import os
import re
from collections.abc import Iterator
from datetime import datetime
from math import inf

# A call that runs for twice the SDKs' usual timeout was last listed this long ago at most. Batches that are
# sent late, and hosts' clocks, leave lines out of order by less.
_SLACK_SECONDS = 1200
_SECONDS = re.compile(rb'TimeUnixNano": ?"?(\d{10})\d{9}')  # of a span's start or end, in OTLP JSON


def texts_near(
    texts: Iterator[bytes], path: str, since: datetime | None, until: datetime | None
) -> Iterator[bytes]:
    """`texts` are being read from `path`. The first two are kept, to show what kind of file it is.

    One would not do, since a file may begin in the middle of a line.
    """
    first = since.timestamp() - _SLACK_SECONDS if since else -inf
    last = until.timestamp() + _SLACK_SECONDS if until else inf
    written_at = os.path.getmtime(path) if os.path.isfile(path) else inf
    for number, text in enumerate(texts):
        times = _SECONDS.findall(text)
        if number < 2 or not times or (first <= int(max(times)) and int(min(times)) <= last):
            yield text
        # A file that seems older than its own lines was given its date by some tool.
        if number == 1 and times and int(max(times)) - _SLACK_SECONDS <= written_at < first:
            return
