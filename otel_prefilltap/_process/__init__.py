"""What forks, exits, signals, green threads and others' patches mean for our state and our exporters."""

from .forks import PerProcess
from .unpatched import clock

__all__ = ["PerProcess", "clock"]
