"""Ask `whatif` for the best changes on a real vLLM, make them, and compare each outcome with its prediction.

    make worked-case

It measures the engine's speed, and replays bursty traffic of three tenants sized to that. Of the ranked
changes it tries the best limit on a tenant, and the best engine flag after a restart. It exits 1 unless the
report names the right tenant, and the change that was ranked first helps and is within 10% of the best.
"""

import argparse
import csv
import json
import random
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import mean

from benchmarks.rig.servers import replica
from tests.e2e import engines

from .whatif import FLAGS, MAX_SHORTFALL

CHATTY, NOISY = ("acme", "initech"), "globex"
SECONDS, BURST_SECONDS = 65, 6.5  # to aim at: three replays and two starts then take about six minutes
DOCUMENT_TOKENS = (900, 1400)
BURSTS_A_PERIOD = 3  # from one burst to the next, in the time that one takes to prefill
CHATS_A_PERIOD = 8  # of each tenant
SLO_BURSTS = 0.25  # the TTFT target, in that time too
MIN_GAIN = 1.5  # in the TTFT p95 of each chatty tenant


@contextmanager
def rig(*flags):
    with replica("8b", *flags) as server:
        yield server.url


@contextmanager
def simulated(*flags):
    command = [sys.executable, "-m", "otel_prefilltap", "simulate", "--port", "0", "--slots", "256", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1].removesuffix("/v1")
        finally:
            process.terminate()


ENGINES = {"vllm": engines.vllm, "rig": rig, "simulated": simulated}


def write_workload(path, tokens_per_second, seed):
    """Two tenants chat, and the third sends a few long documents at once. Returns a burst's prefill time.

    Every time is a multiple of that, so a faster engine is as crowded as a slow one.
    """
    burst_size = min(max(round(tokens_per_second * BURST_SECONDS / mean(DOCUMENT_TOKENS)), 2), 4)
    burst = burst_size * mean(DOCUMENT_TOKENS) / tokens_per_second
    period = BURSTS_A_PERIOD * burst
    rng, rows = random.Random(seed), []
    for number in range(min(max(round(SECONDS / period), 3), 20)):
        for tenant in CHATTY:
            for slot in range(CHATS_A_PERIOD):  # one in each slot, so that every burst meets some
                at = (number + (slot + rng.random()) / CHATS_A_PERIOD) * period
                rows.append((at, rng.randint(45, 100), rng.randint(10, 30), tenant))
        start = (number + rng.uniform(0.1, 0.4)) * period
        for _ in range(burst_size):
            at = start + rng.uniform(0, 0.02) * burst
            rows.append((at, rng.randint(*DOCUMENT_TOKENS), rng.randint(5, 15), NOISY))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", "input_tokens", "output_tokens", "tenant"])
        writer.writerows((round(at, 4), *rest) for at, *rest in sorted(rows))
    return burst


class Case:
    def __init__(self, folder):
        self.folder, self.slo = folder, ()

    def show(self, *arguments):
        print(f"\n$ prefilltap {shlex.join(arguments)}", flush=True)
        self._run(*arguments)

    def json(self, *arguments):
        return json.loads(self._run(*arguments, "--json", stdout=subprocess.PIPE))

    def replay(self, url, output, *options):
        arguments = ("replay", "workload.csv", "--base-url", f"{url}/v1", "--output", output, *options)
        print(f"\n$ prefilltap {shlex.join(arguments)}", flush=True)
        result = self.json(*arguments, *self.slo)
        print(f"{result['succeeded']} of {result['planned']} calls succeeded in {result['seconds']:.0f}s.")
        return result["report"]

    def _run(self, *arguments, **options):
        command = [sys.executable, "-m", "otel_prefilltap", *arguments]
        if (done := subprocess.run(command, cwd=self.folder, **options)).returncode:
            sys.exit(f"prefilltap {arguments[0]} failed.")
        return done.stdout


def announce(change):
    print(f"\n{change['description']}.\nPredicted: {change['effect']}.", flush=True)


