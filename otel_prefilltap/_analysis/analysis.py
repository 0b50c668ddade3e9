"""From a source to a report: store the calls, model the engines, count, find who delayed whom, say why."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone

import msgspec

from .._traces.calls import ReadSummary, SourceError
from .._traces.source import Progress, Readable
from .blame.ledger import Ledger
from .diagnosis.advice import HOSTED
from .diagnosis.findings import Diagnosis
from .diagnosis.notes import list_notes, list_warnings, why_empty
from .fleet import Fleet, fit_fleet
from .options import DIMENSIONS, Options
from .result import Report
from .statistics.describe import describe, seen_shares
from .statistics.groups import Group, Waited
from .store import Store, temporary_store


@dataclass(frozen=True)
class Analysis:
    """A report, with what it was made from. Usable only inside `analysed`."""

    store: Store
    fleet: Fleet
    ledger: Ledger
    report: Report


def analyse(source: Readable, options: Options | None = None, progress: Progress = lambda _: None) -> Report:
    """Raises SourceError if the source cannot be read or holds no calls."""
    with analysed(source, options, progress) as analysis:
        return analysis.report


@contextmanager
def analysed(
    source: Readable, options: Options | None = None, progress: Progress = lambda _: None
) -> Iterator[Analysis]:
    """As `analyse`, but keeps the calls open for further questions."""
    options, reading = options or Options(), ReadSummary()
    if not options.by or not set(options.by) <= set(DIMENSIONS):
        raise ValueError(f"Calls are grouped by one or more of {DIMENSIONS}, not by {options.by}")
    with temporary_store() as store:
        store.fill(source.read(reading, progress), options)
        if not store.counted:
            raise SourceError(why_empty(source, store, reading))
        progress(1)
        yield _analyse_store(store, str(source), reading, options)


def _analyse_store(store: Store, source: str, reading: ReadSummary, options: Options) -> Analysis:
    fleet = fit_fleet(store)
    start, end = store.value(
        "SELECT [min(start_us) / 1e6, max(start_us / 1e6 + total)] FROM calls WHERE counted"
    )
    overall, groups = describe(store, options, end - start)
    seen_share, _ = seen_shares(store)
    withheld = _why_no_blame(store, fleet, reading)
    ledger = Ledger(store, fleet, withheld)
    _attach_waits(ledger, overall, groups)
    findings = Diagnosis(store, fleet, ledger, options).findings(overall, groups)
    by_server = {ledger.server_names[engine_id]: why for engine_id, why in withheld.items()}
    warnings = list_warnings(reading, seen_share, by_server)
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
        blame_withheld=by_server,
    )
    return Analysis(store, fleet, ledger, report)


def _why_no_blame(store: Store, fleet: Fleet, reading: ReadSummary) -> dict[int, str]:
    """By `engine_id`."""
    hosted = store.value("SELECT list(server_id) FROM servers WHERE engine = $hosted", hosted=HOSTED) or []
    withheld = {}
    for engine in fleet.engines:
        if reading.cut_off:
            withheld[engine.engine_id] = "the traces are cut off"
        elif engine.server_ids[0] in hosted:
            withheld[engine.engine_id] = "a hosted API is shared with callers that these traces cannot show"
    return withheld


def _attach_waits(ledger: Ledger, overall: Group, groups: list[Group]) -> None:
    for group_id, waited in ledger.by_group.items():
        groups[group_id].waited = waited
    if ledger.by_group:
        overall.waited = Waited(
            *map(sum, zip(*map(msgspec.structs.astuple, ledger.by_group.values()), strict=True))
        )
