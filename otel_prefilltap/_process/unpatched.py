"""Keep out of the app's mocks. Its tests may freeze the clock, or record HTTP, while we are at work."""

from collections.abc import Callable
from importlib.util import find_spec, module_from_spec
from typing import Any


def private_copy(module_name: str) -> Any:
    """Load a module a second time. Nobody else can import this copy, so nobody patches it."""
    spec: Any = find_spec(module_name)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


time = private_copy("time")
# Every duration and deadline is read from this. It shows the same time as `time.perf_counter`.
clock: Callable[[], float] = time.perf_counter
