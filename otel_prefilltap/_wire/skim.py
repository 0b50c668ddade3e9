"""Count runs of plain events in C, without looking at each in Python.

A plain event holds output and nothing else of interest (`Dialect.plain`). Every method returns 0 for a run
that it cannot vouch for, which is then read event by event.
"""

import re
from itertools import repeat

import msgspec

from .dialect import Dialect, Text
from .reply import Output
from .values import NOT_JSON

_MIN_EVENTS_FOR_TEMPLATE = 24  # fewer are decoded whole in less time than it takes to find one
_MAX_TEMPLATE_BYTES = 1024  # larger events have logprobs or the like, and never repeat
_frames_data = re.compile(rb"(?:(?:event: ?(?!error)[\w.]+\r?\n)?data: ?)?\{").fullmatch
_find_text = re.compile(rb'"(?:content|text|response|thinking|reasoning\w*)": ?("(?:[^"\\]|\\.)+")').search
_decode_texts = msgspec.json.Decoder(list[Text]).decode


class Skimmer:
    """For one kind of output: a turn from reasoning to the answer has to be dated, so it ends a run."""

    def __init__(self, dialect: Dialect, output: Output) -> None:
        self.output = output
        self._dialect = dialect
        self._template: tuple[bytes, bytes] | None = None

    def count_events(self, events: list[bytes]) -> int:
        """All or none. Anything but one whole event in each item spoils the JSON array, or its length."""
        if len(events) >= _MIN_EVENTS_FOR_TEMPLATE and self._differ_only_in_text(events):
            return len(events)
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

    def _differ_only_in_text(self, events: list[bytes]) -> bool:
        """Most servers repeat all but the text of each event. Decoding only that is four times as fast."""
        self._template = self._template or self._find_template(events[0])
        if self._template is None:
            return False
        head, tail = self._template
        if not (events[-1].startswith(head) and events[-1].endswith(tail)):
            return False
        texts = b",".join(
            map(bytes.removesuffix, map(bytes.removeprefix, events, repeat(head)), repeat(tail))
        )
        if len(texts) + 1 != sum(map(len, events)) - len(events) * (len(head) + len(tail) - 1):
            return False  # some event lacked the head or the tail
        try:
            return len(_decode_texts(b"[%b]" % texts)) == len(events)
        except NOT_JSON:
            return False

    def _find_template(self, event: bytes) -> tuple[bytes, bytes] | None:
        """What stands around the output: the one string for which a shape takes any text, but not none."""
        if len(event) > _MAX_TEMPLATE_BYTES or not (text := _find_text(event)):
            return None
        head = event[: text.start(1)]
        tail = event[text.end(1) :]
        is_output = self.count_events([head + b'"?"' + tail]) and not self.count_events([head + b'""' + tail])
        return (head, tail) if is_output else None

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
