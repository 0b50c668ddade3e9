"""What forks, exits, signals and green threads mean for our state and our exporters."""

from .forks import PerProcess, after_fork
from .shutdown import flush

__all__ = ["PerProcess", "after_fork", "flush"]
