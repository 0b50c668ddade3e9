"""State that a forked child must not share with its parent."""

from collections.abc import Callable
from os import getpid
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value made on first use, and made anew in a forked child: locks and threads do not survive a fork.

    It goes by the process id, because a fork made in C, such as uWSGI's, runs none of Python's hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        pid = getpid()
        return self._by_pid[pid] if pid in self._by_pid else self._by_pid.setdefault(pid, self._make())

    def peek(self) -> T | None:
        """The value, if this process has made one."""
        return self._by_pid.get(getpid())
