"""Play a call on a clock of our own, so that its spans can be checked to the microsecond."""

import sys
import time
from dataclasses import dataclass, field

import httpx
import pytest

from otel_prefilltap import instrument
from tests.support.clients import MOCK_URL
from tests.support.server import CHAT
from tests.support.spans import Spans

_ORIGIN = 1000.0


def report_step(request, step):
    """Report a step from a mock transport, as httpcore would."""
    request.extensions.note(step, {})


@dataclass
class Play:
    """Times are seconds from the start of the call."""

    reads: list  # (when it arrives, bytes or an exception)
    connected_at: float = 0.0  # when the pool gives a connection
    sent_at: float = 0.01
    headers_at: float = 0.011
    busy_for: float = 0.0  # CPU that the thread spends on other tasks before it sees the headers
    headers: dict = field(default_factory=dict)
    pause: object = lambda index: 0.0  # how long the app takes before it asks for that read
    stop_after: int | None = None
    request: dict = field(default_factory=lambda: CHAT)
    url: str = MOCK_URL

    def tree(self):
        spans, self._now = Spans(), 0.0
        instrument(tracer_provider=spans.provider)
        with pytest.MonkeyPatch.context() as patch:
            for module in [
                each for name, each in list(sys.modules.items()) if name.startswith("otel_prefilltap")
            ]:
                for name, value in list(vars(module).items()):
                    if value is time.perf_counter:
                        patch.setattr(module, name, lambda: _ORIGIN + self._now)
                    elif value is time.thread_time:
                        patch.setattr(module, name, lambda: self.busy_for * (self._now >= self.headers_at))
            self._call()
        return spans.tree()

    def _call(self):
        client = httpx.Client(transport=httpx.MockTransport(self._answer))
        with client.stream("POST", self.url, json=self.request) as response:
            self._now += self.pause(0)
            try:
                for index, _ in enumerate(response.iter_raw(), 1):
                    if index == self.stop_after:
                        break
                    self._now += self.pause(index)
            except httpx.ReadError:
                pass

    def _answer(self, request):
        for self._now, step in (  # noqa: B020
            (self.connected_at, "send_request_headers.started"),
            (self.sent_at, "send_request_body.complete"),
            (self.headers_at, "receive_response_headers.complete"),
        ):
            report_step(request, f"http11.{step}")
        return httpx.Response(200, headers=self.headers, content=self._body())

    def _body(self):
        for at, read in self.reads:
            self._now = max(at, self._now + 1e-6)
            if isinstance(read, Exception):
                raise read
            yield read
