"""Score `prefilltap whatif` against reruns of the same workload after each change.

    make bench-whatif

For each engine profile of the rig it fits on one run, traced by four workers with no server timing. The error
is the mean relative error of all tenants' p50 and p95, of TTFT and of time per token. Where there is a range,
it counts the percentiles that the rerun has inside it. It then reruns the change that the search ranks first,
and checks that no other does better. Runs that the folder lacks are recorded first, in about 80 s each, for
which the machine must be quiet. It exits 1 if a target is missed.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.rig.recorder import record
from benchmarks.rig.runs import CHANGES, HELD_OUT, LOW_PRIORITY, PRIORITY_FLAGS, RUNS
from otel_prefilltap._analysis.whatif.change import FLAGS
from tests.support import floods, recordings, traces
from tests.support.predictions import error, measured, percentiles

# For each engine, the most that the mean error and any one may be.
MAX_ERRORS = {"vllm": (0.08, 0.15), "sglang": (0.06, 0.12), "dynamo": (0.12, 0.12)}
MAX_FLOOD_ERROR, MIN_INSIDE_RANGE, MAX_SHORTFALL = 0.1, 0.9, 0.1
FLOOD_LIMIT = 10  # calls a second, at the proxy of the `-limited` runs
TIMED_CALLS, MAX_SECONDS = 10_000, 10
TTFT_SLO = 0.5  # whatif's default
inside_range = []  # for each percentile that had a range, in all the runs so far
VTC = Path(__file__).resolve().parents[2] / "shared/gpu/vtc"


def prefilltap(command, path, *options):
    arguments = [sys.executable, "-m", "otel_prefilltap", command, str(path), *options, "--json"]
    return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE).stdout)


def whatif(path, *options):
    return prefilltap("whatif", path, *options)


def settings_of(answer):
    found = answer["deployment"]["replicas"][0]
    return {name: value for name, value in found.items() if value and name != "step_cost"}


def count_inside(answer, calls):
    inside = [
        group["range"]["low"][name][at] <= true <= group["range"]["high"][name][at]
        for group, name, at, true in percentiles(answer, calls)
        if group["range"]
    ]
    inside_range.extend(inside)
    return f"{sum(inside)} of {len(inside)} in range" if inside else ""


def slo_met(calls):
    return np.mean([ttft <= TTFT_SLO for _, ttft, _ in calls])


def rerun(folder, name, run):
    """The run's recording. With no `run`, None if the folder lacks it."""
    path = folder / f"{name}.jsonl.gz"
    if not path.exists() and run:
        print(f"Recording {name}.", flush=True)
        calls, _ = record(run)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress("".join(f"{json.dumps(call)}\n" for call in calls).encode()))
    return recordings.load(path) if path.exists() else None


def changed(run, change):
    """The rig's run for one of whatif's changes."""
    settings = ("slots", "token_budget", "chunk_cap", "mixed_chunk")
    flags = " ".join(
        FLAGS[name][run.engine].format(change[name]) for name in settings if name in change
    ).split()
    flags += ["--prefill-workers", str(change["prefill_workers"])] if "prefill_workers" in change else []
    flags += PRIORITY_FLAGS[run.engine] if "low_priority" in change else []
    return replace(
        run,
        flags=tuple(flags),
        paces=run.paces * change.get("replicas", 1),
        limits=change.get("limits", {}),
        priorities=dict.fromkeys(change.get("low_priority", ()), LOW_PRIORITY.get(run.engine)),
    )


def score_profile(profile, folder, path, *, may_record, seed):
    """Print its rows, and return whether it met the targets."""
    run = RUNS[f"{profile}/bursts"]
    engine, run = run.engine, replace(run, seed=seed or run.seed) if may_record and profile != "gpu" else None
    if not (base := rerun(folder, f"{profile}/bursts", run)):
        return True
    recordings.trace(base, path, workers=4)
    if "refused" in (searched := whatif(path)):
        print(f"\n{profile}: {searched['refused']}")
        return False
    found = settings_of(searched)
    print(
        f"\n{profile}: {len(base)} calls, unchanged {error(searched, measured(base)):.1%} off, found {found}"
    )
    verdict = prefilltap("report", path, "--ttft-slo", f"{TTFT_SLO}s")["findings"][0]
    print(f"  Verdict: {verdict['headline']}")
    print(f"  {'change':<28}{'error':>7}   SLO met: predicted, measured")
    errors, shares = [], {}

    def compare(name, answer, calls):
        shares[name] = answer["slo_met"]["predicted"], slo_met(measured(calls))
        off = error(answer, measured(calls))
        inside = count_inside(answer, measured(calls))
        print(f"  {name:<28}{off:>7.1%}   {shares[name][0]:.0%}, {shares[name][1]:<4.0%}  {inside}")
        return off

    for name, (options, _) in CHANGES[engine].items():
        if calls := rerun(
            folder, f"{profile}/{name}", run and replace(RUNS[f"{profile}/{name}"], seed=run.seed)
        ):
            errors.append(compare(name, whatif(path, *options), calls))
    shares.pop("without-globex", None)  # sending a tenant away is no remedy
    first, among = max(shares, key=lambda name: shares[name][0]), "these changes"
    best = next(each for each in searched["best_changes"] if "fair" not in each["change"])  # no engine can
    name = "-".join(re.findall(r"\w+", str(best["change"])))
    if calls := rerun(folder, f"{profile}/{name}", run and changed(run, best["change"])):
        first, among = name, "the search"
        compare(name, best, calls)
    shortfall = 1 - shares[first][1] / max(share for _, share in shares.values())
    print(f"  Mean error {np.mean(errors):.1%} over {len(errors)} changes, worst {max(errors):.1%}.")
    print(f"  Ranked first of {among}: {first}, measured {shortfall:.1%} short of the best.")
    max_mean, max_error = MAX_ERRORS[engine]
    met = np.mean(errors) <= max_mean and max(errors) <= max_error and shortfall <= MAX_SHORTFALL
    met &= (verdict["kind"], verdict["about"][0]) == ("noisy_tenant", "globex")
    return met or profile not in HELD_OUT


