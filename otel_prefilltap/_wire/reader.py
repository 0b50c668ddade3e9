"""Cut a reply's bytes into events, however the network split them, and hand each to its dialect."""

import re
from collections.abc import Iterable

from .._types import Header, Json
from .aws_frames import FrameReader
from .fields import BODY_ROOTS, read_body_fields, read_server_timing
from .headers import read_headers
from .reply import Output, Reply
from .request import Request
from .skim import Skimmer
from .values import loads, objects

EMPTY_REPLY = "empty_reply"  # the error of a reply that ends properly but holds nothing
MAX_HELD_BYTES = 64 * 1024 * 1024  # of one event, or of a reply that is not streamed
_MIN_LINES_TO_SKIM = 8  # fewer are quicker to read one by one
_MAX_HELD_TO_SKIM = 4096  # or a huge event would be copied again for every batch
_MIN_OUTPUT_BYTES = 8  # a shorter read is a keep-alive
_MIN_HELD_PIECE = 256  # smaller reads are joined, so that each does not cost an object
_LEADING = b" \t\r\n\xef\xbb\xbf"  # servers send blank lines to keep a connection alive; some, a BOM
_find_binary = re.compile(rb"[\x00-\x08\x0e-\x1f]").search  # control bytes, which no JSON or SSE holds


