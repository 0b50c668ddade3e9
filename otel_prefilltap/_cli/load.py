"""The options that probe, sweep and replay share, and their exit statuses."""

import math
import re
import sys
from typing import Any

import click

from .options import OutputFile, duration, json_option, together, url

_INTERRUPTED = 130  # the exit status after Ctrl-C
MAX_TOKENS = 10_000_000
TOKENS = click.IntRange(1, MAX_TOKENS)
SAMPLES = click.IntRange(1, 1_000_000)
COUNT: dict[str, Any] = {"type": click.IntRange(1, 10**8), "metavar": "N"}


api_key_option = click.option(
    "--api-key",
    metavar="KEY",
    help="By default PREFILLTAP_API_KEY, or OPENAI_API_KEY for OpenAI and the server of OPENAI_BASE_URL.",
)


# `as_json`, and the fields of `ServerOptions` that every command has.
server_options = together(
    click.option(
        "--base-url",
        type=url,
        required=True,
        envvar="OPENAI_BASE_URL",
        show_envvar=True,
        show_default=False,  # `needs_no_server` sets one
        help="An OpenAI-compatible API, such as http://localhost:8000/v1.",
    ),
    click.option("--model", help="By default, the server is asked."),
    api_key_option,
    click.option("--timeout", type=duration, default="10m", help="For one call."),
    click.option("--endpoint", metavar="OTLP_URL", help="Export the measured calls as traces."),
    json_option,
)
# What an engine's step may hold, for `simulate` and `whatif`.
step_options = together(
    click.option(
        "--max-num-batched-tokens",
        "--chunked-prefill-size",
        "token_budget",
        help="Tokens in a step.",
        **COUNT,
    ),
    click.option(
        "--long-prefill-token-threshold", "chunk_cap", help="Tokens of one prompt in a step.", **COUNT
    ),
)
output_length_option = click.option(
    "--output-length",
    "--max-tokens",
    type=TOKENS,
    default=64,
    help="Tokens to ask for in a reply.",
    metavar="N",
)
traces_option = click.option(
    "--traces", type=OutputFile(".jsonl", ".json"), help="Add the measured calls to this trace file."
)
decimal_option = click.option(
    "--decimal", type=click.Choice(["point", "comma"]), help="The file's decimal mark, if that is in doubt."
)


def needs_no_server(context: click.Context, parameter: click.Parameter, value: object) -> object:
    """The callback of an eager option with which --base-url is not required."""
    if value:
        context.default_map = {"base_url": "unused"}
    return value


def tenant_limit(text: str) -> tuple[str, int]:
    tenant, _, calls = text.rpartition("=")
    if not (tenant and re.fullmatch(r"[1-9]\d{0,8}", calls.strip(), re.ASCII)):
        raise click.BadParameter(f"{text!r} is not a tenant and a number of calls at once, such as acme=2")
    return tenant, int(calls)


def milliseconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise click.BadParameter("it must be a number of milliseconds, zero or more")
    return float(text)


def factor(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d)?)x?", text.strip().lower())
    if not (match and 1e-6 <= float(match[1]) <= 1e6):
        raise click.BadParameter(f"{text!r} is not a factor from 0.000001 to 1000000, such as 2 or 0.5")
    return float(match[1])


class LoadCommand(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        from .._show.status import warn

        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            warn("Interrupted. What had finished is kept, and calls that were open are traced as cancelled.")
            sys.exit(_INTERRUPTED)
