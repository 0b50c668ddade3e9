"""Open a file that a person saved, and say in one line what goes wrong with it."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from .._traces.compression import DAMAGE, unpack
from .client.errors import LoadError

_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")
_HEAD_BYTES = 256  # enough to tell traces from a table


@contextmanager
def file_errors(opening: str) -> Iterator[None]:
    """Turn what reading or writing a file raises into a `LoadError` that begins so."""
    try:
        yield
    except (OSError, ValueError, LookupError, csv.Error, *DAMAGE) as error:
        raise LoadError(f"{opening} {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[tuple[str, TextIO]]:
    """How the file begins, less white space, and the file. Bytes of another encoding become U+FFFD."""
    with open(path, "rb") as raw:
        file, found_encoding = unpack(raw, "It")
        head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        if head.startswith(_NOT_TEXT):
            raise ValueError("It is a spreadsheet, a zip archive or a Parquet file. Save it as CSV.")
        encoding = encoding or found_encoding
        yield "".join(head.decode(encoding, "ignore").split()), io.TextIOWrapper(file, encoding, "replace")