def print_outcome(change, report):
    """Return the share of calls that met the SLO, and the chatty tenants' smallest gain in TTFT p95."""
    print("\n| Tenant | Figure | Before | Predicted | Measured |\n|---|---|--:|--:|--:|")
    outcome, errors, gains = {group["tenant"]: group for group in report["groups"]}, [], []
    for group in change["groups"]:
        for name, percentile in (("ttft", "p50"), ("ttft", "p95"), ("tpot", "p50"), ("tpot", "p95")):
            cases = (group["now"], group["predicted"], outcome[group["tenant"]])
            before, predicted, after = (each[name][percentile] for each in cases)
            print(
                f"| {group['tenant']} | {name} {percentile} | {before:.3f} | {predicted:.3f} | {after:.3f} |"
            )
            errors.append(abs(predicted / after - 1))
            if group["tenant"] in CHATTY and (name, percentile) == ("ttft", "p95"):
                gains.append(before / after)
    share = report["overall"]["slo"]["all"]["share"]
    print(
        f"\nThe prediction's mean error is {mean(errors):.1%}. {share:.0%} of calls met the SLO, "
        f"where {change['slo_met']['predicted']:.0%} were predicted to."
    )
    return share, min(gains)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(".cache/worked-case"), help="for the files")
    parser.add_argument("--seed", type=int, default=1, help="of the workload")
    parser.add_argument("--engine", choices=ENGINES, default="vllm", help="the others run no model")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    case, start, outcomes = Case(options.folder), ENGINES[options.engine], {}

    print(f"Starting {options.engine} with its default scheduler settings.", flush=True)
    with start() as url:
        length = round(mean(DOCUMENT_TOKENS))
        sizes = ("--input-length", str(length), "--max-tokens", "2", "--samples", "3")
        probed = case.json("probe", "--base-url", url, *sizes)
        speed = length / probed["percentiles_ms"]["ttft"]["p50"] * 1000
        burst = write_workload(options.folder / "workload.csv", speed, options.seed)
        case.slo = ("--ttft-slo", f"{SLO_BURSTS * burst * 1000:.0f}ms")
        print(f"It prefills {speed:,.0f} tokens a second, so a burst takes it {burst:.1f}s.")
        before = case.replay(url, "before.jsonl")
        case.show("report", "before.jsonl", *case.slo)
        case.show("whatif", "before.jsonl", *case.slo)
        ranked = case.json("whatif", "before.jsonl", *case.slo)["best_changes"]
        if limit := next((each for each in ranked if "limits" in each["change"]), None):
            announce(limit)
            [(tenant, calls)] = limit["change"]["limits"].items()
            limited = case.replay(url, "limited.jsonl", "--limit", f"{tenant}={calls}")
            outcomes[ranked.index(limit)] = print_outcome(limit, limited)

    if setting := next((each for each in ranked if each["change"].keys() <= FLAGS.keys()), None):
        [(name, value)] = setting["change"].items()
        announce(setting)
        print(f"\nRestarting {options.engine} with {FLAGS[name]} {value}.", flush=True)
        with start(FLAGS[name], str(value)) as url:
            outcomes[ranked.index(setting)] = print_outcome(setting, case.replay(url, "after.jsonl"))
        case.show("report", "after.jsonl", "--compare", "before.jsonl", "--html", "report.html", *case.slo)

    print(f"\nTimes are in seconds. The workload and the traces are in {options.folder}.")
    if [each["about"][0] for each in before["findings"] if each["kind"] == "noisy_tenant"] != [NOISY]:
        sys.exit(f"The report does not name {NOISY}, and only it, as noisy.")
    if not outcomes:
        sys.exit("whatif ranked no limit and no flag.")
    share, gain = outcomes[min(outcomes)]
    shortfall = 1 - share / max(each for each, _ in outcomes.values())
    verdict = (
        f"Change {min(outcomes) + 1}, the highest tried, cut the chatty tenants' TTFT p95 by "
        f"{gain:.1f}x or more, and is {shortfall:.0%} short of the best."
    )
    if gain < MIN_GAIN or shortfall > MAX_SHORTFALL:
        sys.exit(verdict)
    print(verdict)


if __name__ == "__main__":
    main()
