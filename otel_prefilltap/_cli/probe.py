"""`prefilltap probe`"""

import os
import sys
from typing import Any

import click
from click.core import ParameterSource

from . import load


def _prompt(text: str) -> str:
    text = (sys.stdin.buffer.read() if text == "-" else os.fsencode(text)).decode("utf-8-sig", "replace")
    if not text.strip():
        raise click.BadParameter("it is empty")
    return text


@click.command(
    cls=load.LoadCommand,
    short_help="Time one call, phase by phase.",
    epilog="\b\nExamples:\n"
    "  prefilltap probe --base-url http://localhost:8000/v1\n"
    "  prefilltap probe --base-url http://localhost:8000/v1 --input-length 4000 --samples 10 --json",
)
@load.server_options
@click.option(
    "--prompt", type=_prompt, metavar="TEXT", help="Send this, not a made-up prompt. - reads standard input."
)
@click.option(
    "--input-length", type=load.TOKENS, default=256, help="Tokens in the made-up prompt.", metavar="N"
)
@load.output_length_option
@click.option(
    "--samples", type=load.SAMPLES, default=1, help="Calls to make, one after another.", metavar="N"
)
@click.option(
    "--network-rtt-ms",
    type=load.milliseconds,
    metavar="X",
    help="The round trip, in place of the measured one, which ends at the nearest proxy.",
)
@load.traces_option
@click.pass_context
def command(context: click.Context, /, **options: Any) -> None:
    """Send a streamed chat call, show where its time went, and say what to do about the largest phase."""
    from .._load.probe.run import ProbeOptions, run_probe

    if options["prompt"] and context.get_parameter_source("input_length") is not ParameterSource.DEFAULT:
        raise click.UsageError("Give --prompt or --input-length, not both.")
    run_probe(ProbeOptions(**options))
