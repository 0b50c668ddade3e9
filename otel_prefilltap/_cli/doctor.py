"""`prefilltap doctor`: its options and its output. The checks are in libraries.py and delivery.py."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from .options import Duration

if TYPE_CHECKING:
    from .._doctor.delivery import Delivery
    from .._doctor.libraries import Library


@click.command(epilog="Example: prefilltap doctor --endpoint http://localhost:4318")
@click.option("--endpoint", metavar="OTLP_URL", help="As your app passes it to instrument().")
@click.option("--file", metavar="PATH", help="As your app passes it to instrument(). It is appended to.")
@click.option("--timeout", type=Duration(), default="5s", show_default=True, help="How long to wait.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(endpoint: str | None, file: str | None, timeout: float, as_json: bool) -> None:
    """Find out why you see no spans.

    Run it with your app's Python and OTEL_* variables. It lists the libraries that are traced and those that
    are not, says where spans would go, and sends one test trace there as the service prefilltap-doctor. It
    calls no LLM. It exits with 1 if spans would not arrive.
    """
    from .._doctor.delivery import send_test_trace
    from .._doctor.libraries import find_libraries

    with redirect_stdout(sys.stderr):  # for OTEL_TRACES_EXPORTER=console
        delivery = send_test_trace(endpoint, file, timeout)
    libraries = find_libraries()
    if delivery.destination:
        delivery.problems += [
            f"{library.name} {library.version} cannot be hooked, so calls through it are not traced."
            for library in libraries
            if library.status == "not hooked"
        ]
    if as_json:
        click.echo(json.dumps({"libraries": list(map(asdict, libraries)), **asdict(delivery)}, indent=2))
    else:
        _print(libraries, delivery)
    sys.exit(1 if delivery.problems else 0)


def _print(libraries: "list[Library]", delivery: "Delivery") -> None:
    from rich.console import Console
    from rich.text import Text

    # Lines are left whole, so that a URL or a command can be copied.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print("Libraries", style="bold")
    names = [f"{library.name} {library.version}" for library in libraries]
    width = max(map(len, names), default=0)
    for name, library in zip(names, libraries, strict=True):
        colour = "green" if library.status in ("hooked", "traced") else "yellow"
        note = library.note and f": {library.note}"
        console.print(Text.assemble(f"  {name:{width}}  ", (library.status, colour), note))

    facts = {
        "go to": delivery.destination,
        "service": delivery.service and f"{delivery.service}, unless your app's code names one",
        "sampler": delivery.sampler,
        "test trace": delivery.trace_id,
    }
    if any(facts.values()):
        console.print("\nSpans", style="bold")
    for label, fact in facts.items():
        if fact:
            console.print(f"  {label:12}{fact}")
    console.print()
    for note in delivery.notes:
        console.print(Text.assemble(("Note: ", "yellow"), note))
    for problem in delivery.problems:
        console.print(Text.assemble(("Problem: ", "bold red"), problem))
    if not delivery.problems:
        console.print("The test trace was delivered: look for the service prefilltap-doctor.", style="green")
        console.print(
            "If your app's spans are still missing, check that it:\n"
            "  - calls instrument(), or runs under opentelemetry-instrument\n"
            "  - reads each stream to its end or closes it, since spans are sent when a call ends\n"
            "  - gives an exporter to its own TracerProvider, if it sets one: spans then go there"
        )
