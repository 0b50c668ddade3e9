"""Choose a file for a command's output without overwriting one of the user's."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from .calls import ReadSummary, SourceError, TracedCall
from .files import Files

DEMO_SERVICE = "prefilltap-demo"


def free_path(name: str = "traces.jsonl", may_replace: Callable[[Path], bool] = lambda path: False) -> Path:
    """The first of traces.jsonl, traces-2.jsonl and so on that is free, or a file that may be replaced."""
    first = Path(name)
    paths = (first.with_stem(f"{first.stem}-{number}") if number > 1 else first for number in count(1))
    return next(path for path in paths if not path.is_symlink() and (not path.exists() or may_replace(path)))


def holds_only(path: Path, is_ours: Callable[[TracedCall], bool]) -> bool:
    """Whether this is a whole trace file with some calls of ours, and no others."""
    found = False
    reading = ReadSummary()
    try:
        for record in Files([path]).read(reading) if path.is_file() else ():
            if isinstance(record, TracedCall):
                if not is_ours(record):
                    return False
                found = True
    except SourceError:
        return False
    return found and not (reading.skipped or reading.cut_off)
