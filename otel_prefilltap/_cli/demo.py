"""`prefilltap demo`"""

import click

from .load import api_key_option
from .options import json_option, url


@click.command(epilog="Example: prefilltap demo --endpoint http://localhost:4318")
@click.option("--endpoint", metavar="OTLP_URL", help="Also send the spans to Jaeger, Tempo or a Collector.")
@click.option("--base-url", type=url, help="Call this OpenAI-compatible server, not the simulated one.")
@click.option("--model", metavar="NAME", help="The model to ask --base-url for.")
@api_key_option
@click.option(
    "--seconds",
    type=click.IntRange(1, 3600),
    help="How long to start new calls for.  [default: 10; 30 with --base-url]",
)
@json_option
def command(
    endpoint: str | None,
    base_url: str | None,
    model: str | None,
    api_key: str | None,
    seconds: int | None,
    as_json: bool,
) -> None:
    """Trace three tenants on one engine, and see who slows whom.

    The calls go through the real openai SDK and instrument() to a simulated engine. Their spans are left in
    traces.jsonl, or in traces-2.jsonl and so on if that holds anything but an earlier simulated run.
    """
    from .._demo.run import run_demo
    from .._load.client.address import Address

    if bool(base_url) != bool(model):
        raise click.UsageError("--base-url and --model go together.")
    address = Address(base_url, api_key) if base_url else None
    run_demo(address, model, endpoint=endpoint, seconds=seconds or (30 if address else 10), as_json=as_json)
