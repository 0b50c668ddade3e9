"""What calls to one server teach about the next: the cost of prefill, and the way there."""

from functools import lru_cache

from .._phases.estimator.estimator import Estimator
from .._phases.prefix_memory import PrefixMemory
from .route import Route

MAX_SERVERS = 256  # bounds memory; the least recently used is forgotten


class Servers:
    def __init__(self) -> None:
        self.estimator = Estimator()
        self.prefixes = PrefixMemory()
        self.route_to = lru_cache(MAX_SERVERS)(Route)
