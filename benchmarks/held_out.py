"""Score the split between queue and prefill on traffic that nothing was tuned on.

    make bench-engines ARGS="FOLDER --seed N"

Runs that the folder lacks are recorded first, in about 90 s each, for which the machine must be quiet. Timing
fields are removed. With several workers, a figure is the mean of three ways to deal the calls. A wait that is
not split counts as all prefill. It exits 1 if a target is missed.
"""

import argparse
import asyncio
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmarks import record
from benchmarks.rig.runs import HELD_OUT, RUNS
from benchmarks.whatif import rerun
from tests.analysis.engines.traced import traced
from tests.support.recordings import split_error

DEALS = 3
# For each engine on the rig: the traffic, the workers, and the targets for the spans and for the report.
ON_THE_RIG = {
    "vllm": [
        ("bursts", 1, 0.03, 0.03),
        ("bursts", 8, 0.1, 0.05),
        ("quiet", 8, 0.06, 0.05),
        ("two-replicas", 8, 0.2, 0.1),
    ],
    "sglang": [("bursts", 4, 0.08, 0.03)],
    "dynamo": [],  # its workers keep no log of their steps
}
# Engines that really compute: the scenario, how fast its calls arrive, and the engine's flags.
ON_CPU = [
    ("vllm", "chats", 2.2, "--max-num-batched-tokens 512 --max-num-seqs 16"),
    ("vllm", "steady", 2.2, "--max-num-seqs 6"),
    ("vllm", "overlap", 1.6, "--max-num-batched-tokens 256"),
    ("llamacpp", "chats", 1.6, "-np 3 -c 6144"),
    ("llamacpp", "steady", 1.6, "-np 4 -c 8192 -b 256 -ub 256"),
    ("llamacpp", "bursts", 1.4, "-np 2 -c 4096"),
]
CPU_TARGET = 0.025


def cell(error, target):
    return f"{error:8.1%}{' MISSED' * (error > target):7}"


def score_rig(folder, seed):
    print(f"{'On the rig':28}Workers   Spans{'Report':>15}")
    for profile, run in HELD_OUT.items():
        for traffic, workers, *targets in ON_THE_RIG[run.engine]:
            name = f"{profile}/{traffic}"
            rerun(folder, name, replace(RUNS[name], seed=seed + (traffic == "quiet")))
            deals = range(DEALS if workers > 1 else 1)
            runs = [traced(str(folder / f"{name}.jsonl.gz"), workers=workers, seed=deal) for deal in deals]
            errors = mean(split_error(it.truths)[0] for it in runs), mean(it.fit().error() for it in runs)
            print(f"{name:28}{workers:7}{''.join(map(cell, errors, targets))}", flush=True)
            yield from (error <= target for error, target in zip(errors, targets, strict=True))


def score_cpu(folder, seed):
    print(f"\n{'On CPU, one worker':35}   Usage{'No usage':>15}")
    for engine, scenario, speed, flags in ON_CPU:
        if not (path := folder / f"{engine}-{scenario}.jsonl.gz").exists():
            with record.ENGINES[engine](*flags.split()) as url:
                calls = asyncio.run(record.record(engine, url, record.SCENARIOS[scenario], seed, speed))
            record.save(calls, path)
        errors = [split_error(traced(str(path), usage=usage).truths)[0] for usage in (True, False)]
        print(
            f"{engine + ' ' + scenario:35}{''.join(cell(error, CPU_TARGET) for error in errors)}", flush=True
        )
        yield from (error <= CPU_TARGET for error in errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="give each seed a folder of its own")
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    met = [*score_rig(options.folder, options.seed), *score_cpu(options.folder, options.seed)]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
