"""Put a report together: the groups' figures, the findings, and what each change is predicted to do."""

from collections import defaultdict
from contextlib import suppress

from .._text import moment
from .._traces.source import Readable
from .analysis import Analysis, analysed
from .findings import blame
from .findings.notes import list_notes
from .findings.troubles import Trouble
from .findings.verdict import MIN_GROUP_CALLS, diagnose_groups, usual_time, when_all_is_well
from .findings.wording import finding_of
from .groups import EXAMPLES
from .lost_time.engine import BEHIND_TENANTS
from .options import Options
from .result import Finding, Report
from .statistics.describe import describe, period_of
from .whatif.deployment import Deployment
from .whatif.pools import CannotPredict, deploy
from .whatif.prediction import predict
from .whatif.search import best_changes

_MAX_FINDINGS = 30  # each takes a query, and nobody reads further
_MAX_PREDICTED_POOLS = 2  # each takes about 25 runs of its model
_MAX_FIXES = 5  # of cache misses in each pool, which take up to 5 runs each
_PREDICTED_CALLS = 2000  # in each of those, which then take about a second together


def analyse(source: Readable, options: Options) -> Report:
    """Raises SourceError if the source cannot be read or holds no calls."""
    with analysed(source, options) as analysis:
        return make_report(analysis)


def make_report(analysis: Analysis) -> Report:
    store, reading, lost, troubles = analysis.store, analysis.reading, analysis.lost, analysis.troubles
    start, end = period_of(store)
    overall, groups = describe(store)
    diagnose_groups(troubles, overall, groups)
    worth_telling = troubles.worth_telling[:_MAX_FINDINGS] if overall.requests >= MIN_GROUP_CALLS else []
    told = {trouble: finding_of(trouble, lost) for trouble in worth_telling}
    _predict_changes(analysis, told)
    findings = list(told.values())
    if not any(trouble.seconds.any() for trouble in told):  # no call is slow
        if all_is_well := when_all_is_well(overall, groups):
            findings.insert(0, all_is_well)
        elif not findings:
            findings = [finding_of(usual_time(lost), lost)]
            findings[0].evidence += " No SLO judges them, so this is only where most of the time goes."
    pairs, other_causes, unexplained = blame.add_up(lost)
    warnings = analysis.warnings
    return Report(
        requests=overall.requests,
        diagnosis="\n".join([*warnings, *map(str, findings)]),
        findings=findings,
        warnings=warnings,
        notes=[*reading.notes, *list_notes(store, analysis.fleet, overall)],
        source=analysis.source,
        start=moment(start),
        end=moment(end),
        complete=not reading.cut_off,
        seen_share=store.seen_share(),
        skipped_lines=reading.skipped_lines,
        skipped_spans=reading.skipped_spans,
        duplicates=store.duplicates,
        options=store.options,
        overall=overall,
        groups=groups,
        blame=pairs,
        blame_other_causes=other_causes,
        unexplained=unexplained,
        blame_withheld=lost.withheld,
    )


def _predict_changes(analysis: Analysis, findings: dict[Trouble, Finding]) -> None:
    """Where the model fits, its predictions replace the general advice, and follow a cache's fix."""
    pools = defaultdict(list)
    for trouble in findings:
        if trouble.tenant >= 0 or trouble.cause == BEHIND_TENANTS:
            pools[analysis.lost.calls["pool_id"][trouble.rows[0]]].append(trouble)
    for pool_id, troubles in list(pools.items())[:_MAX_PREDICTED_POOLS]:
        with suppress(CannotPredict):
            deployment = deploy(analysis, int(pool_id), _PREDICTED_CALLS)
            for trouble in [it for it in troubles if not it.misses][:1]:
                _predict_best(deployment, findings[trouble])
            for trouble in [it for it in troubles if it.misses][:_MAX_FIXES]:
                prediction = predict(deployment, deployment.cache_fix(deployment.tenants[trouble.tenant]))
                finding = findings[trouble]
                finding.predictions = [prediction]
                finding.changes[0] += f" Predicted: {prediction['effect']}."


def _predict_best(deployment: Deployment, finding: Finding) -> None:
    finding.evidence = f"{finding.evidence} {deployment.shortage}".rstrip()
    finding.predictions = [predict(deployment, each) for each in best_changes(deployment)[:EXAMPLES]]
    finding.changes = [
        f"{each['description']}. Predicted: {each['effect']}." for each in finding.predictions
    ] or [
        f"Give {finding.about[0]} a replica of its own: no limit or setting is predicted to help."
        if deployment.culprits
        else "No setting is predicted to help. Run prefilltap whatif to see how many replicas you need."
    ]
