"""Live trace stores as sources of a report."""

from .jaeger import Jaeger
from .tempo import Tempo

__all__ = ["Jaeger", "Tempo"]
