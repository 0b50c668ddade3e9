"""Wrap other code's functions, and take the wrappers off again."""

from collections.abc import Callable
from typing import Any

_wrappers: dict[tuple[Any, str], Any] = {}


def apply(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """`wrap` must use `functools.wraps`, and its wrapper must do no harm if it is applied twice.

    That happens when another library's patch hides ours, since we cannot tell that from one that undid it.
    """
    current = getattr(owner, name)
    if current is not _wrappers.get((owner, name)):
        wrapper = _wrappers[owner, name] = wrap(current)
        setattr(owner, name, wrapper)


def undo_all() -> None:
    """A wrapper that lies under another library's has to stay. From now on it only forwards."""
    for (owner, name), wrapper in _wrappers.copy().items():
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, wrapper.__wrapped__)
