"""Patch httpx and httpx2, now or when they are imported.

`Client._send_single_request` is private, but it is the one place that every attempt of every client passes,
whatever its transport or proxy. openai reads bodies differently if the public `send` is wrapped.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import wrapt

from ..._guard import contain, tell_once
from .httpx_requests import Attempt, Tap

PACKAGES = ("httpx", "httpx2")
_METHOD = "_send_single_request"

tap: Tap | None = None
_patched: dict[type, Any] = {}
_watching_imports = False


def install(new: Tap) -> None:
    global tap, _watching_imports
    tap = new
    for name in PACKAGES:
        if not _watching_imports:
            wrapt.register_post_import_hook(_patch, name)
        elif name in sys.modules:
            _patch(sys.modules[name])
    _watching_imports = True


def remove() -> None:
    global tap
    tap = None
    for client, wrapper in list(_patched.items()):
        if vars(client).get(_METHOD) is wrapper:  # under another library's patch, ours stays and forwards
            setattr(client, _METHOD, _patched.pop(client).__wrapped__)


def is_hooked(package: Any) -> bool:
    return getattr(package, "Client", None) in _patched


def _patch(package: Any) -> None:
    if tap is None:
        return
    try:
        clients = [getattr(package, name, None) for name in ("Client", "AsyncClient")]
        needs = [(client, name) for client in clients for name in (_METHOD, "_transport_for_url")]
        needs.append((getattr(package, "Response", None), "_get_content_decoder"))
        if not all(hasattr(owner, name) for owner, name in needs):
            version = getattr(package, "__version__", "")
            tell_once(
                f"{package.__name__} {version} lacks the parts that we hook, so its calls are not traced"
            )
            return
        for client, trace in zip(clients, (_traced, _traced_async), strict=True):
            # httpx2 can stand in for httpx. Another library's patch may hide ours, or have undone it as it
            # went: a second one is harmless, as a request that is being traced is passed on.
            if client is not None and vars(client).get(_METHOD) is not _patched.get(client, False):
                _patched[client] = trace(getattr(client, _METHOD))
                setattr(client, _METHOD, _patched[client])
    except Exception:
        contain("patching")


def _begin(client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Attempt | None:
    current = tap
    if current is None:
        return None
    return current.begin(args[0] if args else kwargs.get("request"), client._transport_for_url)


def _traced(send: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function: every request of the app pays for it, and wrapt's wrapper is slower."""

    @wraps(send)
    def traced(client: Any, /, *args: Any, **kwargs: Any) -> Any:
        if attempt := _begin(client, args, kwargs):
            return attempt.send(send, client, *args, **kwargs)
        return send(client, *args, **kwargs)

    return traced


def _traced_async(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    async def traced(client: Any, /, *args: Any, **kwargs: Any) -> Any:
        if attempt := _begin(client, args, kwargs):
            return await attempt.asend(send, client, *args, **kwargs)
        return await send(client, *args, **kwargs)

    return traced
