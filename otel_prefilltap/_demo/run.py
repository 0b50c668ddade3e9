"""Trace the demo's traffic, then show it."""

import asyncio
import gc
import shlex
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click
import openai
from rich.console import Console

from .. import flush, instrument, uninstrument
from .._cli import report
from .._load.client.address import Address
from .._text import inert, shorten
from .._traces.calls import SourceError, TracedCall
from .._traces.files import read_calls
from .._traces.trace_paths import DEMO_SERVICE, default_paths, holds_only
from .simulator import MODEL, simulated_server
from .traffic import BURSTER, CHATTERS, FAILURES, ask, send_traffic
from .waterfall import Waterfall

_SLOTS = 4


@dataclass
class Server:
    address: Address
    model: str
    simulated: bool = False


def run_demo(server: Server | None, *, endpoint: str | None, seconds: int, as_json: bool) -> None:
    console = Console(quiet=as_json, markup=False, highlight=False, emoji=False)
    with ExitStack() as stack:
        if server is None:
            base_url = stack.enter_context(simulated_server(slots=_SLOTS))
            server = Server(Address(base_url), MODEL, simulated=True)
        path, exported = asyncio.run(_trace(server, endpoint, seconds, console))
    try:
        calls = read_calls([path])
    except SourceError as error:
        raise click.ClickException(str(error)) from error

    console.print(f"\nA few of the calls in {path}\n", style="bold underline")
    console.print(Waterfall(calls))
    console.print(f"$ prefilltap report {path} --ttft-slo 500ms\n", style="bold")
    arguments = [str(path), "--ttft-slo", "500ms", *(["--json"] if as_json else [])]
    report.command.main(arguments, standalone_mode=False)
    _suggest(console, path, endpoint=endpoint if exported else None, simulated=server.simulated)
    if not exported:
        raise click.ClickException("Not every span was exported. Is anything listening at --endpoint?")


def choose_file() -> Path:
    """The first default path that is free or holds only a simulated run."""

    def simulated(call: TracedCall) -> bool:
        return (call.service, call.model) == (DEMO_SERVICE, MODEL)

    plain = (path for path in default_paths() if not path.is_symlink())
    return next(path for path in plain if not path.exists() or holds_only(path, simulated))


async def _trace(server: Server, endpoint: str | None, seconds: int, console: Console) -> tuple[Path, bool]:
    base_url = server.address.url("")
    async with openai.AsyncOpenAI(
        base_url=str(server.address),
        default_query=dict(base_url.params),
        api_key="unused",  # never the SDK's default, which is the key meant for OpenAI
        default_headers={name.title(): value for name, value in server.address.headers.items()},
        http_client=openai.DefaultAsyncHttpxClient(trust_env=not server.simulated),  # no proxy for loopback
        max_retries=0,
        timeout=120,
    ) as client:
        try:
            # Untraced, so that loading the model and the SDK's lazy imports are in no result.
            await ask(client, server.model, words=5, max_tokens=1)
        except FAILURES as error:
            reason = shorten(inert(server.address.redact(str(error))), 300)
            raise click.ClickException(f"A first call to {server.address} failed: {reason}") from error
        try:
            path = choose_file()
            instrument(file=path, endpoint=endpoint, service_name=DEMO_SERVICE)
            path.write_bytes(b"")  # only now, so that a bad option leaves the last run in place
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error)) from error
        gc.freeze()  # a collection that walks all of the SDK would show as time on the network
        try:
            engine = f"a simulated engine with {_SLOTS} slots" if server.simulated else inert(server.model)
            console.print(f"Three tenants share {engine} for {seconds} s.")
            console.print(f"{' and '.join(CHATTERS)} chat; {BURSTER} sends bursts of long prompts.")
            with console.status("Calling through the openai SDK, traced by instrument()"):
                await send_traffic(client, server.model, seconds=seconds)
            return path, flush()
        finally:
            gc.unfreeze()
            uninstrument()


def _suggest(console: Console, path: Path, *, endpoint: str | None, simulated: bool) -> None:
    program = _program()
    steps = {"Charts of this run": [f"{program} report {path} --html report.html"]}
    if endpoint:
        steps["These calls in Jaeger or Tempo"] = [f"look for the service {DEMO_SERVICE}"]
    else:
        steps["The spans in Jaeger, at http://localhost:16686"] = [
            "docker compose -f examples/compose.yaml up -d",
            f"{program} demo --endpoint http://localhost:4318",
        ]
    if simulated:
        steps["A real server"] = [f"{program} demo --base-url http://localhost:8000/v1 --model NAME"]
    steps["Your own app"] = ['from otel_prefilltap import instrument; instrument(file="app.jsonl")']
    console.print("\nTry next", style="bold underline")
    for title, lines in steps.items():
        console.print(f"  {title}:")
        for line in lines:
            console.print(f"    {line}", style="cyan", soft_wrap=True)


def _program() -> str:
    """A command that works if pasted: after `make demo`, ours is in .venv and not on the PATH."""
    if shutil.which("prefilltap"):
        return "prefilltap"
    is_script = Path(sys.argv[0]).stem == "prefilltap"
    return shlex.join([sys.argv[0]] if is_script else [sys.executable, "-m", "otel_prefilltap"])
