"""What every command writes in the same way: JSON and files, and warnings and progress on standard error."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from .._errors import UserError
from .._text import escape_controls

STANDARD_OUTPUT = Path("-")
_LOG_INTERVAL_SECONDS = 10  # between lines of progress, where there is no terminal for a bar
_REDRAWS_PER_SECOND = 2  # few, since a load test shares its process with the bar


def warn(text: str) -> None:
    click.secho(f"! {escape_controls(text)}", fg="yellow", err=True)


def inform(text: str) -> None:
    click.echo(escape_controls(text), err=True)


def print_json(result: object) -> None:
    click.echo(json.dumps(result, indent=2))


@contextmanager
def output_file(path: Path) -> Iterator[TextIO]:
    """Open a file, or standard output for `-`. Afterwards, say that it was written or why it was not."""
    try:
        with click.open_file(str(path), "w", encoding="utf-8") as file:
            yield cast(TextIO, file)
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    if path != STANDARD_OUTPUT:
        inform(f"Wrote {path}")


class ProgressBar:
    def __init__(self, bar: Progress, label: str, total: int | None) -> None:
        self._bar = bar
        bar.add_task(label, total=total)
        [self._task] = bar.tasks
        self._logged_at = time.monotonic()

    def advance(self, label: str | None = None) -> None:
        """Count one more step of the total."""
        self._bar.update(self._task.id, advance=1, description=label)
        self._log()

    def read(self, share: float) -> None:
        """Take the share of the traces read so far. Once they are all read, they are being analysed."""
        label = None if share < 1 else "Analysing"
        self._bar.update(self._task.id, total=1, completed=min(share, 0.99), description=label)
        self._log()

    def _log(self) -> None:
        if self._bar.disable and time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            inform(f"{self._task.description}: {self._task.percentage:.0f}%")


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[ProgressBar]:
    """A bar that disappears at the end. In a log it is a line now and then."""
    console = Console(stderr=True)
    done = TaskProgressColumn("{task.completed:,}/{task.total:,}") if total else TaskProgressColumn()
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        done,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=_REDRAWS_PER_SECOND,
        disable=not console.is_terminal,
    ) as bar:
        yield ProgressBar(bar, label, total)
