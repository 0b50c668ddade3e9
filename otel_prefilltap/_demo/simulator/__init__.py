"""A simulated inference engine on loopback, for the demo and the tests. It runs no model.

    with simulated_server(slots=2) as base_url:
        OpenAI(base_url=base_url, api_key="unused").chat.completions.create(model=MODEL, ...)

A token is a word, and every reply is `max_tokens` long. `Settings` lists the options.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web
from anyio.from_thread import start_blocking_portal

from .api import build_app
from .settings import MODEL, Settings

__all__ = ["MODEL", "Settings", "simulated_server"]


@contextmanager
def simulated_server(*, port: int = 0, **settings: Any) -> Iterator[str]:
    """Serve from a background thread and yield the base URL, which ends in `/v1`."""
    runner = web.AppRunner(
        build_app(Settings(**settings)),
        access_log=None,
        handler_cancellation=True,  # a client that hangs up frees its slot, even while it is queued
        shutdown_timeout=0.1,
    )

    async def listen() -> None:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()

    with start_blocking_portal() as portal:
        try:
            portal.call(listen)
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        finally:
            portal.call(runner.cleanup)
