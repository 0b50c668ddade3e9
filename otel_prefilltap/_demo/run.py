"""Trace the demo's traffic, then show it."""

import asyncio
import gc
from contextlib import ExitStack
from pathlib import Path

import click
import openai
from rich.console import Console

from .._analysis.report import analyse
from .._instrument import flush, instrument, uninstrument
from .._load.client.address import Address
from .._show.screen import Screen
from .._show.status import print_json, progress
from .._show.terminal import print_report
from .._text import escape_controls, shorten
from .._traces.calls import TracedCall
from .._traces.files import Files
from .._traces.trace_paths import DEMO_SERVICE, free_path, holds_only
from . import summary
from .simulator import MODEL, Settings, simulated_server
from .traffic import BURSTER, CHATTERS, FAILURES, ask, send_traffic


def run_demo(
    address: Address | None, model: str | None, *, endpoint: str | None, seconds: int, as_json: bool
) -> None:
    """With no `address`, the simulated engine is started."""
    screen = Screen(Console(quiet=True) if as_json else None)
    simulated = address is None
    with ExitStack() as stack:
        address = address or Address(stack.enter_context(simulated_server()), api_key="")
        engine = f"a simulated engine with {Settings.slots} slots" if simulated else model
        screen.say(f"Three tenants share {engine} for {seconds} s.")
        screen.say(f"{' and '.join(CHATTERS)} chat; {BURSTER} sends bursts of long prompts.")
        path, exported = asyncio.run(_trace(address, model or MODEL, endpoint, seconds, simulated=simulated))
    report = analyse(Files([path]), summary.OPTIONS)

    if as_json:
        print_json(report.to_dict())
    else:
        summary.heading(screen, f"A few of the calls in {path}")
        summary.draw_calls(screen, Files([path]).calls())
        summary.heading(screen, f"$ prefilltap report {path} {summary.SLO_OPTION}")
        print_report(report)
        summary.suggest(screen, path, endpoint=endpoint if exported else None, simulated=simulated)
    if not exported:
        raise click.ClickException("Not every span was exported. Is anything listening at --endpoint?")


def choose_file() -> Path:
    """The first default path that is free or holds only a simulated run."""

    def simulated(call: TracedCall) -> bool:
        return (call.service, call.model) == (DEMO_SERVICE, MODEL)

    return free_path(may_replace=lambda path: holds_only(path, simulated))


async def _trace(
    address: Address, model: str, endpoint: str | None, seconds: int, *, simulated: bool
) -> tuple[Path, bool]:
    """The file of the traces, and whether all were exported."""
    async with openai.AsyncOpenAI(
        base_url=str(address),
        default_query=dict(address.url("").params),
        api_key="unused",  # never the SDK's default, which is the key meant for OpenAI
        default_headers={name.title(): value for name, value in address.headers.items()},
        http_client=openai.DefaultAsyncHttpxClient(trust_env=not simulated),  # no proxy for loopback
        max_retries=0,
        timeout=120,
    ) as client:
        try:
            # Untraced, so that loading the model and the SDK's lazy imports are in no result.
            await ask(client, model, words=5, max_tokens=1)
        except FAILURES as error:
            reason = shorten(escape_controls(address.redact(str(error))), 300)
            raise click.ClickException(f"A first call to {address} failed: {reason}") from error
        try:
            path = choose_file()
            instrument(file=path, endpoint=endpoint, service_name=DEMO_SERVICE)
            path.write_bytes(b"")  # only now, so that a bad option leaves the last run in place
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error)) from error
        gc.freeze()  # a collection that walks all of the SDK would show as time on the network
        try:
            with progress("Calling through the openai SDK, traced by instrument()"):
                await send_traffic(client, model, seconds=seconds)
            return path, flush()
        finally:
            gc.unfreeze()
            uninstrument()
