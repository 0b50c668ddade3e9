"""The options of `instrument()` and the transports, checked at once."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from threading import Lock
from typing import TYPE_CHECKING, Any, TypedDict

from . import _process as process
from ._guard import log_internal_error
from ._tap.servers import Servers
from ._tap.tap import Tap
from ._telemetry.telemetry import Telemetry
from ._telemetry.tenants import DEFAULT_HEADER, check_header
from ._telemetry.variables import read_variable

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class TapOptions(TypedDict, total=False):
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None
    service_name: str | None
    endpoint: str | None
    file: str | os.PathLike[str] | None
    every_call: str | os.PathLike[str] | None
    replica_header: str | None
    tenant_header: str | None
    tenant_from: Callable[[Any], str | None] | None
    propagate: bool


def _is_object_with(value: object, method: str) -> bool:
    return hasattr(value, method) and not isinstance(value, type)


_HEADER = ("the name of a header that holds no credential", lambda value: isinstance(value, str))
_CHECKS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "tracer_provider": ("a TracerProvider", lambda value: _is_object_with(value, "get_tracer")),
    "meter_provider": ("a MeterProvider", lambda value: _is_object_with(value, "get_meter")),
    "service_name": ("a string", lambda value: isinstance(value, str)),
    "endpoint": ("a URL such as 'http://localhost:4318'", lambda value: isinstance(value, str)),
    "file": ("a path that can be written to", lambda value: isinstance(value, str | os.PathLike)),
    "every_call": ("a path or a URL", lambda value: isinstance(value, str | os.PathLike)),
    "replica_header": _HEADER,
    "tenant_header": _HEADER,
    "tenant_from": (
        "a plain function from a request to a tenant",
        lambda value: callable(value) and not iscoroutinefunction(value),
    ),
    "propagate": ("True or False", lambda value: isinstance(value, bool)),
}


_DESTINATION = ("tracer_provider", "meter_provider", "service_name", "endpoint", "file", "every_call")
TEXT_OPTIONS = ("service_name", "endpoint", "file", "every_call", "replica_header", "tenant_header")
MAX_SHARED = 32  # destinations of transports; each has threads

_Shared = tuple[Telemetry, process.PerProcess[Servers]]
_shared = process.PerProcess[tuple[dict[object, _Shared], Any]](lambda: ({}, Lock()))


def make_tap(options: TapOptions, *, shared: bool = False) -> Tap | None:
    """None when OTEL_SDK_DISABLED says so. Only an option that is given raises, and wins over its variable.

    An app may make a transport for each request. Those that are `shared` and have one destination use one
    export thread, and learn about servers together.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    merged: Any = {name: _checked(name, value) for name, value in options.items()}
    for name in TEXT_OPTIONS:
        if merged.get(name) is None:
            variable = f"OTEL_PYTHON_PREFILLTAP_{name.upper()}"
            merged[name] = read_variable(variable, partial(_checked, name), _CHECKS[name][0])
    try:
        return Tap(
            *(_find_shared if shared else _make_shared)({name: merged.get(name) for name in _DESTINATION}),
            tenant_header=merged["tenant_header"] or DEFAULT_HEADER,
            tenant_from=merged.get("tenant_from"),
            propagate=bool(merged.get("propagate")),
            replica_header=merged["replica_header"],
        )
    except Exception:  # as when the SDK refuses one of its own variables
        log_internal_error("starting, so no call is traced")
        return None


def _checked(name: str, value: Any) -> Any:
    if name not in _CHECKS:
        raise TypeError(f"unknown option {name!r}; the options are {', '.join(_CHECKS)}")
    wanted, check = _CHECKS[name]
    if value is None:
        return None
    if not check(value):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
    if name.endswith("_header"):
        check_header(name, value)
    elif name in ("endpoint", "file", "every_call"):
        from ._telemetry.export import destinations

        destinations.find_destinations(**{name: value})
    return value


def _make_shared(destination: dict[str, Any]) -> _Shared:
    return Telemetry(**destination), process.PerProcess(Servers)


def _find_shared(destination: dict[str, Any]) -> _Shared:
    key = (
        *(destination | {"file": destination["file"] and os.path.abspath(destination["file"])}).values(),
        *((name, os.environ.get(name)) for name in os.environ if name.startswith("OTEL_")),
    )
    known, lock = _shared.get()
    with lock:
        found = known[key] = known.pop(key) if key in known else _make_shared(destination)
        if len(known) > MAX_SHARED:
            known.pop(next(iter(known)))[0].retire()
    return found
