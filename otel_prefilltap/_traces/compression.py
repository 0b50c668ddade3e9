"""Read a gzip or zstd file as a plain one."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from .calls import SourceError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError)

# Traces shrink 10 to 50 times, since their ids are random. Small files are harmless whatever they hold.
_MAX_EXPANSION, _MAX_UNCHECKED_BYTES = 300, 2**22
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_LENGTH_BYTES = 4  # the Collector's file exporter puts its length before each compressed message
_CHUNK_BYTES = 2**20


def is_compressed(file: io.BufferedReader) -> bool:
    head = file.peek(_LENGTH_BYTES + len(_ZSTD_MAGIC))
    return head.startswith((_GZIP_MAGIC, _ZSTD_MAGIC)) or head.startswith(_ZSTD_MAGIC, _LENGTH_BYTES)


def unpack(file: io.BufferedReader, name: str) -> tuple[io.BufferedReader, str]:
    """The file without its compression, and the encoding of its text: UTF-8, -16 or -32.

    Reading it raises one of DAMAGE where it is damaged, and SourceError if it expands too much.
    """
    if is_compressed(file):
        file = io.BufferedReader(_Decompressed(file, name), _CHUNK_BYTES)
    return file, json.detect_encoding(file.peek(4)[:4])


class _Decompressed(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self._head, self._file, self._name = file.peek(), _Counted(file), name
        self._streams = self._open_streams()
        self._stream: Any = io.BytesIO()
        self._bytes_out = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (data := self._stream.read1(len(buffer))):
            if (following := next(self._streams, None)) is None:
                return 0
            self._stream = following
        self._bytes_out += len(data)
        if self._bytes_out > _MAX_UNCHECKED_BYTES + _MAX_EXPANSION * self._file.bytes_read:
            raise SourceError(
                f"{self._name} expands more than {_MAX_EXPANSION} times, which no real data does. "
                "To read it all the same, decompress it first."
            )
        buffer[: len(data)] = data
        return len(data)

    def _open_streams(self) -> Iterator[Any]:
        file: Any = self._file
        if self._head.startswith(_GZIP_MAGIC):
            yield gzip.GzipFile(fileobj=file)
        elif self._head.startswith(_ZSTD_MAGIC):
            yield zstd.ZstdFile(file)
        else:
            while length := file.read(_LENGTH_BYTES):
                yield zstd.ZstdFile(io.BytesIO(file.read(int.from_bytes(length, "big"))))
                yield io.BytesIO(b"\n")


class _Counted:
    """A pipe cannot say how much has been read from it."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.bytes_read = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.bytes_read += len(data)
        return data
