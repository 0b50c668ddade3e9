"""The shell for urllib3 1.26 and 2, and so for requests and botocore.

An attempt begins in `urlopen` and lasts until its response is made, which is before a preloaded body is read
and before `urlopen` calls itself to retry. The steps between are patched on their classes, and find the
attempt in a context variable, because connections are shared and must carry nothing of ours.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..._guard import log_internal_error
from ..._wire.dialects import dialects_for
from ..tap import Attempt, Tap
from .outgoing import describe, encode_headers
from .urllib3_streams import watch_body

if TYPE_CHECKING:
    from .hook import Patch

Method = Callable[..., Any]

_PARAMETERS = ("method", "url", "body", "headers")  # the first of `urlopen`
_current: ContextVar[Urllib3Attempt | None] = ContextVar("prefilltap.urllib3", default=None)


def patches(package: Any, current_tap: Callable[[], Tap | None]) -> list[Patch]:
    def wrap(urlopen: Method) -> Method:
        @wraps(urlopen)
        def traced(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
            outer = _current.get()
            if outer is not None and outer.pool is pool:
                if not outer.has_connection:  # we are patched in twice
                    return urlopen(pool, *args, **kwargs)
                outer.leave(ConnectionError())  # only a retry after a proxy's refusal finds it still open
            sending = _begin(current_tap(), pool, dict(zip(_PARAMETERS, args, strict=False), **kwargs))
            token = _current.set(sending)
            try:
                return sending.send(urlopen, args, kwargs) if sending else urlopen(pool, *args, **kwargs)
            finally:
                _current.reset(token)

        return traced

    pool = package.HTTPConnectionPool
    connection = package.connection.HTTPConnection
    return [
        (pool, "urlopen", wrap),
        (pool, "_get_conn", partial(_wrap_step, Urllib3Attempt.get_connection)),
        (pool, "_make_request", partial(_wrap_step, Urllib3Attempt.make_request)),
        (connection, "getresponse", partial(_wrap_step, Urllib3Attempt.await_response)),
        (package.HTTPResponse, "__init__", partial(_wrap_step, Urllib3Attempt.make_response)),
    ]


def _wrap_step(step: Method, method: Method) -> Method:
    @wraps(method)
    def traced(*args: Any, **kwargs: Any) -> Any:
        sending = _current.get()
        if sending is None or sending.pool is None:
            return method(*args, **kwargs)
        return step(sending, method, *args, **kwargs)

    return traced


def _begin(tap: Tap | None, pool: Any, given: dict[str, Any]) -> Urllib3Attempt | None:
    try:
        target = given.get("url")
        if tap is None or given.get("method") != "POST" or not isinstance(target, str):
            return None
        if not dialects_for(target.partition("?")[0]):
            return None
        if target.startswith("/"):  # otherwise it is whole, and the pool may be a proxy's
            host = f"[{pool.host}]" if ":" in pool.host else pool.host
            target = f"{pool.scheme}://{host}{f':{pool.port}' if pool.port else ''}{target}"
        url = urlsplit(target)
        server = (url.hostname or pool.host, url.port or (443 if url.scheme == "https" else 80))
        headers = pool.headers if given.get("headers") is None else given["headers"]
        outgoing = describe(target, server, url.path, headers, given.get("body"), is_async=False)
        # The requests and botocore instrumentors set that switch only so that urllib3's adds no span.
        outgoing.obeys_http_switch = False
        attempt = tap.begin(outgoing)
        return Urllib3Attempt(attempt, pool, headers) if attempt else None
    except Exception:
        log_internal_error("looking at a request")
        return None


class Urllib3Attempt:
    def __init__(self, attempt: Attempt, pool: Any, headers: Any) -> None:
        self.pool = pool  # None once the attempt is over
        self.has_connection = False
        self._attempt = attempt
        self._socket = None
        self._headers = None
        if added := attempt.headers_to_add:
            self._headers = {name: value for name, value in headers.items() if name.lower() not in added}
            self._headers.update(added)

    def send(self, urlopen: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._headers and len(args) >= len(_PARAMETERS):
            args = (*args[: len(_PARAMETERS) - 1], self._headers, *args[len(_PARAMETERS) :])
        elif self._headers:
            kwargs["headers"] = self._headers
        self._attempt.__enter__()
        try:
            response = urlopen(self.pool, *args, **kwargs)
        except BaseException as exception:
            self.leave(exception)
            raise
        if self.pool is not None:  # a test double answered, with a response of its own kind
            self.leave(None)
            if call := self._attempt.receive(getattr(response, "status", 0), ()):
                call.end_unread()
        return response

    def leave(self, exception: BaseException | None) -> None:
        if self.pool is not None:
            self.pool = self._socket = None
            self._attempt.__exit__(None, exception, None)

    def get_connection(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._attempt.network.waiting()
        connection = method(*args, **kwargs)
        self._attempt.network.sending()  # urllib3 connects as part of sending
        self.has_connection = True
        return connection

    def make_request(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as exception:  # `urlopen` may swallow it, and retry
            self.leave(exception)
            raise

    def await_response(self, method: Method, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._attempt.network.sent()
        if hasattr(connection.sock, "getsockopt"):  # pyOpenSSL's, and TLS inside TLS, lack it
            self._socket = connection.sock
        return method(connection, *args, **kwargs)

    def make_response(self, method: Method, response: Any, /, *args: Any, **kwargs: Any) -> Any:
        attempt = self._attempt
        try:
            attempt.network.headers_received()
            attempt.network.use_socket(self._socket)
            self.leave(None)
            headers = encode_headers((kwargs.get("headers") or {}).items())
            if call := attempt.receive(kwargs.get("status", 0), headers):
                watch_body(response, kwargs.get("body"), call)
        except Exception:
            log_internal_error("looking at a response")
            attempt.call.end_unread()
        return method(response, *args, **kwargs)
