"""Keep the simulated engine running, so that the examples have a server to call."""

import time

import click

from . import MODEL, simulated_server


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
def serve(port: int) -> None:
    """Serve the simulated engine on 127.0.0.1 until Ctrl-C."""
    try:
        with simulated_server(port=port) as base_url:
            click.echo(f"A simulated engine serves the model '{MODEL}' at {base_url}")
            while True:
                time.sleep(3600)
    except OSError as error:
        raise click.ClickException(f"{error.strerror}. Choose another --port.") from error


serve()
