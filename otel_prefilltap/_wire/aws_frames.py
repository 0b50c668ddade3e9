"""AWS's binary event stream, which Bedrock sends in place of server-sent events.

A frame is its length, the length of its headers and a checksum (four bytes each), then the headers, a JSON
payload and another checksum. The SDK verifies the checksums, so we do not.
"""

import re
import struct
from binascii import a2b_base64

from .._types import Json
from .values import dig, loads

_PRELUDE = struct.Struct(">II4x")
_CHECKSUM_BYTES = 4
_MAX_FRAME_BYTES = 32 * 1024 * 1024  # above the format's own limit
# A header is its name, 7 for the type "string", and the value's length in two bytes.
_find_kind = re.compile(rb":(event-type|exception-type|error-code)\x07\x00(.)", re.DOTALL).search


class FrameReader:
    """Turns each frame into an event: `{type: payload}`, the model's own event, or `{"error": ...}`."""

    def __init__(self) -> None:
        self.is_corrupt = False
        self._buffer = bytearray()

    def read(self, data: bytes) -> list[Json]:
        buffer = self._buffer
        events = []
        buffer += data
        while len(buffer) >= _PRELUDE.size:
            size, header_size = _PRELUDE.unpack_from(buffer)
            payload_at = _PRELUDE.size + header_size
            self.is_corrupt = not payload_at + _CHECKSUM_BYTES <= size <= _MAX_FRAME_BYTES
            if self.is_corrupt or len(buffer) < size:
                break
            headers = buffer[_PRELUDE.size : payload_at]
            payload = buffer[payload_at : size - _CHECKSUM_BYTES]
            if type(event := _to_event(headers, payload)) is dict:
                events.append(event)
            del buffer[:size]
        return events


def _to_event(headers: bytearray, payload: bytearray) -> object:
    found = _find_kind(headers)
    if found is None:
        return None
    kind = headers[found.end() : found.end() + ord(found[2])].decode("latin-1")
    if found[1] != b"event-type":
        return {"error": {"type": kind}}
    if kind != "chunk":
        return {kind: loads(payload)}
    try:
        return loads(a2b_base64(dig(loads(payload), "bytes")))
    except (TypeError, ValueError):
        return None
