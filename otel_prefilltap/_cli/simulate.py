"""`prefilltap simulate`"""

import threading
from contextlib import suppress
from typing import Any

import click

from .load import COUNT, factor, step_options


@click.command(
    short_help="Serve a simulated engine, to try things without a GPU.",
    epilog="Example: prefilltap simulate --slots 16 --speed 2 --replicas 2",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks one.")
@click.option("--slots", "--max-num-seqs", default=4, help="Calls that run at once.", **COUNT)
@click.option(
    "--speed",
    type=factor,
    default="1",
    metavar="X",
    help="At 1, a step takes 10 ms and 0.2 ms a prompt token.",
)
@click.option(
    "--replicas", type=click.IntRange(1, 64), default=1, help="They take calls in turn.", metavar="N"
)
@step_options
@click.option("--context-tokens", default=8192, help="Of a prompt and its reply.", **COUNT)
@click.option(
    "--timings/--no-timings", "report_metrics", default=True, help="Report queue and prefill times."
)
def command(port: int, speed: float, **settings: Any) -> None:
    """Serve an OpenAI-compatible API on 127.0.0.1 until Ctrl-C, with the scheduler that whatif uses.

    No model runs: a token is a word, and each reply is max_tokens long. A request with a priority
    above 0 is admitted after the others.
    """
    from .._demo.simulator import MODEL, Settings, simulated_server

    pace: dict[str, Any] = {
        name: getattr(Settings, name) / speed for name in ("step_s", "prefill_s_per_token")
    }
    try:
        with suppress(KeyboardInterrupt), simulated_server(port=port, **pace, **settings) as base_url:
            click.echo(f"A simulated engine serves the model '{MODEL}' at {base_url}")
            threading.Event().wait()
    except OSError as error:
        raise click.ClickException(f"{error.strerror}. Choose another --port.") from error