class ReplyReader:
    def __init__(self, request: Request) -> None:
        self.reply = Reply(engine=request.dialect.engine)
        self.streamed: bool | None = None  # until the body begins
        self.unreadable = False  # the body is too large, or in an encoding that we cannot read
        self._dialect = request.dialect
        self._wants_stream = request.stream
        self._json_lines = request.stream and request.dialect.json_lines
        self._held: list[bytes] = []  # an unfinished line, or the document so far
        self._held_bytes = 0
        self._multiline = bytearray()  # an unfinished event of several lines
        self._open_braces = 0
        self._after_cr = False
        self._skimmer: Skimmer | None = None
        self._frames: FrameReader | None = None
        self._compressed = self._has_events = self._has_output = False

    def read_headers(self, headers: Iterable[Header]) -> bool:
        """Return whether the body is compressed."""
        by_name = read_headers(headers, self.reply)
        self._json_lines = self._json_lines or b"ndjson" in by_name.get(b"content-type", b"")
        self._compressed = by_name.get(b"content-encoding", b"").strip().lower() not in (b"", b"identity")
        return self._compressed

    def read(self, data: bytes) -> int:
        """Take the next bytes of the body, and return how many chunks of output they complete."""
        if self.streamed is None:
            # Gateways mislabel bodies, and servers answer a request for a stream with a document.
            data = data.lstrip(_LEADING)
            if not data:
                return 0
            # Unless asked for events, Gemini streams the members of one array.
            self.streamed = self._json_lines or data[0] not in (b"{" if self._wants_stream else b"{[")
            if self._dialect.aws_frames and data[0] == 0:  # the top byte of a frame's length
                self._frames = FrameReader()
        if self.unreadable:
            return 0
        if self._frames:
            events = self._frames.read(data)
            self.unreadable = self._frames.is_corrupt
            return sum(map(self._read_event, events))
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 if self.streamed else 0
        if end == 0:
            self._hold(data)
            return 0
        block = self._release(data[:end]) if self._held else data[:end]
        if end < len(data):
            self._hold(data[end:])
        return self._read_lines(block)

    def skim(self, reads: list[bytes]) -> int:
        """Take many reads at once if each brings output, and nothing else; or else take none and return 0."""
        skimmer = self._skimmer
        if skimmer is None or self._multiline:
            return 0
        if not self._held and (chunks := skimmer.count_events(reads)):  # as a rule, a read is one event
            return chunks
        if self._held_bytes > _MAX_HELD_TO_SKIM or min(map(len, reads)) < _MIN_OUTPUT_BYTES:
            return 0
        block, _, rest = b"".join(self._held + reads).rpartition(b"\n")
        chunks = skimmer.count_lines(block)
        if not chunks or chunks < len(reads) - 1:  # the last may bring only the start of an event
            return 0
        self._release(b"")
        if rest:
            self._hold(rest)
        return chunks

    def end(self) -> int:
        """Take the end of the body."""
        reply, rest, chunks = self.reply, self._release(b"") if self._held else b"", 0
        if self.streamed:
            chunks = self._read_lines(rest) if rest else 0
            has_content = self._has_output or reply.finish_reasons or reply.input_tokens
        else:
            has_content = self._read_document(rest) or not self._dialect.generates
        if reply.done and not has_content and reply.error is None:
            reply.error = EMPTY_REPLY
        if self._compressed and self.streamed is not None and not self._has_events and not reply.done:
            self.unreadable = True  # the HTTP library passed on an encoding that it does not know
        reply.drop_contradictions()
        return chunks

    def _read_document(self, body: bytes) -> bool:
        """Return whether it has any content."""
        document = self._dialect.read_document(body) if body else None
        if document is None:
            self.unreadable = self.unreadable or bool(_find_binary(body))
            return False
        self.reply.done = True
        for index, part in enumerate(objects(document if type(document) is list else [document])):
            if index:  # a batch has one document for each choice
                part.setdefault("index", index)
            self._read_event(part)
        return bool(document)

    def _hold(self, data: bytes) -> None:
        self._held_bytes += len(data)
        if self._held_bytes > MAX_HELD_BYTES:
            self.unreadable = True
            self._held.clear()
        elif self._held and len(self._held[-1]) < _MIN_HELD_PIECE:
            self._held[-1] += data
        else:
            self._held.append(data)

    def _release(self, last: bytes) -> bytes:
        whole = b"".join([*self._held, last])
        self._held.clear()
        self._held_bytes = 0
        return whole

    def _read_lines(self, block: bytes) -> int:
        lines = block.splitlines()
        skimmer = None if self._multiline or len(lines) < _MIN_LINES_TO_SKIM else self._skimmer
        chunks = skimmer.count_lines(block) if skimmer else 0
        # Plain events all have as many lines. To the skimmer, a line break inside one is only white space.
        if chunks and (len(lines) - lines.count(b"")) % chunks == 0:
            return chunks
        if self._after_cr and block.startswith(b"\n"):
            del lines[0]  # the rest of a CRLF, not an empty line
        self._after_cr = block.endswith(b"\r")
        chunks = 0
        for line in lines:
            if self.unreadable or (not self._has_events and _find_binary(line)):
                self.unreadable = True
                break
            if not line:
                self._multiline.clear()
            elif line.startswith(b"data:"):
                chunks += self._read_data(line[5:].strip())
            elif line.startswith((b"{", b"[{", b",{")):  # JSON Lines, or Gemini's array or its bare error
                self._multiline.clear()
                chunks += self._read_data(line.lstrip(b"[,").rstrip())
            elif line.startswith(b"event:"):
                if line[6:].strip() == b"error":
                    self.reply.fail(None)
            elif line.startswith(b"error:"):  # older llama.cpp
                self.reply.fail(loads(line[6:]))
            elif line.startswith((b" ", b"\t", b"}")):
                chunks += self._read_data(line.strip())
        return chunks

    def _read_data(self, data: bytes) -> int:
        if data == b"[DONE]":
            self.reply.done = True
            return 0
        if not self._multiline:
            if not data.startswith(b"{"):
                return 0
            if data.endswith(b"}") and (event := loads(data)) is not None:
                return self._read_event(event)
            self._open_braces = 0
        self._multiline += data
        self._open_braces += _braces_opened(data)
        if len(self._multiline) > MAX_HELD_BYTES:
            self.unreadable = True
        elif self._open_braces > 0:
            return 0
        whole = bytes(self._multiline)
        self._multiline.clear()
        return (
            0
            if self.unreadable
            else sum(map(self._read_event, objects(loads(b"[%b]" % whole.rstrip(b",]")))))
        )

    def _read_event(self, event: Json) -> bool:
        reply = self.reply
        self._has_events = True
        output = self._dialect.read_event(event, reply)
        if error := event.get("error"):
            reply.fail(error)
        if not BODY_ROOTS.isdisjoint(event):
            read_body_fields(event, reply)
        # TensorRT-LLM sends a stream's headers after its end.
        if reply.done and type(late := event.get("Server-Timing") or event.get("server-timing")) is str:
            read_server_timing(late, reply)
        if not output:
            return False
        self._has_output = True
        if not self._frames and (self._skimmer is None or self._skimmer.output is not output):
            self._skimmer = Skimmer(self._dialect, output)
        reply.answered = reply.answered or output is Output.ANSWER
        return True


def _braces_opened(line: bytes) -> int:
    """Braces opened minus braces closed. A JSON string never spans lines, so lines count separately."""
    outside_strings = b"".join(line.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    return outside_strings.count(b"{") - outside_strings.count(b"}")
