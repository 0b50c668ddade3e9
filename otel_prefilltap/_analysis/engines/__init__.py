"""Which engine served each call, and a model of that engine where something asks about it."""

from .engine import Engine, Slowness
from .fleet import Fleet, find_engines

__all__ = ["Engine", "Fleet", "Slowness", "find_engines"]
