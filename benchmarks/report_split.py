"""Score the report's split of each wait into queue and prefill, beside the spans' own.

python -m benchmarks.report_split [FOLDER ...] [--llmservingsim FOLDER]

A FOLDER holds bursts, quiet and two-replicas as `benchmarks.rig` records them. With none, the recordings in
tests/recordings are scored. Timing fields are removed, and each figure is the mean of three ways to deal the
calls to cold workers. A wait that is not split counts as all prefill. Exits with 1 if a target is missed.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

from otel_prefilltap import _names
from otel_prefilltap._traces.calls import TracedCall
from tests.analysis.engines.traced import Traced, traced
from tests.support import recordings

# Recording, workers and target.
ROWS = [("bursts", 1, 0.03), ("bursts", 8, 0.05), ("quiet", 8, 0.05), ("two-replicas", 8, 0.10)]
MAX_WORSE_THAN_SPANS = 0.005
DEALS = 3
# Two replicas with bursts of long prompts, and then three that are nearly idle. These have no target.
UNNAMED_REPLICAS = ["rig/two-replicas", "agents/scattered", "agents/sticky"]


def score(name, recording, workers, target=None):
    runs = [traced(recording, workers=workers, seed=seed) for seed in range(DEALS if workers > 1 else 1)]
    spans = mean(recordings.split_error(run.truths)[0] for run in runs)
    report, of_prefill = map(mean, zip(*(run.fit().errors() for run in runs), strict=True))
    target = spans + MAX_WORSE_THAN_SPANS if target is None else target
    verdict = "" if report <= target else "  MISSED"
    print(
        f"{name:28}{workers:8}{spans:8.1%}{report:8.1%}{target:8.1%}{of_prefill:12.1%}{verdict}", flush=True
    )
    return report <= target


def published_run(folder):
    """A run of LLMServingSim's benchmark. It has no token times, so there are no spans to compare with."""
    lines = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    clock_offset = min(line["queued_ts"] - line["arrival_time"] for line in lines)
    calls, truths = [], {}
    for line in lines:
        name, ttft = line["request_id"], line["first_token_ts"] - line["arrival_time"] - clock_offset
        call = TracedCall(name, name, round(line["arrival_time"] * 1e6), _names.OK, source=_names.UNKNOWN)
        call.ttft = call.unsplit = ttft
        call.decode = line["last_token_ts"] - line["first_token_ts"]
        call.input_tokens, call.output_tokens = line["input_toks"], line["output_toks"]
        calls.append(call)
        truths[name] = SimpleNamespace(ttft=ttft, prefill=line["first_token_ts"] - line["scheduled_ts"])
    return Traced(calls, [], truths)


def score_published(folder):
    fitted = published_run(folder).fit()
    of_ttft, of_prefill = fitted.errors()
    print(f"{folder.name}: {of_ttft:.1%} of TTFT, {of_prefill:.0%} of the engine's own figure for prefill")
    for fit in filter(None, (engine.fit for engine in fitted.fleet.engines)):
        found = {name: value for name, value in vars(fit.settings).items() if value}
        print(
            f"  The run is off by {fit.error:.1%} in TTFT and {fit.decode_error:.1%} in decode, with {found}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--llmservingsim", type=Path, help="its bench/examples, with a folder for each run")
    arguments = parser.parse_args()
    folders = arguments.folders or [recordings.RECORDINGS / "rig", recordings.RECORDINGS / "gpu"]
    print(f"{'Recording':28}{'Workers':>8}{'Spans':>8}{'Report':>8}{'Target':>8}{'Of prefill':>12}")
    met = [
        score(f"{folder.name}/{name}", str(path), workers, target)
        for folder in folders
        for name, workers, target in ROWS
        if (path := folder / f"{name}.jsonl.gz").exists()
    ]
    if not arguments.folders:
        met += [score(name, name, workers) for name in recordings.names() for workers in (1, 8)]
        for name in UNNAMED_REPLICAS:
            fitted = traced(name, workers=8).fit()
            engines, misplaced = len(fitted.fleet.engines), fitted.misplaced_share()
            print(f"{name}: {engines} found, {misplaced:.0%} of pairs misplaced, {fitted.error():.0%} off")
    if arguments.llmservingsim:
        for path in sorted(arguments.llmservingsim.glob("*/requests.jsonl")):
            score_published(path.parent)
    sys.exit(not met or not all(met))


if __name__ == "__main__":
    main()
