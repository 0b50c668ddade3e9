"""Put a report together: the groups' figures, the findings, and what each change is predicted to do."""

from contextlib import suppress

from .._text import moment
from .._traces.source import Progress, Readable
from .analysis import Analysis, analysed
from .findings import blame
from .findings.notes import list_notes
from .findings.verdict import MIN_GROUP_CALLS, diagnose_groups, usual_time, when_all_is_well
from .findings.wording import finding_of
from .groups import EXAMPLES
from .lost_time.engine import BEHIND_TENANTS
from .options import Options
from .result import Finding, Report
from .statistics.describe import describe
from .whatif.pools import CannotPredict, deploy
from .whatif.prediction import predict
from .whatif.search import best_changes

_MAX_FINDINGS = 30  # each takes a query, and nobody reads further
_MAX_PREDICTED_POOLS = 2  # each takes about 25 runs of its model
_PREDICTED_CALLS = 2000  # in each of those, which then take about a second together


def analyse(source: Readable, options: Options | None = None, progress: Progress = lambda _: None) -> Report:
    """Raises SourceError if the source cannot be read or holds no calls."""
    with analysed(source, options, progress) as analysis:
        return make_report(analysis)


def make_report(analysis: Analysis) -> Report:
    store, options, reading, troubles = analysis.store, analysis.options, analysis.reading, analysis.troubles
    start, end = store.value(
        "SELECT [min(start_us) / 1e6, max(start_us / 1e6 + total)] FROM served WHERE counted"
    )
    overall, groups = describe(store, options, end - start)
    diagnose_groups(troubles, overall, groups, options)
    told = troubles.worth_telling[:_MAX_FINDINGS] if overall.requests >= MIN_GROUP_CALLS else []
    findings = [finding_of(trouble, store, analysis.fleet, troubles, options) for trouble in told]
    crowded: dict[int, Finding] = {}  # the first finding about each pool's queue
    for trouble, finding in zip(told, findings, strict=True):
        if trouble.culprit or trouble.cause == BEHIND_TENANTS:
            crowded.setdefault(troubles.places["pool_id"][trouble.rows[0]], finding)
    for pool_id in list(crowded)[:_MAX_PREDICTED_POOLS]:
        _predict_changes(analysis, crowded[pool_id], pool_id)
    if not findings and (all_is_well := when_all_is_well(overall, groups)):
        findings = [all_is_well]
    elif not findings:
        findings = [finding_of(usual_time(troubles), store, analysis.fleet, troubles, options)]
        findings[0].evidence += " No SLO judges them, so this is only where most of the time goes."
    pairs, other_causes, unexplained = blame.add_up(analysis.lost)
    warnings = analysis.warnings
    return Report(
        requests=overall.requests,
        diagnosis="\n".join([*warnings, *map(str, findings)]),
        findings=findings,
        warnings=warnings,
        notes=reading.notes + list_notes(store, analysis.fleet, overall, options),
        source=analysis.source,
        start=moment(start),
        end=moment(end),
        complete=not reading.cut_off,
        seen_share=store.seen_share(),
        skipped_lines=reading.skipped_lines,
        skipped_spans=reading.skipped_spans,
        duplicates=store.duplicates,
        options=options,
        overall=overall,
        groups=groups,
        blame=pairs,
        blame_other_causes=other_causes,
        unexplained=unexplained,
        blame_withheld=analysis.withheld,
    )


def _predict_changes(analysis: Analysis, finding: Finding, pool_id: int) -> None:
    """Where the model fits, its predictions replace the general advice."""
    with suppress(CannotPredict):
        deployment = deploy(analysis, pool_id, _PREDICTED_CALLS)
        finding.evidence = f"{finding.evidence} {deployment.shortage}".rstrip()
        finding.predictions = [predict(deployment, each) for each in best_changes(deployment)[:EXAMPLES]]
        finding.changes = [
            f"{each['description']}. Predicted: {each['effect']}." for each in finding.predictions
        ] or [
            f"Give {finding.about[0]} a replica of its own: no limit or setting is predicted to help."
            if deployment.culprits
            else "No setting is predicted to help. Run prefilltap whatif to see how many replicas you need."
        ]
