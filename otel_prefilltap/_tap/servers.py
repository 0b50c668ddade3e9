"""What calls to one server teach about the next: the cost of prefill, and the round trip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter as clock

from .._phases.breakdown import Breakdown
from .._phases.estimator.estimator import Estimator
from .._phases.timeline import Timeline
from .._telemetry.providers import hosted_provider
from .._wire import Request
from .call import Call


class Servers:
    _MOST = 256

    def __init__(self) -> None:
        self.estimator = Estimator()
        self._rtts: dict[tuple[str, int], float] = {}

    def start_call(
        self,
        request: Request,
        prompt: Sequence[memoryview],
        server: tuple[str, int],
        on_end: Callable[[Breakdown], object],
        started_at: float | None = None,
    ) -> Call:
        timeline = Timeline(started_at or clock(), rtt=self._rtts.get(server))
        watch = None
        if request.stream:
            key = (*server, request.model)
            watch = self.estimator.watch(key, prompt, media=request.opaque)
        return Call(request, timeline, watch, on_end, hosted=hosted_provider(server[0]) is not None)

    def note_rtt(
        self, server: tuple[str, int], timeline: Timeline, kernel: float | None, connect: float | None
    ) -> None:
        """Where the kernel does not tell, the quickest TCP handshake stands in."""
        rtt = kernel or min(filter(None, (connect, timeline.rtt)), default=None)
        if rtt is not None:
            if len(self._rtts) >= self._MOST:
                self._rtts.clear()
            timeline.rtt = self._rtts[server] = rtt
