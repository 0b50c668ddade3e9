"""`prefilltap sweep`"""

import re
from pathlib import Path
from typing import Any

import click

from . import load
from .options import OutputFile, slo_options

_MAX_CONCURRENCY = 20_000


def _counts(maximum: int, text: str) -> list[int]:
    """Such as `64,512,4k`, in order."""
    counts = set()
    for part in re.split(r"[,;\s]+", text.strip(",; ")):
        match = re.fullmatch(r"([1-9]\d{0,11})(k?)", part, re.ASCII | re.IGNORECASE)
        if not match or (count := int(match[1]) * (1024 if match[2] else 1)) > maximum:
            raise click.BadParameter(
                f"{part!r} is not a whole number from 1 to {maximum}. Give a list such as 1,4,16"
            )
        counts.add(count)
    return sorted(counts)


@click.command(
    cls=load.LoadCommand,
    short_help="Measure each input length at each concurrency.",
    epilog="\b\nExamples:\n"
    "  prefilltap sweep --base-url http://localhost:8000/v1 --input-lengths 64,512,4k \\\n"
    "      --concurrencies 1,4,16 --ttft-slo 500ms --html sweep.html\n"
    "  prefilltap sweep --from sweep.csv --ttft-slo 1s",
)
@load.server_options
@click.option(
    "--input-lengths",
    type=lambda text: _counts(load.MAX_TOKENS, text),
    default="64,512",
    metavar="N,N,...",
    help="In the server's tokens. 4k is 4096.",
)
@click.option(
    "--concurrencies",
    type=lambda text: _counts(_MAX_CONCURRENCY, text),
    default="1,4,16",
    metavar="N,N,...",
    help="Calls under way at once.",
)
@click.option(
    "--samples",
    type=load.SAMPLES,
    metavar="N",
    help="Calls in each row; at least its concurrency. By default 3 times that, and at least 12.",
)
@load.output_length_option
@click.option(
    "--warm-up",
    type=click.IntRange(0, 1000),
    default=1,
    help="Calls that are not measured, before each input length.",
    metavar="N",
)
@slo_options
@click.option(
    "--output",
    "-o",
    type=OutputFile(".csv"),
    help="The rows go here. By default, the first free one of sweep.csv, sweep-2.csv, ...",
)
@click.option("--html", type=OutputFile(".html", ".htm"), help="Write plots that work offline.")
@load.traces_option
@click.option(
    "--from",
    "saved",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    callback=load.needs_no_server,
    help="Show an earlier sweep's CSV, and send nothing.",
)
@load.decimal_option
def command(**options: Any) -> None:
    """Measure each input length at each concurrency, and name the highest load that meets the SLO.

    The loop is closed: a call starts when another ends, so a slow server gets fewer. To send at set times
    whatever the server does, use replay.
    """
    from .._load.sweep.run import SweepOptions, run_sweep

    run_sweep(SweepOptions(**options))
