"""Added CPU per call, beside other instrumentors (`peers`) or in our less usual cases (`cases`).

The goal, on either export, is at most 0.20 of the cheapest peer's when paced.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from urllib.request import urlopen

from . import footprint

ROOT = Path(__file__).resolve().parents[2]
PEERS = {
    "genai_openai": "opentelemetry-instrumentation-genai-openai",
    "openllmetry": "opentelemetry-instrumentation-openai",
    "openinference": "openinference-instrumentation-openai",
    "logfire": "logfire",
}
OURS = ("ours", "ours_on_app_provider")
EARLIER = "afae6f4"  # release 0.2.0; no size may cost more than it did then
# Each has a job and its rounds.
COMPARISONS = {
    "paced": ({"chunks": 256, "gap_ms": 8, "at_once": 16, "calls": 16}, 41),
    # No other call shares what we spend by the second: the heartbeat, and an export.
    "alone": ({"chunks": 64, "gap_ms": 15, "calls": 2}, 21),
    "16": ({"chunks": 16, "calls": 100}, 21),
    "256": ({"chunks": 256, "calls": 40}, 15),
    "2048": ({"chunks": 2048, "calls": 5}, 15),
    "100KB": ({"chunks": 256, "calls": 20, "prompt_bytes": 100_000, "turns": 25}, 15),
    "unstreamed": ({"chunks": 16, "calls": 100, "reply": "whole", "sdk": True}, 15),
}
SCREENING_SHARE = 0.2  # of the rounds; after them, only the cheapest peer goes on
USUAL = {"chunks": 256, "calls": 20}
CASE_ROUNDS = 9
CASES = {
    "sync (as above)": ("ours", USUAL),
    "async": ("ours", {**USUAL, "at_once": 1}),
    "1,000 streams at once, 16 chunks": (
        "ours",
        {"chunks": 16, "calls": 1000, "at_once": 1000, "gap_ms": 50},
    ),
    "not sampled": ("ours_unsampled", USUAL),
    "metrics on": ("ours_with_metrics", USUAL),
    "to a file": ("ours_to_file", USUAL),
    "1 MB prompt, 16 chunks": ("ours", {"chunks": 16, "calls": 20, "prompt_bytes": 10**6}),
    "20 MB image, 16 chunks": ("ours", {"chunks": 16, "calls": 3, "image_bytes": 2 * 10**7}),
    "7 MB reply, not streamed": ("ours", {"chunks": 100_000, "calls": 10, "reply": "whole"}),
    **{
        f"{reply} API": ("ours", {**USUAL, "calls": 20, "reply": reply})
        for reply in ("responses", "messages", "gemini", "ollama", "llamacpp", "tgi", "sglang")
    },
}


def environment(name):
    """The interpreter of a contender's own environment. All have the same openai release."""
    if name.startswith("earlier") and not (folder := ROOT / ".cache" / EARLIER).exists():
        subprocess.run(["git", "archive", f"--prefix={EARLIER}/", "-o", f"{folder}.tar", EARLIER], check=True)
        shutil.unpack_archive(f"{folder}.tar", folder.parent)
    if name not in PEERS:
        return sys.executable
    folder = ROOT / ".cache" / "peers" / name
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        shared = [
            f"openai=={version('openai')}",
            "httpx",
            "opentelemetry-sdk",
            "opentelemetry-exporter-otlp-proto-http",
        ]
        subprocess.run([folder / "bin/pip", "install", "--quiet", PEERS[name], *shared], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


@contextmanager
def running(python, module, *args):
    command = [python, "-m", f"{__package__}.{module}", *args]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def cpu_per_call(worker, job, is_on):
    print(json.dumps([job, is_on]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def paired_difference(worker, job, on_first):
    seconds = {is_on: cpu_per_call(worker, job, is_on) for is_on in (on_first, not on_first)}
    return seconds[True] - seconds[False], seconds[False]


def check_switch(url, name, worker, job):
    """A figure means nothing unless each call is exported when on, and none when off. Also the warm-up."""
    counts = []
    for is_on in (True, False):
        urlopen(f"{url}/spans").close()
        cpu_per_call(worker, job, is_on)
        with urlopen(f"{url}/spans") as reply:
            counts.append(json.load(reply))
    if counts[1] or (counts[0] < job["calls"] and name not in ("ours_unsampled", "ours_to_file")):
        sys.exit(f"{name} exported {counts[0]} spans when on, and {counts[1]} when off")


def measure(url, names, job, rounds):
    """Microseconds for each: the median paired difference, its standard error, and the untraced call."""
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(running(environment(name), "worker", name, url)) for name in names
        }
        for name, worker in workers.items():
            check_switch(url, name, worker, {**job, "gap_ms": 0})
        pairs = {name: [] for name in names}
        for number in range(rounds):
            if number == max(2, round(rounds * SCREENING_SHARE)):
                peers = sorted(PEERS.keys() & names, key=lambda name: sum(added for added, _ in pairs[name]))
                workers = {name: worker for name, worker in workers.items() if name not in peers[1:]}
            for name, worker in workers.items():
                pairs[name].append(paired_difference(worker, job, number % 2 == 0))
    return {name: summarise(*zip(*pairs[name], strict=True)) for name in names}


def summarise(added, bare):
    low, median, high = statistics.quantiles(added, n=4, method="inclusive")
    return median * 1e6, 0.93e6 * (high - low) / len(added) ** 0.5, statistics.median(bare) * 1e6


def compare(url, options):
    peers = options.only or list(PEERS)
    for title in options.streams:
        job, rounds = COMPARISONS[title]
        results = measure(
            url, [*OURS, "earlier", "earlier_on_app_provider", *peers], job, options.rounds or rounds
        )
        cheapest = min(results[name][0] for name in peers)
        print(f"\n{title} {job}: added CPU per call; over the cheapest peer's")
        for name, (added, error, bare) in results.items():
            figures = f"{added:9,.0f} ± {error:<5,.0f}µs {added / cheapest:6.2f}   untraced {bare:,.0f} µs"
            print(f"  {name:25}{figures}", flush=True)


def cases(url, options):
    for title, (name, job) in CASES.items():
        if not options.only or any(word in title for word in options.only):
            rounds = options.rounds or (2 if job["calls"] >= 1000 else CASE_ROUNDS)
            added, error, bare = measure(url, [name], job, rounds)[name]
            print(f"{title:36}{added:8,.0f} ± {error:<5,.0f}µs on {bare:,.0f} µs untraced", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("what", choices=["peers", "cases", "footprint"], nargs="?", default="peers")
    parser.add_argument("--rounds", type=int, help="in place of each measurement's own number")
    parser.add_argument("--streams", nargs="+", choices=COMPARISONS, default=COMPARISONS)
    parser.add_argument("--only", nargs="+", help="peers by name, or words in the titles of cases")
    options = parser.parse_args()
    with running(sys.executable, "server") as server:
        url = server.stdout.readline().strip()
        {"peers": compare, "cases": cases, "footprint": footprint.main}[options.what](url, options)


main()
