"""The order in which waiting calls are admitted."""

from collections import defaultdict, deque
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf, nan

# An output token against a prompt token, as in "Fairness in Serving Large Language Models".
_OUTPUT_WEIGHT = 2
_ROUNDING = 1e-6  # of a token; counts that are estimates are not whole


@dataclass(slots=True, eq=False)
class Job:
    """One call in the engine. With no `output`, as for embeddings, it ends when its prompt is computed.

    Preemption moves the tokens that it has generated from its `output` to its `prompt`.
    """

    prompt: float  # includes the cached tokens
    output: int
    computed: float = 0  # at first, the cached tokens
    tenant: int = 0
    shared: float = 0  # tokens of a prefix that the KV cache holds once for many calls
    admission: int = 0  # larger for a call that was admitted later
    first_step: int = 0
    started_at: float = nan
    first_token_at: float = nan
    ended_at: float = inf

    @property
    def is_computed(self) -> bool:
        return self.prompt - self.computed <= _ROUNDING


class PriorityOrder:
    """First come, first served, except that tenants of low priority go last."""

    def __init__(self, low_priority: frozenset[int]) -> None:
        self._low_priority = low_priority
        self._normal: deque[Job] = deque()
        self._low: deque[Job] = deque()

    def add(self, job: Job) -> None:
        (self._low if job.tenant in self._low_priority else self._normal).append(job)

    def peek(self) -> Job:
        return (self._normal or self._low)[0]

    def pop(self) -> None:
        (self._normal or self._low).popleft()


class FairOrder:
    """The tenant that has been served the fewest tokens goes first. A call is charged whole on admission."""

    def __init__(self) -> None:
        self._queues: defaultdict[int, deque[Job]] = defaultdict(deque)
        self._served: dict[int, float] = {}
        self._turns: list[tuple[float, int]] = []  # tokens served, for each tenant with a waiting call
        self._least_served = 0.0

    def add(self, job: Job) -> None:
        queue = self._queues[job.tenant]
        if not queue:  # a tenant earns no credit while it sends nothing
            heappush(self._turns, (max(self._served.get(job.tenant, 0), self._least_served), job.tenant))
        queue.append(job)

    def peek(self) -> Job:
        return self._queues[self._turns[0][1]][0]

    def pop(self) -> None:
        self._least_served, tenant = heappop(self._turns)
        job = self._queues[tenant].popleft()
        tokens = job.prompt - job.computed + _OUTPUT_WEIGHT * job.output if job.ended_at == inf else 0
        self._served[tenant] = self._least_served + tokens
        if self._queues[tenant]:
            heappush(self._turns, (self._served[tenant], tenant))
