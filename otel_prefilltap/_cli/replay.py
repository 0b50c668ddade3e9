"""`prefilltap replay`"""

import re
from pathlib import Path
from typing import Any

import click

from . import load
from .options import OutputFile, duration, slo_options

_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}
_FACTOR: dict[str, Any] = {"type": load.factor, "default": "1", "metavar": "X"}
_TIME_FORMATS = click.Choice(["s", "ms", "us", "ns", "min", "days", "day-first", "month-first"])


def _limit(text: str) -> tuple[str, int]:
    return load.tenant_limit(text) if "=" in text else ("", click.IntRange(min=1)(text))


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text, re.ASCII):
        raise click.BadParameter("it must be the name of a header, such as x-tenant-id")
    return text


@click.command(
    cls=load.LoadCommand,
    short_help="Send a recorded workload at its own arrival times.",
    epilog="\b\nExamples:\n"
    "  prefilltap replay workload.csv --base-url http://localhost:8000/v1 --speed 2 --limit 500\n"
    "  prefilltap replay production.jsonl --base-url http://staging:8000/v1 --output staging.jsonl\n"
    "  prefilltap replay AzureLLMInferenceTrace_conv.csv --skip 10m --duration 5m --dry-run",
)
@click.argument("path", metavar="WORKLOAD", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@load.server_options
@click.option(
    "--output",
    "-o",
    "traces",
    type=OutputFile(".jsonl", ".json"),
    help="The trace file to write. By default, the first free one of traces.jsonl, traces-2.jsonl, ...",
)
@click.option("--skip", type=duration, help="Start this far into the workload.")
@click.option("--duration", type=duration, help="Take this much of the workload, before --speed.")
@click.option(
    "--limit",
    "limits",
    type=_limit,
    multiple=True,
    metavar="N|T=N",
    help="Take at most N calls. T=N keeps tenant T to N calls at once, and the wait counts in its TTFT.",
)
@click.option("--without", multiple=True, metavar="T", help="Leave out this tenant's calls.")
@click.option("--speed", help="Send this many times as fast.", **_FACTOR)
@click.option("--max-gap", type=duration, help="Shorten longer pauses to this, after --speed.")
@click.option("--uniform", is_flag=True, help="Send the same calls evenly spaced, over the same time.")
@click.option("--input-scale", help="Multiply the prompts' lengths.", **_FACTOR)
@click.option("--output-scale", help="Multiply the replies' lengths.", **_FACTOR)
@click.option("--max-input-tokens", help="Cut longer prompts, after scaling.", **_COUNT)
@click.option("--max-output-tokens", help="Cut longer replies, after scaling.", **_COUNT)
@click.option("--tenant-column", metavar="NAME", help="The column to take as the tenant.")
@click.option("--time-column", metavar="NAME", help="The column that says when each call arrives.")
@click.option("--time-format", type=_TIME_FORMATS, help="How to read the times, if that is in doubt.")
@load.decimal_option
@click.option("--encoding", metavar="NAME", help="The table's, if it is not Unicode: cp1252, for example.")
@click.option(
    "--tenant-header", type=_header_name, metavar="NAME", help="Send each call's tenant in this header."
)
@slo_options
@click.option(
    "--dry-run",
    is_flag=True,
    is_eager=True,
    callback=load.needs_no_server,
    help="Only say what would be sent.",
)
def command(limits: tuple[tuple[str, int], ...], **options: Any) -> None:
    """Send a workload's calls at their recorded times, whether or not the server keeps up, and report.

    WORKLOAD is a CSV of time, input_tokens, output_tokens and an optional tenant; an Azure LLM inference
    trace; a BurstGPT or Mooncake trace; or a trace file from prefilltap. Prompts are made up.
    """
    from .._load.replay.run import ReplayOptions, run_replay

    by_tenant = dict(limits)
    run_replay(ReplayOptions(limit=by_tenant.pop("", None), tenant_limits=by_tenant, **options))
