"""What calls to one server teach about the next: the cost of prefill, and the way there."""

from collections.abc import Callable
from functools import lru_cache, partial

from .._phases.breakdown import Breakdown
from .._phases.estimator.estimator import Estimator
from .._phases.prefix_memory import PrefixMemory
from .._phases.timeline import Timeline
from .._process import clock
from .._providers import hosted_provider
from .._types import HostAndPort
from .._wire import Request
from .._wire.prompt import Prompt
from .call import Call
from .heartbeat import find_heartbeat
from .network import Network
from .route import Route

MAX_SERVERS = 256  # bounds memory; the least recently used is forgotten


class Servers:
    def __init__(self) -> None:
        self.estimator = Estimator()
        self._prefixes = PrefixMemory()
        self._route_to = lru_cache(MAX_SERVERS)(Route)

    def start_call(
        self,
        request: Request,
        prompt: Prompt,
        server: HostAndPort,
        on_end: Callable[[Breakdown], object],
        started_at: float | None = None,
        *,
        is_async: bool = True,
        replica_header: bytes | None = None,
    ) -> Call:
        key = server, request.model
        compare = partial(self._prefixes.compare, key, prompt, needs_marker=request.needs_marker)
        route = self._route_to(*server)
        timeline = Timeline(started_at or clock(), rtt=route.rtt)
        return Call(
            request,
            timeline,
            Network(timeline, route),
            find_heartbeat(is_async),
            None if request.opaque else compare,
            partial(self.estimator.watch, key, prompt) if request.stream else None,
            on_end,
            hosted=hosted_provider(server[0]) is not None,
            replica_header=replica_header,
        )
