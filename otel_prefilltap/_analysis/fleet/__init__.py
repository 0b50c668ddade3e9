"""Sort calls into the engines that served them, fit a model to each, and improve the store's rows by it."""

from .fleet import fit_fleet
from .result import Fleet, FleetEngine, SpeedChange

__all__ = ["Fleet", "FleetEngine", "SpeedChange", "fit_fleet"]
