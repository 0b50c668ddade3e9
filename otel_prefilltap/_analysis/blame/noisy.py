"""Whether a tenant is noisy: it slows others, and its traffic differs from theirs by more than chance.

Among tenants that are alike, one always happens to cause the most waiting. That one is not noisy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..._text import duration, percent
from ..result import Waited
from ..store import Store
from .occupancy import Array
from .server import Server

# A tenant is slowed by another that caused this much of its waiting, if the time is enough to notice.
_VICTIM_SHARE_OF_WAITING, _VICTIM_SHARE_OF_TTFT, _VICTIM_SECONDS_PER_CALL = 0.3, 0.15, 0.01
_CAUSE_SHARE_OF_WAITING = 0.2  # of all the other tenants together

_MIN_NEIGHBOUR_CALLS = 8
_MIN_Z = 3.5  # standard errors; about one chance in 4,000 for each test
_MIN_RATIO = 2.0


@dataclass
class NoisyTenant:
    tenant: str | None
    server_id: int
    victims: list[str | None]  # worst hit first
    waited: Waited  # by the victims, for this tenant's calls
    share_of_waiting: float
    differences: list[str]
    trace_ids: list[str]  # its most harmful call, then the calls that waited longest for it


def can_compare_tenants(server: Server) -> bool:
    """Whether even its largest tenant has enough neighbouring calls to be told from them."""
    return bool(len(server.tenant) - np.bincount(server.tenant).max() >= _MIN_NEIGHBOUR_CALLS)


class NoiseTest:
    def __init__(self, server: Server, tenant_names: Sequence[str | None], store: Store) -> None:
        self._server, self._tenant_names, self._store = server, tenant_names, store
        self._waited, self._call_counts = server.by_tenant(server.waited), np.bincount(server.tenant)
        # A wait that is not split cannot be blamed on anyone, so it must not dilute those that can.
        split_wait = server.calls["split_wait"]
        floors = [
            _VICTIM_SHARE_OF_WAITING * self._waited,
            _VICTIM_SHARE_OF_TTFT * server.by_tenant(split_wait + server.stalled),
            _VICTIM_SECONDS_PER_CALL * np.maximum(server.by_tenant(split_wait > 0), 1),
        ]
        self._noticeable_seconds = np.max(floors, axis=0)

    def judge(
        self, cause: int, per_tenant: Array, per_call: Array, per_call_by_kind: Mapping[str, Array]
    ) -> NoisyTenant | None:
        """The arrays hold the seconds spent waiting for the tenant `cause`."""
        server = self._server
        others = np.arange(len(per_tenant)) != cause
        victims = others & (per_tenant >= self._noticeable_seconds)
        if (
            self._call_counts[victims].sum() < _MIN_NEIGHBOUR_CALLS
            or per_tenant[others].sum() < _CAUSE_SHARE_OF_WAITING * self._waited[others].sum()
        ):
            return None
        own, of_victims = server.tenant == cause, victims[server.tenant]
        differences = _differences(server.calls, own, self._call_counts[victims].mean())
        if not differences:
            return None
        worst_first = np.argsort(-per_tenant * victims, kind="stable")[: victims.sum()]
        longest_waits = np.argsort(-per_call * of_victims, kind="stable")[: min(2, of_victims.sum())]
        examples = server.calls["row"][[np.argmax(server.caused(victims) * own), *longest_waits]]
        return NoisyTenant(
            tenant=self._tenant_names[server.tenant_ids[cause]],
            server_id=server.id,
            victims=[self._tenant_names[tenant_id] for tenant_id in server.tenant_ids[worst_first]],
            waited=Waited(**{kind: float(part[of_victims].sum()) for kind, part in per_call_by_kind.items()}),
            share_of_waiting=float(per_tenant[victims].sum() / self._waited[victims].sum()),
            differences=differences,
            trace_ids=list(dict.fromkeys(self._store.trace_id(int(row)) for row in examples)),
        )


def _differences(calls: Mapping[str, Array], own: Array, victim_calls: float) -> list[str]:
    """How the calls marked `own` stand out from the rest. `victim_calls` is the victims' mean count."""
    if np.count_nonzero(~own) < _MIN_NEIGHBOUR_CALLS:
        return []
    found = [_heavier(calls, own), _burstier(calls["start_us"], own), _more_calls(own, victim_calls)]
    return list(filter(None, found))


def _heavier(calls: Mapping[str, Array], own: Array) -> str | None:
    # Time stalled is other calls' work, and would make a victim look heavy.
    running = calls["prefill"] + calls["unsplit"] + calls["decode"] - calls["stall_seconds"]
    if means := _larger(calls["input_tokens"], own):
        return "its prompts average {:,.0f} tokens against the others' {:,.0f}".format(*means)
    if means := _larger(calls["prefill"], own):
        return "its prefills average {} against the others' {}".format(*map(duration, means))
    if means := _larger(running, own):
        return "its calls run for {} on average against the others' {}".format(*map(duration, means))
    return None


def _larger(values: Array, own: Array) -> tuple[float, float] | None:
    """Both means, if ours is clearly the larger. Sizes are skewed, so the test is on their logarithms."""
    ours, theirs = values[own & (values > 0)], values[~own & (values > 0)]
    if not len(ours) or len(theirs) < _MIN_NEIGHBOUR_CALLS or ours.mean() < _MIN_RATIO * theirs.mean():
        return None
    our_logs, their_logs = np.log(ours), np.log(theirs)
    squares = our_logs.var() * len(ours) + their_logs.var() * len(theirs)
    error = math.sqrt(squares / (len(ours) + len(theirs) - 2) * (1 / len(ours) + 1 / len(theirs)))
    if our_logs.mean() - their_logs.mean() < _MIN_Z * error:
        return None
    # Where everyone sends the odd huge call, a small tenant may draw one or two. This is Chernoff's bound.
    large = max(int(np.count_nonzero(ours >= ours.mean())), 1)
    expected_large = len(ours) * np.mean(theirs >= ours.mean())
    if expected_large and (large <= expected_large or _log_chance(large, expected_large) > math.log(1e-3)):
        return None
    return float(ours.mean()), float(theirs.mean())


def _log_chance(count: float, expected: float) -> float:
    return count - expected + count * math.log(expected / count)


def _burstier(start_us: Array, own: Array) -> str | None:
    """Wald and Wolfowitz's runs test: do its calls come in fewer, longer runs than a shuffle would give?"""
    gaps_us = np.diff(start_us[own])
    calls, pairs = len(own), 2.0 * np.count_nonzero(own) * np.count_nonzero(~own)
    window_us = start_us[-1] - start_us[0]
    # Long runs of one tenant make long runs of the rest too, so its calls must also be close together.
    if len(gaps_us) < 3 or np.median(gaps_us) > 0.25 * window_us / len(gaps_us):
        return None
    changes, expected = np.count_nonzero(own[1:] != own[:-1]), pairs / calls
    error = math.sqrt(pairs * (pairs - calls) / (calls**2 * (calls - 1)))
    if expected - changes < max(_MIN_Z * error, expected / 4):
        return None
    return f"it sends its calls in bursts, typically {duration(float(np.median(gaps_us)) / 1e6)} apart"


def _more_calls(own: Array, victim_calls: float) -> str | None:
    count = np.count_nonzero(own)
    if count < _MIN_RATIO * victim_calls or count - victim_calls < _MIN_Z * math.sqrt(count + victim_calls):
        return None
    return f"it sends {percent(count / len(own))} of the server's calls"
