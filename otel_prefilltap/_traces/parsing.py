"""Pieces of trace files into calls and stalls, on several cores once there is enough to pay for them."""

import multiprocessing
import os
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from threading import Thread

import msgspec

from . import documents
from .calls import ReadSummary

_BYTES_BEFORE_WORKERS = 32 * 2**20  # about as long to parse as workers take to start
_LARGEST_SENT_BYTES = 16 * 2**20  # since several pieces are in flight, each in two copies
_WORKERS = min(os.cpu_count() or 1, 4)
# A worker runs the main script again, which only our own command is known to allow.
may_start_workers = ContextVar("may_start_workers", default=True)
_OTLP_START = b'{"resourceSpans"'
_BEFORE_OTLP = re.compile(b"(?=%b)" % re.escape(_OTLP_START))


class Parsed(msgspec.Struct):
    records: list[documents.Record] = []
    reading: ReadSummary = msgspec.field(default_factory=ReadSummary)
    documents: int = 0
    parse_error: str | None = None  # of the first text that is no document, nor the incomplete start of one


def parse_all(pieces: Iterable[tuple[int, list[bytes]]]) -> Generator[tuple[int, Parsed], None, None]:
    """Each piece is a list of JSON texts, after the number of its file. The order is kept."""
    pending: deque[tuple[int, Future[bytes]]] = deque()

    def finished(leave: int) -> Iterator[tuple[int, Parsed]]:
        while len(pending) > leave:
            number, future = pending.popleft()
            yield number, msgspec.msgpack.decode(future.result(), type=Parsed)

    with ExitStack() as stack:
        submit = None
        total_bytes = 0
        for number, texts in pieces:
            total_bytes += (size := sum(map(len, texts)))
            if (
                total_bytes < _BYTES_BEFORE_WORKERS
                or size > _LARGEST_SENT_BYTES
                or _WORKERS == 1
                or not may_start_workers.get()
            ):
                yield from finished(0)
                yield number, parse(texts)
                continue
            submit = submit or stack.enter_context(_workers())
            pending.append((number, submit(texts)))
            yield from finished(3 * _WORKERS)
        yield from finished(0)


@contextmanager
def _workers() -> Iterator[Callable[[list[bytes]], Future[bytes]]]:
    """Yields a function that hands a piece to a worker.

    Submitting is what starts a worker, so it is done on a thread that blocks Ctrl-C. The worker inherits
    that for the time it takes to import, and no KeyboardInterrupt can leave one half started.
    """
    context = multiprocessing.get_context("spawn")  # not forked, since DuckDB's threads are running
    with (
        ProcessPoolExecutor(_WORKERS, context, _start_worker) as pool,
        ThreadPoolExecutor(1, initializer=_block_interrupts) as starter,
    ):
        yield lambda texts: starter.submit(pool.submit, _parse_in_worker, texts).result()


def _block_interrupts() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def parse(texts: list[bytes]) -> Parsed:
    parsed = Parsed()
    for text, document in _decoded(texts):
        if isinstance(document, str):
            parsed.reading.skipped_lines += 1
            if not _OTLP_START.startswith(text[: len(_OTLP_START)]):
                parsed.parse_error = parsed.parse_error or document
            continue
        parsed.documents += 1
        parsed.records += documents.records(document, parsed.reading)
    return parsed


def _decoded(texts: list[bytes]) -> Iterator[tuple[bytes, documents.Document | str]]:
    for text in texts:
        document = documents.decode(text)
        if isinstance(document, str):
            # After a crash or a `cat`, a document can follow another with no line break.
            yield from ((part, documents.decode(part)) for part in _BEFORE_OTLP.split(text) if part)
        else:
            yield text, document


def _parse_in_worker(texts: list[bytes]) -> bytes:
    return msgspec.msgpack.encode(parse(texts))  # several times as fast as pickle


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    Thread(target=exit_with_parent, daemon=True).start()
