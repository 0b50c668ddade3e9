"""Count runs of plain events in C, without looking at each in Python.

A plain event holds output and nothing else of interest (`Dialect.plain`). Every method returns 0 for a run
that it cannot vouch for, which is then read event by event.
"""

from __future__ import annotations

import re
from itertools import repeat

from .dialect import Dialect
from .reply import Output
from .values import NOT_JSON

_frames_data = re.compile(rb"(?:(?:event: ?(?!error)[\w.]+\r?\n)?data: ?)?\{").fullmatch


class Skimmer:
    """For one kind of output: a turn from reasoning to the answer has to be dated, so it ends a run."""

    def __init__(self, dialect: Dialect, output: Output) -> None:
        self.output = output
        self._dialect = dialect

    def count_events(self, events: list[bytes]) -> int:
        """All or none. Anything but one whole event in each item spoils the JSON array, or its length."""
        if events[-1].endswith(b"\n") and (opening := _opening(events[0])):
            members = b",".join(map(bytes.removeprefix, events, repeat(opening[:-1])))
            if self._count_members(members) == len(events):
                return len(events)
        return 0

    def count_lines(self, lines: bytes) -> int:
        lines = lines.lstrip()
        opening = _opening(lines)
        if not opening:
            return 0
        # JSON strings hold no raw newline, so this touches only the seams between events.
        return self._count_members(lines[len(opening) - 1 :].replace(b"\n" + opening, b",{"))

    def _count_members(self, members: bytes) -> int:
        if self._dialect.ends_with_flag and b"true" in members:
            return 0
        array = b"[%b]" % members
        for output, decode in self._dialect.plain_decoders:
            if output is self.output:
                try:
                    return len(decode(array))
                except NOT_JSON:
                    continue
        return 0


def _opening(block: bytes) -> bytes:
    """What stands before the JSON of the first event, with its brace; empty unless it only frames data."""
    opening = block[: block.find(b"{", 0, 128) + 1]
    return opening if _frames_data(opening) else b""
