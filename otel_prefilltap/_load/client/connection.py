"""One connection, for one call at a time. This kind goes through httpx, and so through any proxy."""

from contextlib import aclosing
from typing import Protocol

import anyio

from ..._process import clock
from ..._tap.call import Call
from ..._tap.clients.httpcore_steps import StepListener
from .address import Address

MAX_ERROR_BODY_BYTES = 64 * 1024
CHAT_HEADERS = {"content-type": "application/json", "accept": "text/event-stream, application/json"}
# Some servers leave the body open after the last event. The others end it in a moment, and are reused.
LAST_EVENT = (b"[DONE]\n\n", b"[DONE]\r\n\r\n")
LINGER_SECONDS = 0.1


class ChatConnection(Protocol):
    async def open(self) -> None:
        """Connect now if that can be done apart from a call."""

    async def post(self, body: bytes, headers: dict[str, str], call: Call) -> bytes:
        """Tell `call` all but its end. Return the body of a reply whose status is not 2xx."""

    async def close(self) -> None: ...


class HttpxConnection:
    """A client of its own for each: httpx's pool takes time in proportion to its size, on every call."""

    def __init__(self, address: Address) -> None:
        self._url = address.chat_url
        self._client = address.client()

    async def open(self) -> None:
        pass

    async def post(self, body: bytes, headers: dict[str, str], call: Call) -> bytes:
        request = self._client.build_request("POST", self._url, content=body, headers=CHAT_HEADERS | headers)
        request.extensions = StepListener(dict(request.extensions), call.network)
        error_body = b""
        async with aclosing(await self._client.send(request, stream=True)) as response:
            call.network.use_socket(response.extensions["network_stream"].get_extra_info("socket"))
            call.note_headers(response.status_code, response.headers.raw)
            call.asked_at = clock()
            with anyio.CancelScope() as reading:
                async for data in response.aiter_bytes():
                    call.feed(data)
                    if (
                        not response.is_success
                        and len(error_body := error_body + data) > MAX_ERROR_BODY_BYTES
                    ):
                        break
                    if data.endswith(LAST_EVENT):
                        reading.deadline = anyio.current_time() + LINGER_SECONDS
                    call.asked_at = clock()
        return error_body

    async def close(self) -> None:
        await self._client.aclose()
