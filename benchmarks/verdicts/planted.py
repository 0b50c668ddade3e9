"""Plant causes of slowness in simulated traffic, and count how often the report finds them or blames wrongly.

python -m benchmarks.verdicts.planted [--first-seed 50000] [--count 230] [--keep FOLDER]
"""

import argparse
import sys
import tempfile
from collections import Counter
from datetime import datetime, timezone
from pathlib import Path

from otel_prefilltap._analysis.analysis import analyse
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._traces.files import Files
from tests.support.recordings.fleet import STARTED_NS

from .situations import Planter
from .spans import write_traces

MAX_INNOCENT_SHARE, MIN_FOUND_SHARE = 0.01, 0.9


def options_for(situation):
    since = situation.since and datetime.fromtimestamp(STARTED_NS / 1e9 + situation.since, timezone.utc)
    if "no_slo" in situation.complications:
        return Options(since=since)
    return Options(ttft_slo=situation.ttft_slo, tpot_slo=situation.tpot_slo, since=since)


def report_on(situation, folder):
    path = Path(folder, f"{situation.cause}-{situation.seed}.jsonl")
    if not path.exists():
        write_traces(situation, path)
    return analyse(Files([path]), options_for(situation))


def accused(report):
    return {finding.about[0] for finding in report.findings if finding.kind == "noisy_tenant"}


def is_found(situation, report):
    """The cause must be among the first two findings, since a complication may rightly come before it."""
    if situation.expected == "noisy_tenant":
        return bool(accused(report)) and accused(report) <= situation.culprits
    return not accused(report) and situation.expected in [finding.kind for finding in report.findings[:2]]


def main(seeds, folder):
    planted, missing, found, innocent = Counter(), Counter(), Counter(), Counter()
    offered_every_call = 0
    for seed in seeds:
        situation = Planter(seed).plant()
        report, cause = report_on(situation, folder), situation.cause
        counts = situation.expected is not None and situation.misses_slo
        wrongly_named = accused(report) - situation.culprits
        planted[cause] += 1
        missing[cause] += counts
        found[cause] += counts and is_found(situation, report)
        innocent[cause] += bool(wrongly_named)
        offered_every_call += (
            counts and not is_found(situation, report) and report.findings[0].kind == "sampled"
        )
        if wrongly_named or (counts and not is_found(situation, report)):
            outcome = f"NAMED {sorted(wrongly_named)}" if wrongly_named else "missed"
            kinds = [finding.kind for finding in report.findings[:2]]
            print(seed, cause, sorted(situation.complications), outcome, kinds, flush=True)

    print("\n| Cause | Planted | Miss the SLO | Found | Innocent named |\n|---|--:|--:|--:|--:|")
    for cause in planted:
        print(f"| {cause} | {planted[cause]} | {missing[cause]} | {found[cause]} | {innocent[cause]} |")
    print(f"| All | {planted.total()} | {missing.total()} | {found.total()} | {innocent.total()} |")
    innocent_share, found_share = innocent.total() / planted.total(), found.total() / max(missing.total(), 1)
    print(f"\nAn innocent tenant is named in {innocent_share:.1%}. The cause is found in {found_share:.1%}.")
    print(f"Of those not found, {offered_every_call} are samples for which the report offers every_call.")
    sys.exit(innocent_share > MAX_INNOCENT_SHARE or found_share < MIN_FOUND_SHARE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--first-seed", type=int, default=50_000, help="seeds below this were used for tuning"
    )
    parser.add_argument("--count", type=int, default=230)
    parser.add_argument(
        "--keep", metavar="FOLDER", help="leave the trace files here, and reuse those it holds"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(range(given.first_seed, given.first_seed + given.count), given.keep or temporary)
