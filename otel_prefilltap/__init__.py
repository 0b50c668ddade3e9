"""Network, queue, prefill and decode spans for every LLM call: `instrument()`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._cli.api import report
    from ._instrument import flush, instrument, uninstrument
    from ._load.client.errors import LoadError
    from ._load.probe.api import Probe, decompose
    from ._phases.breakdown import Breakdown
    from ._telemetry.tenants import TenantMiddleware, tenant
    from ._transports import AsyncTapTransport, TapTransport

__all__ = [
    "AsyncTapTransport",
    "Breakdown",
    "LoadError",
    "Probe",
    "TapTransport",
    "TenantMiddleware",
    "decompose",
    "flush",
    "instrument",
    "report",
    "tenant",
    "uninstrument",
]

# Imported on first use: the command line needs none of these, and an app needs no load tool.
_HOMES = {
    "._cli.api": ("report",),
    "._instrument": ("flush", "instrument", "uninstrument"),
    "._load.client.errors": ("LoadError",),
    "._load.probe.api": ("Probe", "decompose"),
    "._phases.breakdown": ("Breakdown",),
    "._telemetry.tenants": ("TenantMiddleware", "tenant"),
    "._transports": ("AsyncTapTransport", "TapTransport"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(home, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
