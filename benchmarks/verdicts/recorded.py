"""Play real engines' traffic through the library, and check whom the report calls noisy.

python -m benchmarks.verdicts.recorded
python -m benchmarks.verdicts.recorded --sample 0.1 --noisy FILE.jsonl.gz --quiet FILE.jsonl.gz

The second form takes long recordings, such as `python -m benchmarks.rig FOLDER 'long/*'` makes.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from string import digits

from otel_prefilltap._analysis.options import Options
from otel_prefilltap._analysis.report import analyse
from otel_prefilltap._traces.files import Files
from tests.support import recordings
from tests.support.planted.verdicts import accused

# By the end of a recording's name. The other scenarios do not settle the answer.
NOISY, QUIET = ("burst", "bursts", "seqs"), ("steady",)
EVIDENCE = {"timings": {"timings": True}, "usage": {}, "neither": {"usage": False}}


def cases_in_repository():
    scenarios = {name: name.rpartition("-")[2].rstrip(digits) for name in recordings.names()}
    noisy = [name for name in scenarios if scenarios[name] in NOISY] + ["rig/bursts", "gpu/bursts"]
    quiet = [name for name in scenarios if scenarios[name] in QUIET] + ["rig/quiet", "gpu/quiet"]
    return [*noisy, "rig/two-replicas"], [*quiet, "rig/own-replica"]


def main(noisy, quiet, sample, seeds, path):
    ways = EVIDENCE
    if sample < 1:
        ways = {f"seed {seed}": {"sample": sample, "seed": seed, "workers": 4} for seed in range(seeds)}
    wrong = 0
    for name in noisy + quiet:
        calls = recordings.load(name)
        for way, settings in ways.items():
            recordings.trace(calls, path, **settings)
            report = analyse(Files([path]), Options())
            is_right = accused(report) == ({"globex"} if name in noisy else set())
            wrong += not is_right
            print(
                f"{name:20} {way:9}{'right' if is_right else 'WRONG':7}{report.findings[0].headline}",
                flush=True,
            )
    sys.exit(f"{wrong} verdicts are wrong." if wrong else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--noisy", nargs="+", default=[], help="recordings in which globex is to blame")
    parser.add_argument("--quiet", nargs="+", default=[], help="recordings in which nobody is")
    parser.add_argument("--sample", type=float, default=1.0, help="the share of calls to keep")
    parser.add_argument("--seeds", type=int, default=5, help="how many samples to draw")
    given = parser.parse_args()
    cases = (given.noisy, given.quiet) if given.noisy or given.quiet else cases_in_repository()
    with tempfile.TemporaryDirectory() as folder:
        main(*cases, given.sample, given.seeds, Path(folder, "traces.jsonl"))
