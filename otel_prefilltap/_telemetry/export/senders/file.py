"""OTLP JSON Lines, the Collector's file format. OpenTelemetry's exporter for it pins one SDK release."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import FileIO
from typing import Any

import msgspec

from .... import _names as names
from ...._process.threads import without_blocking_greenlets
from ...._types import Json
from ...tree import PlainSpan

if sys.platform != "win32":
    import fcntl

_FAILED_STATUS = {"code": 2}


def check_file(path: str | os.PathLike[str]) -> str:
    """Return the absolute path, which stays right when the app changes its folder."""
    path = os.path.abspath(os.path.expanduser(path))
    try:
        FileIO(path, "a+").close()
    except OSError as error:
        raise OSError(error.errno, f"cannot append spans to the file: {error.strerror}", path) from None
    return path


class FileSender:
    def __init__(self, path: str, resource: Mapping[str, Any]) -> None:
        self._path = path
        self._resource = {"attributes": _attributes(resource)}

    def encode(self, spans: Sequence[PlainSpan]) -> bytes:
        return msgspec.json.encode(list(map(_span, spans)))[1:-1]

    def send(self, parts: list[bytes]) -> int:
        spans = msgspec.Raw(b"[%b]" % b",".join(parts))
        scope = {"scope": {"name": names.SCOPE, "version": names.VERSION}, "spans": spans}
        line = msgspec.json.encode({"resourceSpans": [{"resource": self._resource, "scopeSpans": [scope]}]})
        without_blocking_greenlets(lambda: self._write(line + b"\n"))
        return 0

    def _write(self, line: bytes) -> None:
        # Opened for each batch, so that it can be rotated.
        with FileIO(self._path, "a+") as file:
            _set_lock(file, "LOCK_EX")
            try:
                _append(file, line)
            finally:
                _set_lock(file, "LOCK_UN")  # closing would not do it, after a fork meanwhile


def _set_lock(file: FileIO, operation: str) -> None:
    """Keep other writers out. Where nothing can be locked, a line is still appended by a single write."""
    with suppress(OSError, NameError):  # Windows has no fcntl
        fcntl.flock(file, getattr(fcntl, operation))


def _append(file: FileIO, line: bytes) -> None:
    size = file.seek(0, os.SEEK_END) if file.seekable() else 0
    if size:
        file.seek(size - 1)
        if file.read(1) != b"\n":  # a crash left the last line incomplete
            line = b"\n" + line
    try:
        while line:  # after a short write, the next one tells why
            line = line[file.write(line) :]
    except OSError:
        with suppress(OSError):
            file.truncate(size)
        raise


def _span(span: PlainSpan) -> Json:
    result = {
        "traceId": f"{span.trace_id:032x}",
        "spanId": f"{span.span_id:016x}",
        "name": span.name,
        "kind": span.kind,
        "startTimeUnixNano": str(span.started_ns),
        "endTimeUnixNano": str(span.ended_ns),
        "attributes": _attributes(span.attributes),
        "status": _FAILED_STATUS if span.failed else {},
    }
    if span.parent_id:
        result["parentSpanId"] = f"{span.parent_id:016x}"
    if span.trace_state:
        result["traceState"] = span.trace_state
    if span.events:
        result["events"] = [
            {"timeUnixNano": str(at_ns), "name": name, "attributes": _attributes(attributes)}
            for name, at_ns, attributes in span.events
        ]
    return result


def _attributes(attributes: Mapping[str, Any]) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Any) -> Json:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, float):
        return {"doubleValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": _attributes(value)}}
    return {"arrayValue": {"values": list(map(_value, value))}}
