"""State that a forked child must not share with its parent."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from threading import RLock
from typing import Generic, TypeVar

T = TypeVar("T")

_generation = 0
_lock = RLock()  # re-entrant, as a signal handler may flush


class PerProcess(Generic[T]):
    """A value made on first use, and made anew in a forked child: locks and threads do not survive a fork."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._generation = -1

    def get(self) -> T:
        if self._generation != _generation:
            value = self._make()
            with _lock:
                if self._generation != _generation:
                    self._value, self._generation = value, _generation
        return self._value

    def peek(self) -> T | None:
        """The value, if this process has made one."""
        return self._value if self._generation == _generation else None


def after_fork(action: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def _begin_generation() -> None:
    global _generation, _lock
    _generation, _lock = _generation + 1, RLock()


after_fork(_begin_generation)
