"""Time httpcore's steps (connect, upload, headers) through its `trace` extension."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from inspect import CO_COROUTINE
from typing import TYPE_CHECKING, Any

from ..._guard import log_internal_error
from ..._wire.dialects import dialects_for
from ..network import Network
from ..tap import network_being_timed

if TYPE_CHECKING:
    from .hook import Patch

_STEPS = {
    "connect_tcp.started": Network.connecting,
    "connect_tcp.complete": Network.connected,
    "connect_unix_socket.started": Network.connecting,
    "send_connection_init.started": Network.stop_waiting,
    "send_connection_init.complete": Network.waiting,  # for a stream on the new HTTP/2 connection
    "send_request_headers.started": Network.sending,
    "send_request_body.complete": Network.sent,
    "receive_response_headers.complete": Network.headers_received,
}


def patches(package: Any, current_tap: object) -> list[Patch]:
    """Attach a listener to httpcore's request, since a transport that builds a new one drops ours.

    This patches its constructor because respx and OpenTelemetry patch, and must be able to restore, the
    methods that send it.
    """

    def wrap(init: Callable[..., None]) -> Callable[..., None]:
        @wraps(init)
        def listening(request: Any, /, *args: Any, **kwargs: Any) -> None:
            init(request, *args, **kwargs)
            is_heard = type(getattr(request, "extensions", None)) is StepListener
            if not is_heard and (network := network_being_timed()):
                _listen(request, network)

        return listening

    return [(package.Request, "__init__", wrap)]


def _listen(request: Any, network: Network) -> None:
    try:
        extensions = request.extensions
        if request.method != b"POST":
            return
        copied_for_proxy = isinstance(getattr(extensions.get("trace"), "__self__", None), StepListener)
        if not copied_for_proxy and dialects_for(request.url.target.decode("latin-1").partition("?")[0]):
            request.extensions = StepListener(extensions, network)
    except Exception:
        log_internal_error("looking at a request")


class StepListener(dict[str, Any]):
    """A copy of a request's extensions, in which httpcore alone finds our `trace` callback.

    We cannot know what lies between a client and httpcore, nor whether httpcore is there at all. So the
    callback is not stored in the dict, and transports, mocks and respx see the extensions unchanged.
    """

    def __init__(self, extensions: dict[str, Any], network: Network) -> None:
        super().__init__(extensions)
        self._network: Network | None = network
        self._in_tunnel_setup = False

    def stop(self) -> None:
        """httpcore holds on to this dict, and goes on to report the body's steps, which we do not need."""
        self._network = None

    def get(self, key: str, default: Any = None) -> Any:
        if key == "trace" and self._network and _is_httpcore(sys._getframe(1).f_globals.get("__name__")):
            return self.note
        return super().get(key, default)

    def items(self) -> Any:  # httpcore2 copies these for a proxy
        is_heard = _is_httpcore(sys._getframe(1).f_globals.get("__name__"))
        return (self | {"trace": self.note}).items() if is_heard else super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def note(self, name: str, info: Any) -> Any:
        """The `trace` callback. Async httpcore wants a coroutine back, and sync httpcore refuses one. Either
        can sit below a sync or an async client, and the wrong answer would fail the app's call. So we ask
        what kind our caller is.
        """
        step = _STEPS.get(name.partition(".")[2])
        if step is Network.sending:
            self._in_tunnel_setup = getattr(info.get("request"), "method", None) == b"CONNECT"
        if step and self._network and not self._in_tunnel_setup:
            self._network.is_shared = name.startswith("http2.")
            step(self._network)
        if theirs := super().get("trace"):
            return theirs(name, info)
        return _do_nothing() if sys._getframe(1).f_code.co_flags & CO_COROUTINE else None


@cache
def _is_httpcore(module: object) -> bool:
    return str(module).startswith(("httpcore.", "httpcore2."))


async def _do_nothing() -> None:
    pass
