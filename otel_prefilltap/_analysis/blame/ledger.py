"""Who waited for whom, added up over the servers."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ..result import Blame, Remainder, Waited
from ..store import Store
from .noisy import NoiseTest, NoisyTenant, can_compare_tenants
from .occupancy import Array
from .server import Server, load_servers

_LEAST_SECONDS = 1e-4  # less is rounding
_CAUSES_PER_VICTIM = 10
# Each cause costs one pass over its server's calls, so large inputs name only the largest causes.
_PASS_BUDGET_CALLS, _LEAST_CAUSES, _MOST_CAUSES = 30_000_000, 20, 100


class Ledger:
    """Every second queued or stalled on the given servers is in `pairs`, `other_causes` or `unexplained`."""

    def __init__(self, store: Store, server_names: Mapping[int, str]) -> None:
        self._store = store
        self._tenants = [row["tenant"] for row in store.rows("SELECT tenant FROM tenants ORDER BY tenant_id")]
        self._most_causes = min(max(_PASS_BUDGET_CALLS // store.distinct, _LEAST_CAUSES), _MOST_CAUSES)
        self._pairs: dict[tuple[int, int], Blame] = {}
        self._unnamed, self._unexplained = np.zeros((2, len(self._tenants)))
        self.by_group: dict[int, Waited] = defaultdict(Waited)
        self.noisy: list[NoisyTenant] = []
        self.compared_tenants = False

        for server in load_servers(store, server_names):
            self.compared_tenants |= can_compare_tenants(server)
            explained = self._add_totals(server)
            self._unnamed[server.tenant_ids] += explained - self._add_causes(server, server_names[server.id])

        self.pairs = sorted(self._pairs.values(), key=lambda pair: -pair.seconds)
        self.other_causes = self._remainders(self._unnamed)
        self.unexplained = self._remainders(self._unexplained)
        self.noisy.sort(key=lambda noisy: -noisy.waited.queued_behind_calls - noisy.waited.stalled_by_calls)

    def _add_totals(self, server: Server) -> Array:
        """Returns each tenant's seconds that any call explains."""
        suffered = server.suffered()
        explained = _total(suffered)
        stalled = np.maximum(server.stalled - suffered["stalled_by_calls"], 0)
        queued = np.maximum(server.waited - explained - stalled, 0)
        suffered |= {"queued_unexplained": queued, "stalled_unexplained": stalled}
        self._unexplained[server.tenant_ids] += server.by_tenant(queued + stalled)
        group_ids, group = np.unique(server.calls["group_id"], return_inverse=True)
        for name, seconds in suffered.items():
            for group_id, total in zip(group_ids.tolist(), np.bincount(group, seconds).tolist(), strict=True):
                waited = self.by_group[group_id]
                setattr(waited, name, getattr(waited, name) + total)
        return server.by_tenant(explained)

    def _add_causes(self, server: Server, server_name: str) -> Array:
        """Returns each tenant's seconds that now have a named cause."""
        harm = server.by_tenant(server.caused())
        causes = np.argsort(-harm, kind="stable")[: min(self._most_causes, np.sum(harm > _LEAST_SECONDS))]
        seconds, stalled = np.zeros((2, len(server.tenant_ids), len(causes)))
        noise_test = NoiseTest(server, self._tenants, self._store)
        for column, cause in enumerate(causes):
            suffered = server.suffered(cause)
            per_call = _total(suffered)
            seconds[:, column] = server.by_tenant(per_call)
            stalled[:, column] = server.by_tenant(suffered["stalled_by_calls"])
            self.noisy += filter(None, [noise_test.judge(cause, seconds[:, column], per_call, suffered)])

        named = np.zeros(len(server.tenant_ids))
        for victim, columns in enumerate(np.argsort(-seconds, kind="stable")[:, :_CAUSES_PER_VICTIM]):
            for column in columns[seconds[victim, columns] > _LEAST_SECONDS]:
                key = server.tenant_ids[victim], server.tenant_ids[causes[column]]
                pair = self._pairs.setdefault(key, Blame(self._tenants[key[0]], self._tenants[key[1]]))
                pair.servers[server_name] = float(seconds[victim, column])
                pair.seconds += pair.servers[server_name]
                pair.stalled += float(stalled[victim, column])
                pair.queued = pair.seconds - pair.stalled
                named[victim] += seconds[victim, column]
        return named

    def _remainders(self, seconds: Array) -> list[Remainder]:
        largest_first = np.argsort(-seconds, kind="stable")[: np.sum(seconds > _LEAST_SECONDS)]
        return [Remainder(self._tenants[tenant_id], float(seconds[tenant_id])) for tenant_id in largest_first]


def _total(parts: Mapping[str, Array]) -> Array:
    first, *rest = parts.values()
    return sum(rest, first)