def score_floods(path):
    """Fit on a real GPU's run, and predict its pair: without the flooder, or its refused calls."""
    pairs = {
        f"{run}-limited": (run, "excess") for run in ("a100-sglang", "a100-vllm", "a100-vllm-overloaded")
    }
    errors = []
    print()
    for name, (run, without) in (pairs | {"70b-vllm-alone": ("70b-vllm-limited", "flooder")}).items():
        path.write_text(traces.lines(floods.flood(run, limit=FLOOD_LIMIT * (without == "excess"))))
        if "refused" in (answer := whatif(path, "--without", without)):
            print(f"{name}: {answer['refused']}")
            errors.append(1.0)
            continue
        calls = [
            (
                row["tenant"],
                ttft,
                (float(row["total_latency_ms"]) / 1e3 - ttft) / (int(row["tokens_out"]) - 1),
            )
            for row in floods.flood_rows(name)
            if (ttft := float(row["ttft_ms"]) / 1e3) > 0 and not row["error"] and int(row["tokens_out"]) > 1
        ]
        errors.append(error(answer, calls))
        print(f"{name:30}{errors[-1]:7.1%}  {count_inside(answer, calls):20}{settings_of(answer)}")
    print(f"Mean error on the floods: {np.mean(errors):.1%}")
    return np.mean(errors) <= MAX_FLOOD_ERROR


def score_fair(workload, path):
    """Fit on a real GPU's run under first come, first served, and predict its run under fair queueing."""

    def load(policy):
        return json.loads(gzip.decompress((VTC / f"{workload}-{policy}.json.gz").read_bytes()))["result"][
            "responses"
        ]

    def spans(each):
        wait, tokens = each["first_token_latency"], each["output_len"]
        sizes = {"gen_ai.usage.input_tokens": each["prompt_len"], "gen_ai.usage.output_tokens": tokens}
        phases = {"network": 0, "prefill": wait, "decode": each["request_latency"] - wait}
        return traces.call(
            each["adapter_dir"], each["req_time"], source="unknown", attributes=sizes, **phases
        )

    path.write_text(traces.lines(list(map(spans, load("FCFS")))))
    if "refused" in (answer := whatif(path, "--fair")):
        print(f"\n{workload}: {answer['refused']}")
        return
    calls = [
        (
            each["adapter_dir"],
            wait := each["first_token_latency"],
            (each["request_latency"] - wait) / (each["output_len"] - 1),
        )
        for each in load("VTC")
    ]
    print(f"\n--fair on {workload}: error {error(answer, calls):.1%}. TTFT p50 now, predicted and measured:")
    for group in answer["groups"]:
        truth = np.median([ttft for tenant, ttft, _ in calls if tenant == group["tenant"]])
        ends = " to ".join(f"{end['ttft']['p50']:.1f}" for end in (group["range"] or {}).values())
        now, predicted = (group[when]["ttft"]["p50"] for when in ("now", "predicted"))
        print(f"  {group['tenant']}: {now:.1f} s, {predicted:.1f} s{ends and f' ({ends})'}, {truth:.1f} s")


def time_large(path):
    """One recording again and again, each time after the last has ended."""
    once = recordings.load("rig/bursts")
    length = max(call["sent"] + call["chunks"][-1][0] for call in once)
    calls = [
        call | {"sent": call["sent"] + turn * length}
        for turn in range(TIMED_CALLS // len(once) + 1)
        for call in once
    ]
    recordings.trace(calls[:TIMED_CALLS], path, workers=4)
    seconds = []
    for what, options in (("A prediction", ["--limit", "globex=2"]), ("A search", [])):
        began_at, cpu_before = time.perf_counter(), sum(os.times()[2:4])
        assert whatif(path, *options)["groups"]
        seconds.append(time.perf_counter() - began_at)
        cpu = sum(os.times()[2:4]) - cpu_before
        print(f"{what} for {TIMED_CALLS:,} calls took {seconds[-1]:.1f} s, and {cpu:.1f} s of CPU.")
    return max(seconds) < MAX_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(".cache/recordings"))
    parser.add_argument("--no-record", action="store_true", help="score only the runs that the folder holds")
    parser.add_argument("--seed", type=int, help="record other workloads; give them a folder of their own")
    parser.add_argument(
        "--only", nargs="+", default=[*HELD_OUT, "gpu", "floods", "fair", "time"], metavar="PART"
    )
    options, passed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "traces.jsonl")
        for part in options.only:
            if part == "time":
                passed.append(time_large(path))
            elif part == "floods":
                passed.append(not floods.FLOODS.is_dir() or score_floods(path))
            elif part != "fair":
                passed.append(
                    score_profile(
                        part, options.folder, path, may_record=not options.no_record, seed=options.seed
                    )
                )
            elif VTC.is_dir():
                for workload in ("proportional", "on_off_less"):
                    score_fair(workload, path)
    if inside_range:
        print(f"\nInside their range: {np.mean(inside_range):.0%} of {len(inside_range)} percentiles.")
        passed.append(np.mean(inside_range) >= MIN_INSIDE_RANGE)
    sys.exit(0 if all(passed) else "A target was missed.")


if __name__ == "__main__":
    main()
