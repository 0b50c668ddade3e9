"""What a reader should know about the traces themselves: why they are empty, warnings and notes."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from ..._text import counted, duration, listed, name_of, percent
from ..._traces.calls import ReadSummary
from ..._traces.source import Readable
from ..engines.fleet import Fleet
from ..groups import EXAMPLES, Group
from ..lost_time.table import CUT_OFF
from ..store import Store

_FEW_MISSING = 0.01  # calls still running at the end of a window always leave a few gaps in the numbering

_UNJUDGED = """
    SELECT count(*) AS calls, CASE WHEN deferred THEN 'that only acknowledged a job'
        WHEN coalesce(ttft_slo, tpot_slo, total_slo) IS NULL THEN 'of tenants with no target'
        WHEN NOT streamed THEN 'that were not streamed' ELSE 'with nothing to measure' END AS why
    FROM calls JOIN slos USING (tenant_id) WHERE counted AND all_met IS NULL AND NOT retried
    GROUP BY why ORDER BY calls DESC, why"""

_WITHOUT_TENANT = """
    SELECT service, operation, count(tenant), sum(count(tenant)) OVER (PARTITION BY service),
        sum(count(*) - count(tenant)) OVER () AS unnamed
    FROM calls WHERE counted GROUP BY service, operation
    QUALIFY unnamed > 0 ORDER BY count(tenant) - count(*), service, operation LIMIT 1"""


def why_empty(source: Readable, store: Store, reading: ReadSummary) -> str:
    if store.found:
        cause = "it has calls, but none for that service, tenant and time"
    elif reading.skipped:
        cause = "it has none that can be used"
    elif reading.other_spans:
        cause = f"it has {counted(reading.other_spans, 'span')}, but none that prefilltap wrote for a call"
    else:
        cause = "it is empty of traces"
    return " ".join([f"No calls in {source}: {cause}.", *reading.skipped, *reading.cut_off, *reading.notes])


def list_warnings(store: Store, reading: ReadSummary, withheld: dict[str, str]) -> Iterator[str]:
    """`withheld` is the reason why a server has no blame, by its name."""
    yield from (f"Incomplete: {reason}" for reason in reading.cut_off[:EXAMPLES])
    if more := len(reading.cut_off[EXAMPLES:]):
        yield f"Incomplete in {counted(more, 'more place')}."
    unfinished, is_sample = store.value(
        "SELECT (sum(unfinished), max(represents) > 1) FROM calls WHERE in_window"
    )
    if is_sample:
        yield (
            f"These traces hold about {percent(store.seen_share())} of the calls made; the rest were "
            "sampled out or dropped. Counts are of those seen; instrument(every_call=...) keeps them all."
        )
    elif unfinished > _FEW_MISSING * store.distinct:
        yield (
            f"Gaps in the calls' numbers show {counted(unfinished, 'call')} that the traces lack: "
            "unfinished, or not exported. Nobody is blamed for them; instrument(every_call=...) keeps all."
        )
    if reading.cut_off:  # that a hosted API has no blame is said by a finding, where it matters
        yield f"No tenant is blamed on {listed(withheld)}: {CUT_OFF}."
    if absent := [name_of(name) for name in store.options.tenant_slos if name not in store.tenants]:
        yield f"An SLO is given for {listed(absent)}, but the traces have no such tenant."
    yield from reading.skipped


def list_notes(store: Store, fleet: Fleet, overall: Group) -> Iterator[str]:
    if overall.tpot_from_chunks:
        yield (
            f"~ {counted(overall.tpot_from_chunks, 'call')} had no token count, so the mean gap between "
            "chunks stands in for the time per token. Ask for usage with stream_options.include_usage."
        )
    if 0 < overall.calls_with_tokens < overall.total.n:
        yield f"Throughput covers the {counted(overall.calls_with_tokens, 'call')} with a token count."
    if overall.slo and (
        left_out := listed(f"{counted(n, 'call')} {why}" for n, why in store.tuples(_UNJUDGED))
    ):
        yield f"The SLO leaves out {left_out}."
    if shifts := listed(
        f"{name_of(host)} by {duration(abs(by))}" for host, by in fleet.clock_offsets.items()
    ):
        yield f"Some hosts' clocks disagree with the others', and were corrected: {shifts}."
    if store.seen_share() is None and overall.requests > 1:
        yield "The spans do not show whether they were sampled; they are taken to be all the calls."
    if (service := store.options.service) is not None:
        yield f"Only the service {name_of(service)} was read, so no other can be named as a cause."
    if store.tenants == [None]:
        yield "No call has a tenant. Name one with tenant(), TenantMiddleware or the x-tenant-id header."
    elif None in store.tenants:
        yield from _why_no_tenant(store)
    spellings = defaultdict(list)
    for tenant in filter(None, store.tenants):
        spellings[unicodedata.normalize("NFKC", tenant).strip().casefold()].append(f'"{name_of(tenant)}"')
    for names in [names for names in spellings.values() if names[1:]][:EXAMPLES]:
        yield f"{listed(names)} look alike, but are counted as different tenants."


def _why_no_tenant(store: Store) -> Iterator[str]:
    """Going by the service and operation with most such calls."""
    for service, operation, has_named, service_has_named, count in store.tuples(_WITHOUT_TENANT):
        service = name_of(service, "service name")
        if not service_has_named:
            reason = f"The service {service} never names one: use tenant() or TenantMiddleware there."
        elif not has_named:
            kind = name_of(operation, "operation")
            reason = f"None of the {kind} calls of {service} has one: they are likely sent outside tenant()."
        else:
            reason = (
                f"Other calls of {service} have one, so these were likely sent from a thread pool, or by a "
                "lazy stream first read after the tenant() block ended. Open the block where the call is "
                "sent."
            )
        yield f"No tenant on {counted(count, 'call')} ({percent(count / store.counted)}). {reason}"
