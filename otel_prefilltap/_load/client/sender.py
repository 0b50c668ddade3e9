"""Stream chat calls to one server, any number at once, and return each one's breakdown."""

import asyncio
from collections.abc import Callable
from string import punctuation
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

import anyio
import msgspec

from ..._phases.breakdown import Breakdown
from ..._phases.timeline import Ending, Timeline
from ..._process import clock
from ..._tap.call import Call
from ..._tap.servers import Servers
from ..._wire.dialects import dialects_for
from ..._wire.request import read_request
from .address import Address
from .connection import ChatConnection
from .errors import LoadError, explain
from .round_trip import with_round_trip

if TYPE_CHECKING:
    from ..._telemetry.telemetry import Telemetry

DEFAULT_TIMEOUT = 600.0
EXACT_LENGTH_FIELDS = ("min_tokens", "ignore_eos")  # make an engine generate all of max_tokens
_CHAT = dialects_for("/chat/completions")


class Sent(NamedTuple):
    call: Breakdown
    error: LoadError | None


class ChatSender:
    """It opens as many connections as there are calls under way, so no call waits for one."""

    def __init__(
        self,
        address: Address,
        connect: Callable[[Address], ChatConnection],
        *,
        telemetry: "Telemetry | None" = None,
        timeout: float = DEFAULT_TIMEOUT,
        tenant_header: str | None = None,
    ) -> None:
        self.address = address
        self.timeout = timeout
        # Fields of a request that some servers refuse. Without `max_tokens`, its newer name is sent.
        self.fields = {*EXACT_LENGTH_FIELDS, "max_tokens", "stream_options"}
        self.round_trip: float | None = None  # seconds, in place of the measured one
        self._connect = connect
        self._telemetry = telemetry
        self._tenant_header = tenant_header
        self._servers = Servers()
        self._idle: list[ChatConnection] = []

    async def send(
        self,
        model: str,
        prompt: str,
        max_tokens: int,
        *,
        tenant: str | None = None,
        due_at: float | None = None,
        export: bool = True,
    ) -> Sent:
        """A failure is returned, not raised. A cancelled call is exported as such.

        `due_at`, by `time.perf_counter`, is when the call should have left: if it is noticeably late, its
        times count from then, and the delay is its `pool_wait`.
        """
        body = self._body(model, prompt, max_tokens)
        connection = self._idle.pop() if self._idle else self._connect(self.address)
        recognised = read_request(_CHAT, body)
        assert recognised is not None
        server = self.address.server
        ended = list[Breakdown]()
        late = 0.0 if due_at is None else Timeline(due_at, client_wait=clock() - due_at).pool_wait
        telemetry = self._telemetry if export else None
        trace = telemetry.begin(recognised[0], server, tenant, late=late) if telemetry else None
        started_at = trace.started_at if trace else clock() - late
        call = Call(self._servers, *recognised, server, ended.append, started_at)

        headers = {}
        if tenant and self._tenant_header:
            headers[self._tenant_header] = quote(tenant, safe=punctuation, errors="replace")
        error_body = b""
        failure = None
        try:
            with anyio.fail_after(self.timeout):
                error_body = await connection.post(body, headers, call)
            call.end(Ending.EOF)
        except Exception as exception:
            call.end(Ending.FAILED, failure := exception)
        finally:
            self._idle.append(connection)
            call.end(Ending.STOPPED)
            result = ended[0] if self.round_trip is None else with_round_trip(ended[0], self.round_trip)
            if trace:
                trace.finish(result)
        return Sent(result, explain(result, self.address, error_body, failure))

    async def send_dropping_rejected_fields(self, model: str, prompt: str, max_tokens: int) -> Sent:
        """Send a call that is not exported, giving up optional fields until the server takes it."""
        fields = set(self.fields)
        while True:
            sent = await self.send(model, prompt, max_tokens, export=False)
            if sent.error is None or sent.error.kind != "rejected":
                return sent
            if not (rejected := self._maybe_rejected(sent.error.server_message)):
                self.fields = fields
                return sent
            self.fields -= rejected

    def allow_short_replies(self) -> None:
        """Let replies end when the model ends them, as those to a user's own prompt should."""
        self.fields.difference_update(EXACT_LENGTH_FIELDS)

    async def open_connections(self, count: int) -> None:
        """Connect ahead, so that a burst of handshakes is not measured. A failure is left for the call."""
        self._idle += [self._connect(self.address) for _ in range(count - len(self._idle))]
        await asyncio.gather(*(each.open() for each in self._idle[-count:]), return_exceptions=True)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    def _maybe_rejected(self, server_message: str) -> set[str]:
        named = {field for field in self.fields - {"max_tokens"} if field in server_message}
        if "max_completion_tokens" in server_message:
            named |= self.fields & {"max_tokens"}
        return named or self.fields.intersection(EXACT_LENGTH_FIELDS) or self.fields & {"stream_options"}

    def _body(self, model: str, prompt: str, max_tokens: int) -> bytes:
        optional = {"stream_options": {"include_usage": True}, "ignore_eos": True, "min_tokens": max_tokens}
        return msgspec.json.encode(
            {
                "model": model,
                "messages": [{"role": "user", "content": prompt}],
                "stream": True,
                "max_tokens" if "max_tokens" in self.fields else "max_completion_tokens": max_tokens,
                **{field: value for field, value in optional.items() if field in self.fields},
            }
        )
