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


class Waiting:
    """Calls wait in lines, each first come, first served. The line served the fewest tokens goes first.

    A fair scheduler has a line for each tenant, and charges a call whole on admission. Any other charges
    nothing, and has two lines: the usual one, and after it one for the tenants of low priority.
    """

    def __init__(self, is_fair: bool, low_priority: frozenset[int]) -> None:
        self._is_fair = is_fair
        self._low_priority = low_priority
        self._lines: defaultdict[int, deque[Job]] = defaultdict(deque)
        self._served: dict[int, float] = {}
        self._turns: list[tuple[float, int]] = []  # tokens served, for each line with a waiting call
        self._least_served = 0.0

    def add(self, job: Job) -> None:
        line = job.tenant if self._is_fair else job.tenant in self._low_priority
        if not self._lines[line]:  # a tenant earns no credit while it sends nothing
            heappush(self._turns, (max(self._served.get(line, 0), self._least_served), line))
        self._lines[line].append(job)

    def peek(self) -> Job:
        return self._lines[self._turns[0][1]][0]

    def pop(self) -> None:
        self._least_served, line = heappop(self._turns)
        job = self._lines[line].popleft()
        is_charged = self._is_fair and job.ended_at == inf
        tokens = job.prompt - job.computed + _OUTPUT_WEIGHT * job.output if is_charged else 0
        self._served[line] = self._least_served + tokens
        if self._lines[line]:
            heappush(self._turns, (self._served[line], line))
