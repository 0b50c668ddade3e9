"""From a source to a report."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Protocol

import msgspec

from .._text import counted, listed, percent
from .._traces.calls import Reading, SourceError
from .._traces.documents import Record
from .._traces.files import Progress
from .blame.ledger import Ledger
from .charts import extract_charts
from .diagnosis.advice import HOSTED
from .diagnosis.findings import diagnose
from .result import DIMENSIONS, Group, Options, Report, Waited, name_of
from .statistics import describe, seen_shares
from .store import Store, temporary_store

# Calls still in flight at the end of a window leave small gaps even when nothing is sampled.
MIN_SEEN_SHARE_FOR_BLAME = 0.9
_MOST_REASONS = 3
_UNUSABLE = "impossible values, or no prefilltap.<phase>.duration"


class Source(Protocol):
    def read(self, reading: Reading, progress: Progress) -> Iterator[Record]: ...


def analyse(source: Source, options: Options | None = None, progress: Progress = lambda _: None) -> Report:
    """Raises SourceError if the source cannot be read or holds no calls."""
    options, reading = options or Options(), Reading()
    if not options.by or not set(options.by) <= set(DIMENSIONS):
        raise ValueError(f"Calls are grouped by one or more of {DIMENSIONS}, not by {options.by}")
    with temporary_store() as store:
        store.fill(source.read(reading, progress), options)
        if not store.distinct:
            raise SourceError(_why_empty(source, store, reading))
        progress(1)
        extent = store.rows(
            "SELECT min(start_us) / 1e6 AS start, max(start_us / 1e6 + total) AS end FROM calls"
        )[0]
        overall, groups = describe(store, options, extent["end"] - extent["start"])
        seen_share, seen_by_server = seen_shares(store)
        servers = store.rows("SELECT * FROM servers ORDER BY server_id")
        withheld = {}
        for server in servers:
            server["name"] = name_of(server["server"], "server")
            if why := _why_no_blame(server["engine"], seen_by_server.get(server["server_id"]), reading):
                withheld[server["name"]] = why
        ledger = Ledger(store, {s["server_id"]: s["name"] for s in servers if s["name"] not in withheld})
        tenants = [row["tenant"] for row in store.rows("SELECT tenant FROM tenants ORDER BY tenant")]
        charts = extract_charts(store, groups) if options.charts else None

    _attach_waits(ledger, overall, groups)
    findings = diagnose(overall, groups, ledger, servers, options)
    warnings = _warnings(reading, seen_share, withheld)
    return Report(
        requests=overall.requests,
        diagnosis="\n".join([*warnings, *map(str, findings)]),
        findings=findings,
        warnings=warnings,
        notes=reading.notes + _notes(overall, options, seen_share) + _tenant_notes(tenants),
        source=str(source),
        start=datetime.fromtimestamp(extent["start"], timezone.utc),
        end=datetime.fromtimestamp(extent["end"], timezone.utc),
        complete=not reading.cut_off,
        seen_share=seen_share,
        skipped_lines=reading.skipped_lines,
        skipped_spans=reading.skipped_spans,
        duplicates=store.selected - store.distinct,
        options=options,
        overall=overall,
        groups=groups,
        blame=ledger.pairs,
        blame_other_causes=ledger.other_causes,
        unexplained=ledger.unexplained,
        blame_withheld=withheld,
        charts=charts,
    )


def _why_empty(source: Source, store: Store, reading: Reading) -> str:
    if store.found:
        cause = f"it has {counted(store.found, 'call')}, but none for that service and time"
    elif reading.skipped_spans or reading.skipped_lines:
        lines, spans = counted(reading.skipped_lines, "torn line"), counted(reading.skipped_spans, "span")
        cause = f"it has {lines}, and {spans} with {_UNUSABLE}"
    elif reading.other_spans:
        cause = f"it has {counted(reading.other_spans, 'span')}, but none that prefilltap wrote for a call"
    else:
        cause = "it is empty of traces"
    return " ".join([f"No calls in {source}: {cause}.", *reading.cut_off, *reading.notes])


def _why_no_blame(engine: str | None, seen_share: float | None, reading: Reading) -> str | None:
    if reading.cut_off:
        return "the traces are cut off"
    if engine == HOSTED:
        return "a hosted API is shared with callers that these traces cannot show"
    if seen_share is not None and seen_share < MIN_SEEN_SHARE_FOR_BLAME:
        return "the cause may be among the calls that were not seen"
    return None


def _attach_waits(ledger: Ledger, overall: Group, groups: list[Group]) -> None:
    for group_id, waited in ledger.by_group.items():
        groups[group_id].waited = waited
    if ledger.by_group:
        overall.waited = Waited(
            *map(sum, zip(*map(msgspec.structs.astuple, ledger.by_group.values()), strict=True))
        )


def _warnings(reading: Reading, seen_share: float | None, withheld: dict[str, str]) -> list[str]:
    warnings = [f"Incomplete: {reason}" for reason in reading.cut_off[:_MOST_REASONS]]
    if len(reading.cut_off) > _MOST_REASONS:
        warnings.append(f"Incomplete in {counted(len(reading.cut_off) - _MOST_REASONS, 'more place')}.")
    if seen_share is not None and seen_share < 0.99:
        warnings.append(
            f"These traces hold about {percent(seen_share)} of the calls made; the rest were sampled out, "
            "dropped or still running. Counts and throughput are of those seen."
        )
    for why in dict.fromkeys(withheld.values()):
        warnings.append(
            f"Blame is withheld for {listed(name for name in withheld if withheld[name] == why)}: {why}."
        )
    if reading.skipped_lines:
        warnings.append(f"Skipped {counted(reading.skipped_lines, 'torn or unreadable line')}.")
    if reading.skipped_spans:
        warnings.append(f"Skipped {counted(reading.skipped_spans, 'span')} with {_UNUSABLE}.")
    return warnings


def _notes(overall: Group, options: Options, seen_share: float | None) -> list[str]:
    notes = []
    if overall.tpot_from_chunks:
        notes.append(
            f"~ {counted(overall.tpot_from_chunks, 'call')} had no token count, so the mean gap between "
            "chunks stands in for the time per token. Ask for usage with stream_options.include_usage."
        )
    if 0 < overall.calls_with_tokens < overall.total.n:
        notes.append(
            f"Throughput covers the {counted(overall.calls_with_tokens, 'call')} with a token count."
        )
    if "all" in overall.slo and (unjudged := overall.requests - overall.slo["all"].judged):
        notes.append(
            f"The SLO leaves out {counted(unjudged, 'call')} with nothing to measure, as when not streamed."
        )
    if seen_share is None and overall.requests > 1:
        notes.append("The spans do not show whether they were sampled; blame takes them to be all the calls.")
    if options.service is not None:
        notes.append(f"Only the service {name_of(options.service)} was read, so blame cannot see any other.")
    return notes


def _tenant_notes(tenants: list[str | None]) -> list[str]:
    if tenants == [None]:
        return ["No call has a tenant. Name one with tenant() or the x-tenant-id header."]
    spellings = defaultdict(list)
    for tenant in filter(None, tenants):
        spellings[unicodedata.normalize("NFKC", tenant).strip().casefold()].append(f'"{name_of(tenant)}"')
    alike = [listed(names) for names in spellings.values() if len(names) > 1]
    return [f"{names} look alike, but are counted as different tenants." for names in alike[:3]]
