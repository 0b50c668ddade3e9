"""What probe, sweep and replay share: their options, the event loop, progress and export."""

import gc
import re
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from .options import Duration, OutputFile

if TYPE_CHECKING:
    from pathlib import Path

    from .._load.target import Target
    from .._telemetry import Telemetry

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Result = TypeVar("_Result")

INTERRUPTED = 130  # the exit status after Ctrl-C
MOST_TOKENS = 10_000_000
TOKENS, SAMPLES = click.IntRange(1, MOST_TOKENS), click.IntRange(1, 1_000_000)
COUNT: dict[str, Any] = {"metavar": "N", "show_default": True}
_FLUSH_SECONDS = 10.0
_WANTED_OPEN_FILES = 65_536


def server_options(command: _Command) -> _Command:
    """Add `as_json`, `endpoint` (for `exporting`), and the keywords of `connected`."""
    options = (
        click.option(
            "--base-url",
            required=True,
            metavar="URL",
            envvar="OPENAI_BASE_URL",
            show_envvar=True,
            help="An OpenAI-compatible API, such as http://localhost:8000/v1.",
        ),
        click.option("--model", help="By default, the server is asked."),
        click.option("--api-key", metavar="KEY", envvar="OPENAI_API_KEY", show_envvar=True, help="Its key."),
        click.option(
            "--timeout",
            type=Duration(),
            default="10m",
            show_default=True,
            help="The longest a call may take.",
        ),
        click.option("--endpoint", metavar="OTLP_URL", help="Export the measured calls as traces."),
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    )
    for option in reversed(options):
        command = option(command)
    return command


output_length_option = click.option(
    "--output-length", "--max-tokens", type=TOKENS, default=64, help="Tokens to ask for in a reply.", **COUNT
)
traces_option = click.option(
    "--traces", type=OutputFile(".jsonl", ".json"), help="Add the measured calls to this trace file."
)


def needs_no_server(context: click.Context, parameter: click.Parameter, value: _Result) -> _Result:
    """The callback of an eager option with which --base-url is not required."""
    if value:
        context.default_map = {"base_url": "unused"}
    return value


def run(main: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a load. A `LoadError` becomes one line and exit status 1. Ctrl-C cancels `main`, then is raised."""
    from .._load.problems import LoadError

    if sys.platform == "win32":
        from asyncio import run as run_loop
    else:
        from uvloop import run as run_loop  # a fifth less CPU for each chunk

    _allow_many_connections()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0005)  # else the export thread keeps bytes waiting for 5 ms at a time
    gc.freeze()  # and a collection, for as long as it takes to walk all that was imported
    try:
        return run_loop(main)
    except LoadError as problem:
        raise failure(str(problem)) from None
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)


@contextmanager
def exporting(endpoint: str | None, file: "Path | None" = None) -> Iterator["Telemetry | None"]:
    """Traces go to either, both or neither. The file is appended to. All is flushed on the way out."""
    if endpoint is None and file is None:
        yield None
        return
    from .. import _process as process
    from .._telemetry import Telemetry

    try:
        telemetry = Telemetry(service_name="prefilltap", endpoint=endpoint, file=file)
    except (ValueError, OSError) as error:
        raise click.UsageError(str(error)) from None
    try:
        yield telemetry
    finally:
        exported = process.flush([telemetry], _FLUSH_SECONDS)
        telemetry.retire()
        if not exported:
            warn(f"Some traces did not reach {telemetry.describe()}.")


@asynccontextmanager
async def connected(
    telemetry: "Telemetry | None",
    *,
    base_url: str,
    model: str | None,
    api_key: str | None,
    timeout: float,
    tenant_header: str | None = None,
) -> AsyncIterator["Target"]:
    """The server, warmed up and calibrated. Its notes have been printed."""
    from .._load.address import Address
    from .._load.connection import HttpxConnection
    from .._load.direct import DirectConnection
    from .._load.sender import Sender
    from .._load.target import prepare

    if tenant_header is not None and not re.fullmatch(r"[\w-]+", tenant_header, re.ASCII):
        raise click.UsageError("--tenant-header must be the name of a header, such as x-tenant-id.")
    try:
        address = Address(base_url, api_key)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        await address.client().aclose()
    except (ImportError, OSError, ValueError) as error:
        raise failure(f"The proxy or SSL_CERT_FILE of the environment is of no use: {error}") from None
    connect = HttpxConnection if address.proxied else DirectConnection
    sender = Sender(address, connect, telemetry=telemetry, timeout=timeout, tenant_header=tenant_header)
    try:
        with progress("Warming up"):
            target = await prepare(sender, model)
        for note in target.notes:
            warn(note)
        yield target
    finally:
        await sender.close()


async def calibrate(target: "Target", input_tokens: int) -> int:
    """Do so, and say so, if the server reports no timing. Return the number of calls that it took."""
    if target.reports_timing:
        return 0
    with progress("Calibrating"):
        calls = await target.calibrate(input_tokens)
    warn(
        f"The server reports no timing, so {calls} small extra calls were sent to calibrate "
        "the split between queue and prefill."
    )
    return calls


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """A bar on a terminal's stderr. Call what it yields as each call ends, with a new label if you like."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda label=None: None
        return
    counts = [MofNCompleteColumn()] if total else []
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), *counts, TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=total)
        yield lambda label=None: bar.update(task, advance=1, description=label)


def failure(text: str) -> click.ClickException:
    from .._text import inert

    return click.ClickException(inert(text))


def warn(text: str) -> None:
    from .._text import inert

    click.secho(f"! {inert(text)}", fg="yellow", err=True)


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):  # macOS has a lower limit than it says
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
