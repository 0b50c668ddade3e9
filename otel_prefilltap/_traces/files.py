"""Trace files, read a piece at a time so that their size does not matter."""

import codecs
import glob
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from .calls import Reading, SourceError, TracedCall
from .documents import Record, calls_among
from .parsing import Parsed, parse_all
from .source import Progress as Progress

MAX_DOCUMENT_BYTES = 512 * 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES, _PIECE_TEXTS = 2**20, 2000


@dataclass(frozen=True)
class Files:
    """Paths, globs, or `-` for standard input."""

    patterns: Sequence[str | os.PathLike[str]]

    def __str__(self) -> str:
        return ", ".join(_name(os.fspath(pattern)) for pattern in self.patterns)

    def between(self, since: datetime, until: datetime) -> "Files":
        return self

    def find(self, *, trace_id: str | None = None, response_id: str | None = None) -> list[TracedCall]:
        return calls_among(self.read(Reading(), lambda _: None), trace_id=trace_id, response_id=response_id)

    def read(self, reading: Reading, progress: Progress) -> Iterator[Record]:
        paths = [path for pattern in self.patterns for path in _expand(os.fspath(pattern))]
        sizes = [os.path.getsize(path) if os.path.isfile(path) else 0 for path in paths]
        total_bytes, done_bytes = sum(sizes), 0

        def pieces() -> Iterator[tuple[int, list[bytes]]]:
            nonlocal done_bytes
            for number, path in enumerate(paths):
                try:
                    with _open(path) as file:
                        for texts in _pieces(file, _name(path), reading):
                            yield number, texts
                            if sizes[number]:
                                progress(min((done_bytes + file.tell()) / total_bytes, 0.99))
                except OSError as error:
                    raise SourceError(f"Cannot read {path}: {error.strerror or error}.") from error
                done_bytes += sizes[number]

        with closing(parse_all(pieces())) as results:
            for number, of_file in groupby(results, itemgetter(0)):
                yield from _records(map(itemgetter(1), of_file), _name(paths[number]), reading)


def read_calls(patterns: Sequence[str | os.PathLike[str]]) -> list[TracedCall]:
    """The calls in trace files, each once, in order of start. Raises SourceError."""
    return Files(patterns).find()


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


def _expand(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        raise SourceError(f"{pattern} is a folder. Name its files, as in {os.path.join(pattern, '*.jsonl')}.")
    if pattern == "-" or os.path.exists(pattern):
        return [pattern]
    if paths := sorted(filter(os.path.isfile, glob.glob(os.path.expanduser(pattern), recursive=True))):
        return paths
    raise SourceError(f"No such file: {pattern}")


def _open(path: str) -> io.BufferedReader:
    raw: Any = sys.stdin.buffer if path == "-" else io.FileIO(path)
    return io.BufferedReader(raw, 2**20)


def _records(pieces: Iterable[Parsed], name: str, reading: Reading) -> Iterator[Record]:
    documents, fault = 0, None
    for number, parsed in enumerate(pieces):
        documents += parsed.documents
        fault = fault or parsed.fault
        reading.add(parsed.reading)
        yield from parsed.calls
        yield from parsed.stalls
        # Not at the first piece, which may be the second half of a line.
        if number and fault and not documents:
            break
    if fault and not documents:
        raise SourceError(
            f"{name} is not a trace file ({fault}). It must be whole OTLP JSON or a JSON download from "
            "Jaeger. Protobuf, and compression other than gzip, are not read."
        )


def _pieces(file: io.BufferedReader, name: str, reading: Reading) -> Iterator[list[bytes]]:
    piece, size_bytes = [], 0
    try:
        for text in _texts(_lines(file, name), name):
            piece.append(text)
            size_bytes += len(text)
            if size_bytes >= _PIECE_BYTES or len(piece) >= _PIECE_TEXTS:
                yield piece
                piece, size_bytes = [], 0
    except (EOFError, zlib.error, gzip.BadGzipFile):
        reading.cut_off.append(f"{name} is a damaged or unfinished gzip file, and was read up to the damage.")
    yield piece


def _lines(file: Any, name: str) -> Iterator[bytes]:
    if file.peek(2).startswith(_GZIP_MAGIC):
        file = gzip.GzipFile(fileobj=file)
    encoding = json.detect_encoding(file.peek(4)[:4])
    if encoding != "utf-8":
        file = codecs.EncodedFile(file, "utf-8", encoding, "replace")
    while line := file.readline(MAX_DOCUMENT_BYTES):
        _check_size(len(line), name)
        yield line


def _texts(lines: Iterable[bytes], name: str) -> Iterator[bytes]:
    """Each line, except that indented JSON runs from a lone opening bracket to its unindented match."""
    indented = bytearray()
    for line in lines:
        if indented or (len(line) < 80 and line.strip() in (b"{", b"[")):
            indented += line
            _check_size(len(indented), name)
            if line.rstrip() in (b"}", b"]"):
                yield bytes(indented)
                indented.clear()
        elif not line.isspace():
            yield line
    if indented:
        yield bytes(indented)


def _check_size(size_bytes: int, name: str) -> None:
    if size_bytes >= MAX_DOCUMENT_BYTES:
        raise SourceError(
            f"{name} holds a line or JSON document of over {MAX_DOCUMENT_BYTES >> 20} MB. "
            "Large inputs must be JSON Lines."
        )
