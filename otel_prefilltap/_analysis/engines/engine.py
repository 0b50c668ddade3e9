"""What is known of one engine: one scheduler, whichever addresses lead to it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._engine.arrays import Array, quantiles_by
from ..._engine.fitting.estimate import estimate_alone
from ..._engine.fitting.judge import MAX_DELAY_SECONDS, EngineFit, longest_alone
from .table import QUICK_SHARE, CallTable, Route

_MIN_CALLS_FOR_COST = 5  # of a tenant; with fewer, its prompts cost what the others' do
_COSTED_CALLS = 5000  # spread over the traffic; more do not make the estimate better


class Slowness(NamedTuple):
    cause: str  # in `causes.py`
    factor: float
    calls: Array  # marks those that it slowed


@dataclass(eq=False)
class Engine:
    table: CallTable  # with the sizes of prompts as the fit found them
    fit: EngineFit | None = None  # None: nothing asked about it, or it has too few calls
    mixed: bool = False  # its calls seem to come from several replicas that could not be told apart
    is_certain: bool = False  # an inferred replica whose calls stand apart even with no fit
    covered: Array | slice = field(default_factory=lambda: slice(None))  # by `fit`: those at its latest speed
    slowness: Slowness | None = None  # against the other replicas, or against other times
    busier_by: float | None = None  # times as many calls as the other replicas get, if clearly more

    # `fleet.py` fills in the rest.
    pool_id: int = 0  # shared by the replicas of one address and model
    name: str = ""
    pool_name: str = ""
    replica: str | None = None
    is_inferred: bool = False
    route: Route = field(init=False)  # the one that it is named after

    @property
    def error(self) -> float:
        return self.fit.worst_error if self.fit else np.inf

    @property
    def trusted(self) -> bool:
        return self.fit is not None and self.fit.trusted

    @property
    def fitted_calls(self) -> CallTable:
        return self.table[self.covered]

    @property
    def tokens_estimated(self) -> bool:
        return bool(2 * self.table.size_guessed.sum() > len(self.table))

    @cached_property
    def prefill_alone(self) -> Array:
        """What each call's prompt costs: its seconds with nothing in the way.

        With no trusted fit, the cost is estimated from the quickest prefills. A tenant's own then correct it,
        since its text may be denser, or be in a prefix cache that the server does not report.
        """
        table, prefill, tenant = self.table, self.table.prefill, self.table.tenant
        if self.fit and self.trusted:
            return self.fit.alone(table)
        timed = np.flatnonzero(table.has_first_token & (prefill > 0))
        if not len(timed):
            return prefill
        some = timed[:: len(timed) // _COSTED_CALLS + 1]
        cost = estimate_alone(replace(table, ttft=prefill)[some])._replace(free_tokens=0)
        work = cost.prompt_work(table)
        ratios = (prefill - cost.delay).clip(0) / work.clip(cost.per_token)
        # A tenant that nearly always queues is judged by the few calls that did not. With too few of those,
        # its waits say nothing of its prompts, which then cost no more than everyone's.
        calm = timed[table.found_no_queue[timed]]

        def typical(group: Array) -> Array:
            quick, unqueued = (
                quantiles_by(group[calls], ratios[calls], [share], group.max() + 1)[group, 0]
                for calls, share in ((timed, QUICK_SHARE), (calm, 1 / 2))
            )
            return np.asarray(np.fmin(quick, unqueued))

        has_own = np.bincount(tenant[calm], None, tenant.max() + 1)[tenant] >= _MIN_CALLS_FOR_COST
        factor = np.where(has_own, typical(tenant), typical(0 * tenant))
        # In a backlog that never ends, even the quickest calls waited.
        if len(calm) < _MIN_CALLS_FOR_COST < len(timed):
            return np.asarray(
                np.minimum(min(cost.delay, MAX_DELAY_SECONDS) + work * factor, longest_alone(cost, table))
            )
        return np.asarray(cost.delay + work * factor)
