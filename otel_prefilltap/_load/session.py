"""Run a load: the event loop, the export of its traces, and a server that is ready to measure."""

import gc
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .._errors import UserError
from .._names import LOAD_SERVICE
from .._show.status import print_json, progress, warn
from .._telemetry.telemetry import Telemetry
from .._types import Json
from .client.address import Address
from .client.connection import HttpxConnection
from .client.direct import DirectConnection
from .client.sender import ChatSender
from .client.target import Target, prepare

if sys.platform == "win32":
    from asyncio import run as _run
else:
    import resource

    from uvloop import run as _run  # a fifth less CPU for each chunk

_Result = TypeVar("_Result")

_WANTED_OPEN_FILES = 65_536
_THREAD_SWITCH_SECONDS = 0.0005  # with Python's 5 ms, the export thread would keep replies waiting


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    base_url: str
    model: str | None
    api_key: str | None
    timeout: float
    endpoint: str | None
    as_json: bool
    traces: Path | None = None  # a file to append to
    tenant_header: str | None = None

    def show(self, result: Json, print_text: Callable[[], object]) -> None:
        """Print a command's result in the form that was asked for, and then its warnings."""
        if self.as_json:
            print_json(result)
        else:
            print_text()
        for warning in result.get("warnings", ()):
            warn(warning)


def run_load(server: ServerOptions, load: Callable[[Target], Awaitable[None]]) -> None:
    """Raises `UserError`. Ctrl-C cancels `load`, and is raised once the traces are flushed."""
    telemetry = None
    try:
        address = Address(server.base_url, server.api_key)
        if server.endpoint is not None or server.traces:
            telemetry = Telemetry(service_name=LOAD_SERVICE, endpoint=server.endpoint, file=server.traces)
    except (ValueError, OSError) as error:
        raise UserError(str(error)) from None
    connect = HttpxConnection if address.proxied else DirectConnection
    sender = ChatSender(
        address, connect, telemetry=telemetry, timeout=server.timeout, tenant_header=server.tenant_header
    )

    async def main() -> None:
        try:
            with progress("Warming up"):
                target = await prepare(sender, server.model)
            await load(target)
        finally:
            await sender.close()

    try:
        run_loop(main())
    finally:
        if telemetry:
            telemetry.close()  # which logs how many calls each destination lacks, and why


def run_loop(main: Coroutine[Any, Any, _Result]) -> _Result:
    """Run it with the process set up for many streams and exact timing."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):  # macOS has a lower limit than it says
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    gc.freeze()  # or a collection would keep replies waiting while it walks all that was imported
    try:
        return _run(main)
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
