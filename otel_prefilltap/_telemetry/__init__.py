"""A breakdown in, spans and metrics out; where they go; tenants."""

from .running import Trace
from .telemetry import Telemetry

__all__ = ["Telemetry", "Trace"]
