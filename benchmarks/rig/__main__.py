"""Record runs on engines' own schedulers with a simulated forward pass. Use a quiet machine.

    tests/e2e/install.sh vllm sglang dynamo
    python -m benchmarks.rig recordings 'tiled/*' long/bursts   # writes recordings/tiled/bursts.jsonl.gz, ...
    python -m benchmarks.accuracy recordings/tiled/*.jsonl.gz   # scores the split

A run takes about 80 s. The gpu/ runs use an engine that really computes: see gpu_engine.py.
"""

import argparse
import gzip
import json
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from .recorder import record
from .runs import RUNS


def spread_ms(seconds):
    ranked = sorted(seconds)
    return "/".join(f"{ranked[int(share * (len(ranked) - 1))] * 1e3:.1f}" for share in (0.5, 0.99, 1))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="runs: " + " ".join(RUNS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="runs that it already holds are skipped")
    parser.add_argument("runs", nargs="+", help="names or patterns")
    parser.add_argument("--seed", type=int, help="in place of the run's own")
    parser.add_argument("--seconds", type=float, help="likewise")
    options = parser.parse_args()
    overrides = {key: value for key in ("seed", "seconds") if (value := getattr(options, key)) is not None}
    for pattern in options.runs:
        if not any(fnmatch(name, pattern) for name in RUNS):
            parser.error(f"no run matches {pattern}; --help lists them")

    for name in (name for pattern in options.runs for name in RUNS if fnmatch(name, pattern)):
        path = options.folder / f"{name}.jsonl.gz"
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        calls, lags = record(replace(RUNS[name], **overrides))
        lines = "".join(json.dumps(call, separators=(",", ":")) + "\n" for call in calls)
        path.write_bytes(gzip.compress(lines.encode()))
        late = ", ".join(f"{what} {spread_ms(seconds)}" for what, seconds in lags.items() if seconds)
        print(f"{path}: {len(calls)} calls; ms late (p50/p99/max): {late}", flush=True)


if __name__ == "__main__":
    main()
