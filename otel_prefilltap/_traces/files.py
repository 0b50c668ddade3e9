"""Trace files, read a piece at a time so that their size does not matter."""

import codecs
import glob
import io
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from .calls import ReadSummary, SourceError, TracedCall
from .compression import DAMAGE, is_compressed, unpack
from .documents import Record, calls_among
from .parsing import Parsed, parse, parse_all
from .period import texts_near
from .source import Progress, unwatched

MAX_DOCUMENT_BYTES = 512 * 2**20
_PIECE_BYTES, _PIECE_TEXTS = 2**20, 2000


@dataclass(frozen=True)
class Files:
    """Paths, globs, or `-` for standard input."""

    patterns: Sequence[str | os.PathLike[str]]
    since: datetime | None = None  # calls far from this time may be left out
    until: datetime | None = None

    def __str__(self) -> str:
        return ", ".join(_name(os.fspath(pattern)) for pattern in self.patterns)

    def calls(self) -> list[TracedCall]:
        """Each once, in order of start."""
        return calls_among(self.read(ReadSummary()))

    def read(self, reading: ReadSummary, progress: Progress = unwatched) -> Iterator[Record]:
        paths = self._paths()
        sizes = [os.path.getsize(path) if os.path.isfile(path) else 0 for path in paths]
        total_bytes = sum(sizes)
        done_bytes = 0

        def pieces() -> Iterator[tuple[int, list[bytes]]]:
            nonlocal done_bytes
            for number, path in enumerate(paths):
                try:
                    with _open(path) as file:
                        texts = _texts(_lines(file, _name(path)), _name(path))
                        if self.since or self.until:
                            texts = texts_near(texts, file.name, self.since, self.until)
                        for piece in _pieces(texts, _name(path), reading):
                            yield number, piece
                            if sizes[number]:
                                progress(min((done_bytes + file.tell()) / total_bytes, 0.99))
                except OSError as error:
                    raise SourceError(f"Cannot read {path}: {error.strerror or error}.") from error
                done_bytes += sizes[number]

        with closing(parse_all(pieces())) as results:
            for number, of_file in groupby(results, itemgetter(0)):
                yield from _records(map(itemgetter(1), of_file), _name(paths[number]), reading)

    def watch(self) -> Callable[[ReadSummary], Iterator[Record]]:
        if "-" in self.patterns:
            raise SourceError("Standard input cannot be followed. Name the files that are growing.")
        offsets: dict[tuple[int, int], int] = {}  # by device and inode, which outlast a rotation

        def read_new(reading: ReadSummary) -> Iterator[Record]:
            present = set()
            for path in self._paths():
                with suppress(FileNotFoundError), _open(path) as file:
                    status = os.fstat(file.fileno())
                    present.add(key := (status.st_dev, status.st_ino))
                    offset = offsets.get(key, 0)
                    if offset != status.st_size:
                        offsets[key] = yield from _read_from(
                            file, offset if offset < status.st_size else 0, reading
                        )
            for key in offsets.keys() - present:
                del offsets[key]

        return read_new

    def _paths(self) -> list[str]:
        return [path for pattern in self.patterns for path in _expand(os.fspath(pattern))]


def _read_from(file: io.BufferedReader, offset: int, reading: ReadSummary) -> Generator[Record, None, int]:
    """The records of the whole lines from `offset` on. Returns the offset of the first line not read."""
    if is_compressed(file):  # It cannot be read from an offset, so it is read again whole.
        size = os.fstat(file.fileno()).st_size
        yield from Files([file.name]).read(ReadSummary())
        return size
    file.seek(offset)
    while lines := [line for line in file.readlines(_PIECE_BYTES) if line.endswith(b"\n")]:
        offset += sum(map(len, lines))
        file.seek(offset)  # to before a line that is still being written
        yield from _records([parse([line for line in lines if not line.isspace()])], file.name, reading)
    return offset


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


def _records(pieces: Iterable[Parsed], name: str, reading: ReadSummary) -> Iterator[Record]:
    documents = 0
    parse_error = None
    for number, parsed in enumerate(pieces):
        documents += parsed.documents
        parse_error = parse_error or parsed.parse_error
        reading.add(parsed.reading)
        yield from parsed.records
        # Give up only after the first piece, since a file may begin in the middle of a line.
        if number and parse_error and not documents:
            break
    if parse_error and not documents:
        raise SourceError(
            f"{name} is not a trace file ({parse_error}). It must be whole OTLP JSON or a JSON download from "
            "Jaeger, plain or compressed with gzip or zstd. Protobuf is not read."
        )


def _pieces(texts: Iterable[bytes], name: str, reading: ReadSummary) -> Iterator[list[bytes]]:
    piece = []
    size_bytes = 0
    try:
        for text in texts:
            piece.append(text)
            size_bytes += len(text)
            if size_bytes >= _PIECE_BYTES or len(piece) >= _PIECE_TEXTS:
                yield piece
                piece = []
                size_bytes = 0
    except DAMAGE:
        reading.cut_off.append(f"{name} is damaged or unfinished, and was read up to that point.")
    yield piece


def _lines(file: Any, name: str) -> Iterator[bytes]:
    file, encoding = unpack(file, name)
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
