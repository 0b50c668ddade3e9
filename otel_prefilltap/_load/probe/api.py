"""Time one call from Python. It needs nothing from the `cli` extra."""

import math

import anyio

from ..._phases.breakdown import Breakdown
from ..client.address import Address
from ..client.connection import HttpxConnection
from ..client.round_trip import with_round_trip
from ..client.sender import DEFAULT_TIMEOUT, ChatSender


class Probe:
    """Sends streamed chat calls to an OpenAI-compatible server.

    Args:
        base_url: Such as `http://localhost:8000/v1`. A URL with no path gets `/v1`.
        api_key: By default `PREFILLTAP_API_KEY`, or `OPENAI_API_KEY` for OpenAI and `OPENAI_BASE_URL`.
        timeout: The most seconds that a call may take.

    Where the server reports no timing, a Probe learns from its own calls to tell queue from prefill.
    """

    def __init__(
        self, base_url: str, api_key: str | None = None, *, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        address = Address(base_url, api_key)
        self._sender = ChatSender(address, HttpxConnection, timeout=timeout)
        self._sender.allow_short_replies()

    async def run(self, model: str, prompt: str, max_tokens: int = 256) -> Breakdown:
        """Make one call, on a new connection. If it fails, raise a `LoadError` that says why in one line."""
        if not (isinstance(model, str) and isinstance(prompt, str)):
            raise TypeError("model and prompt must be strings")
        if type(max_tokens) is not int or max_tokens < 1:
            raise ValueError("max_tokens must be a whole number above zero")
        await anyio.sleep(0)  # its first use imports for 60 ms, which must not fall inside the call
        try:
            call, error = await self._sender.send_dropping_rejected_fields(model, prompt, max_tokens)
        finally:
            with anyio.CancelScope(shield=True):
                await self._sender.close()  # the next call may be on another event loop
        if error:
            raise error
        return call


def decompose(result: Breakdown, network_rtt_ms: float | None = None) -> Breakdown:
    """The phases of a call: `.durations` in seconds, `.share()`, and `.source`, how the split is known.

    `network_rtt_ms` replaces the measured round trip, which reaches only as far as the nearest proxy. What it
    adds to `network` comes out of `queue`, then out of `prefill`; the total and `decode` stay as they are.
    """
    if network_rtt_ms is None:
        return result
    if not (math.isfinite(network_rtt_ms) and network_rtt_ms >= 0):
        raise ValueError("network_rtt_ms must be a number of milliseconds, zero or more")
    return with_round_trip(result, network_rtt_ms / 1000)
