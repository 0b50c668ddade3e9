"""`prefilltap doctor`: its options and its output."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from .options import duration, json_option

if TYPE_CHECKING:
    from .._doctor.checks import Checkup


@click.command(epilog="Example: prefilltap doctor --endpoint http://localhost:4318")
@click.option("--endpoint", metavar="OTLP_URL", help="As your app passes it to instrument().")
@click.option("--file", metavar="PATH", help="As your app passes it to instrument(). It is appended to.")
@click.option("--timeout", type=duration, default="5s", help="How long to wait.")
@json_option
def command(endpoint: str | None, file: str | None, timeout: float, as_json: bool) -> None:
    """Find out why you see no spans.

    Run it with your app's Python and OTEL_* variables. It lists the libraries that are traced and those that
    are not, says where spans would go, and sends one test trace there as the service prefilltap-doctor. It
    calls no LLM. It exits with 1 if spans would not arrive.
    """
    from .._doctor.checks import run_checks
    from .._show.status import print_json

    result = run_checks(endpoint, file, timeout)
    if as_json:
        print_json(asdict(result))
    else:
        _print(result)
    sys.exit(1 if result.problems else 0)


def _print(result: "Checkup") -> None:
    """Lines are left whole, so that a URL or a command can be copied."""
    click.secho("Libraries", bold=True)
    names = [f"{library.name} {library.version}" for library in result.libraries]
    width = max(map(len, names), default=0)
    for name, library in zip(names, result.libraries, strict=True):
        colour = "green" if library.status in ("hooked", "traced") else "yellow"
        note = library.note and f": {library.note}"
        click.echo(f"  {name:{width}}  {click.style(library.status, colour)}{note}")

    facts = {
        "go to": result.destination,
        "service": result.service and f"{result.service}, unless your app's code names one",
        "sampler": result.sampler,
        "test trace": result.trace_id,
    }
    if any(facts.values()):
        click.secho("\nSpans", bold=True)
    for label, fact in facts.items():
        if fact:
            click.echo(f"  {label:12}{fact}")
    click.echo()
    for note in result.notes:
        click.echo(click.style("Note: ", "yellow") + note)
    for problem in result.problems:
        click.echo(click.style("Problem: ", "red", bold=True) + problem)
    if not result.problems:
        click.secho("The test trace was delivered: look for the service prefilltap-doctor.", fg="green")
        click.echo(
            "If your app's spans are still missing, check that it:\n"
            "  - calls instrument(), or runs under opentelemetry-instrument\n"
            "  - reads each stream to its end or closes it, since spans are sent when a call ends\n"
            "  - gives an exporter to its own TracerProvider, if it sets one: spans then go there"
        )
