"""Score the spans' split on recordings: Σ |our prefill - the true one| / Σ time to first token.

Each recording is played through the library on a virtual clock, with timing fields removed and from a cold
start, so the figures do not depend on the machine. A wait that was not split counts whole as prefill. In
brackets is the same sum over Σ true prefill. It fails if a figure misses its target, or is over half a point
above the one in accuracy.json.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean

from tests.support import recordings

ACCEPTED = Path(__file__).with_suffix(".json")
MAX_REGRESSION = 0.005
DEALS = 5  # of the calls to workers; their mean counts
FLEET_RECORDINGS = ("rig/bursts", "rig/quiet", "rig/two-replicas", "gpu/bursts", "gpu/quiet")
FLEET_TARGETS = {
    ("bursts", "1 worker"): 0.03,
    ("bursts", "8 workers"): 0.10,
    ("quiet", "8 workers"): 0.06,
    ("two-replicas", "8 workers"): 0.20,
}
CPU_TARGETS = {"Usage": 0.05, "No usage": 0.10, "Every second call": 0.15, "Timing left in": 0.01}


def error(calls, **options):
    return recordings.split_error(recordings.trace(calls, **options))


def fleet_errors(calls):
    def dealt(**options):
        errors = [error(calls, workers=8, seed=seed, **options) for seed in range(DEALS)]
        return tuple(map(fmean, zip(*errors, strict=True)))

    return {"1 worker": error(calls), "8 workers": dealt(), "8 workers, no usage": dealt(usage=False)}


def cpu_errors(calls):
    return {
        "Usage": error(calls),
        "No usage": error(calls, usage=False),
        "Every second call": max(error(calls[0::2]), error(calls[1::2])),  # another process sends the rest
        "Timing left in": error(calls, timings=True),
    }


def score(name):
    """{column: (error, the error over true prefill, target or None)}"""
    calls = recordings.load(name)
    if "step_log" not in calls[0]:
        return {column: (*errors, CPU_TARGETS[column]) for column, errors in cpu_errors(calls).items()}
    traffic = Path(name).name.removesuffix(".jsonl.gz")
    return {
        column: (*errors, FLEET_TARGETS.get((traffic, column)))
        for column, errors in fleet_errors(calls).items()
    }


def problem(measured, target, accepted):
    if accepted is not None and measured > accepted + MAX_REGRESSION:
        return f" WORSE than {accepted:.1%}"
    return f" MISSED {target:.0%}" if target is not None and measured > target else ""


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    known = [*FLEET_RECORDINGS, *recordings.names()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", default=known, help="names or .jsonl.gz paths")
    parser.add_argument("--accept", action="store_true", help="save the figures in accuracy.json")
    options = parser.parse_args()
    for name in options.recordings:
        if name not in known and not (name.endswith(".gz") and Path(name).is_file()):
            parser.error(f"{name} is no .jsonl.gz file, nor one of: {', '.join(known)}")

    accepted, columns, failed = json.loads(ACCEPTED.read_text()), None, False
    for name in options.recordings:
        scores = score(name)
        if list(scores) != columns:
            columns = list(scores)
            print()
            print_row("Recording", *columns)
            print_row("---", *["---:"] * len(columns))
        if options.accept and name in known:
            accepted[name] = {column: round(figures[0], 4) for column, figures in scores.items()}
        cells = []
        for column, (measured, of_prefill, target) in scores.items():
            note = problem(measured, target, accepted.get(name, {}).get(column))
            failed |= bool(note)
            cells.append(f"{measured:.1%} ({of_prefill:.0%}){note}")
        print_row(name.removesuffix(".jsonl.gz"), *cells)
    if options.accept:
        ACCEPTED.write_text(json.dumps(accepted, indent=1) + "\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
