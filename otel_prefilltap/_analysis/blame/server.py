"""The calls of one server as arrays, and how long they waited for one another."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ... import _names as names
from ..store import Store
from .occupancy import QUEUED, STALLED, Array, Intervals, contend, overlap

_WAITED_FIELDS = {
    (QUEUED, names.PREFILL): "behind_prefill",
    (QUEUED, names.DECODE): "for_slot",
    (QUEUED, names.UNSPLIT): "behind_unsplit",
    (STALLED, names.PREFILL): "stalled_by_calls",
    (STALLED, names.UNSPLIT): "stalled_by_calls",
}

# Gaps in a stream that was buffered or read slowly are not the server's.
_CALLS = """
    SELECT rowid AS row, server_id::INT AS server_id, tenant_id::INT AS tenant_id, group_id::INT AS group_id,
        start_us, pool_wait + network AS lead, queue + if(gave_up, unsplit, 0) AS queued, prefill,
        if(gave_up OR (failed AND decode = 0), 0, unsplit) AS unsplit, decode,
        if(gave_up, total, if(source = 'unknown', 0, pool_wait + network + queue + prefill)) AS split_wait,
        if(buffered OR slow_reader, 0, stall_seconds) AS stall_seconds,
        coalesce(input_tokens, 0) AS input_tokens
    FROM calls ORDER BY server_id, start_us, span_id"""
_STALLS = """
    SELECT calls.rowid AS row, server_id, stalls.start_us, stalls.start_us + (seconds * 1e6)::BIGINT AS end_us
    FROM stalls JOIN calls USING (trace_id, span_id)
    WHERE NOT (buffered OR slow_reader) ORDER BY server_id, stalls.start_us"""


class Server:
    """Calls are in order of start. Tenants are numbered from zero, as positions in `tenant_ids`."""

    def __init__(self, server_id: int, calls: Mapping[str, Array], stalls: Intervals) -> None:
        self.id, self.calls = server_id, calls
        self.tenant_ids, self.tenant = np.unique(calls["tenant_id"], return_inverse=True)
        size = len(self.tenant)

        intervals, elapsed = {}, calls["lead"]
        for kind in (QUEUED, names.PREFILL, names.UNSPLIT, names.DECODE):
            edges = elapsed, elapsed + calls[kind]
            start_us, end_us = (calls["start_us"] + np.rint(edge * 1e6).astype(np.int64) for edge in edges)
            intervals[kind] = Intervals(np.arange(size), start_us, end_us).where(end_us > start_us)
            elapsed = edges[1]
        self._contentions = contend({**intervals, STALLED: stalls})

        # A call has only so many stall events; the time of the rest stays unexplained.
        dated = np.bincount(stalls.call, (stalls.end - stalls.start) / 1e6, size)
        self.stalled = np.maximum(calls["stall_seconds"], dated)
        self.waited = calls[QUEUED] + self.stalled

    def by_tenant(self, per_call: Array) -> Array:
        return np.bincount(self.tenant, per_call, len(self.tenant_ids))

    def suffered(self, cause: int | None = None) -> dict[str, Array]:
        """Each call's seconds of waiting for one tenant's calls, or for any, by field of `Waited`."""
        seconds = {name: np.zeros(len(self.tenant)) for name in _WAITED_FIELDS.values()}
        for wait_kind, occupant_kind, waits, occupants in self._contentions:
            causes = occupants if cause is None else occupants.where(self.tenant[occupants.call] == cause)
            if len(causes.call):
                total = seconds[_WAITED_FIELDS[wait_kind, occupant_kind]]
                total += np.bincount(waits.call, overlap(waits, causes), len(total))
        return seconds

    def caused(self, victims: Array | None = None) -> Array:
        """The seconds of waiting that each call caused, to the marked tenants or to any."""
        seconds = np.zeros(len(self.tenant))
        for _, _, waits, occupants in self._contentions:
            felt = waits if victims is None else waits.where(victims[self.tenant[waits.call]])
            seconds += np.bincount(occupants.call, overlap(occupants, felt), len(seconds))
        return seconds


def load_servers(store: Store, server_ids: Iterable[int]) -> Iterator[Server]:
    calls, stalls = store.arrays(_CALLS), store.arrays(_STALLS)
    position_of_row = np.zeros(calls["row"].max() + 1, np.int64)
    position_of_row[calls["row"]] = np.arange(len(calls["row"]))
    for server_id in server_ids:
        (first, own_calls), (_, own_stalls) = _of_server(calls, server_id), _of_server(stalls, server_id)
        stalled_calls = position_of_row[own_stalls["row"]] - first
        yield Server(
            server_id, own_calls, Intervals(stalled_calls, own_stalls["start_us"], own_stalls["end_us"])
        )


def _of_server(table: Mapping[str, Array], server_id: int) -> tuple[int, dict[str, Array]]:
    ids = table["server_id"]
    first, last = np.searchsorted(ids, np.array([server_id, server_id + 1], ids.dtype))
    return int(first), {name: column[first:last] for name, column in table.items()}
