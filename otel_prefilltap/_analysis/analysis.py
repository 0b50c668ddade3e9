"""From a source to a report: store the calls, describe them, find who delayed whom, and say why."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone

import msgspec

from .._traces.calls import Reading, SourceError
from .._traces.source import Progress, Source
from .blame.ledger import Ledger
from .charts import extract_charts
from .diagnosis.advice import HOSTED
from .diagnosis.findings import diagnose
from .diagnosis.notes import list_notes, list_warnings, why_empty
from .groups import Group, Waited, name_of
from .options import DIMENSIONS, Options
from .result import Report
from .statistics import describe, seen_shares
from .store import Store, temporary_store

# Calls still in flight at the end of a window leave small gaps even when nothing is sampled.
MIN_SEEN_SHARE_FOR_BLAME = 0.9


@dataclass(frozen=True)
class Analysis:
    """A report, with what it was made from. Usable only inside `analysed`."""

    store: Store
    ledger: Ledger
    report: Report


def analyse(source: Source, options: Options | None = None, progress: Progress = lambda _: None) -> Report:
    """Raises SourceError if the source cannot be read or holds no calls."""
    with analysed(source, options, progress) as analysis:
        return analysis.report


@contextmanager
def analysed(
    source: Source, options: Options | None = None, progress: Progress = lambda _: None
) -> Iterator[Analysis]:
    """As `analyse`, but keeps the calls open for further questions."""
    options, reading = options or Options(), Reading()
    if not options.by or not set(options.by) <= set(DIMENSIONS):
        raise ValueError(f"Calls are grouped by one or more of {DIMENSIONS}, not by {options.by}")
    with temporary_store() as store:
        store.fill(source.read(reading, progress), options)
        if not store.counted:
            raise SourceError(why_empty(source, store, reading))
        progress(1)
        yield _analyse_store(store, str(source), reading, options)


def _analyse_store(store: Store, source: str, reading: Reading, options: Options) -> Analysis:
    start, end = store.value(
        "SELECT [min(start_us) / 1e6, max(start_us / 1e6 + total)] FROM calls WHERE counted"
    )
    overall, groups = describe(store, options, end - start)
    seen_share, seen_by_server = seen_shares(store)
    servers = store.rows("SELECT * FROM servers ORDER BY server_id")
    withheld = {}
    for server in servers:
        server["name"] = name_of(server["server"], "server")
        if why := _why_no_blame(server["engine"], seen_by_server.get(server["server_id"]), reading):
            withheld[server["name"]] = why
    ledger = Ledger(store, {s["server_id"]: s["name"] for s in servers if s["name"] not in withheld})
    _attach_waits(ledger, overall, groups)
    findings = diagnose(overall, groups, ledger, servers, options)
    warnings = list_warnings(reading, seen_share, withheld)
    report = Report(
        requests=overall.requests,
        diagnosis="\n".join([*warnings, *map(str, findings)]),
        findings=findings,
        warnings=warnings,
        notes=reading.notes + list_notes(store, overall, options, seen_share),
        source=source,
        start=datetime.fromtimestamp(start, timezone.utc),
        end=datetime.fromtimestamp(end, timezone.utc),
        complete=not reading.cut_off,
        seen_share=seen_share,
        skipped_lines=reading.skipped_lines,
        skipped_spans=reading.skipped_spans,
        duplicates=store.duplicates,
        options=options,
        overall=overall,
        groups=groups,
        blame=ledger.pairs,
        blame_other_causes=ledger.other_causes,
        unexplained=ledger.unexplained,
        blame_withheld=withheld,
        charts=extract_charts(store, groups) if options.charts else None,
    )
    return Analysis(store, ledger, report)


def _why_no_blame(engine: str | None, seen_share: float | None, reading: Reading) -> str | None:
    if reading.cut_off:
        return "the traces are cut off"
    if engine == HOSTED:
        return "a hosted API is shared with callers that these traces cannot show"
    if seen_share is not None and seen_share < MIN_SEEN_SHARE_FOR_BLAME:
        return "the cause may be among the calls that were not seen"
    return None


def _attach_waits(ledger: Ledger, overall: Group, groups: list[Group]) -> None:
    ledger.by_group.pop(-1, None)
    for group_id, waited in ledger.by_group.items():
        groups[group_id].waited = waited
    if ledger.by_group:
        overall.waited = Waited(
            *map(sum, zip(*map(msgspec.structs.astuple, ledger.by_group.values()), strict=True))
        )
