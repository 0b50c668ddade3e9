"""Replay recordings through `instrument()` on loopback, and score our prefill against the engine's own.

python -m benchmarks.accuracy [--speed 4 ...] [RECORDING ...]
"""

import argparse
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_prefilltap import _names, instrument, uninstrument
from tests.phases.estimator.replay import first_token_index
from tests.support import recordings

REPLAYS_AT_ONCE = 100  # at the recorded speed
STAGGER_SECONDS = 15  # likewise

# Column: its target, and the ways to replay a recording's calls for it. The worst of them counts.
CASES = {
    "Usage": (0.05, [lambda calls: map(recordings.without_timings, calls)]),
    "No usage": (0.10, [lambda calls: map(recordings.without_usage, map(recordings.without_timings, calls))]),
    "Every second call": (
        0.15,
        [
            lambda calls: map(recordings.without_timings, calls[0::2]),
            lambda calls: map(recordings.without_timings, calls[1::2]),
        ],
    ),
    "Timing left in": (0.01, [lambda calls: calls]),
}


def replay_error(name, case, variant, speed):
    # Replays that all set up at the same moment would delay each other's first calls.
    time.sleep(random.uniform(0, STAGGER_SECONDS / speed))
    calls = list(CASES[case][1][variant](recordings.load(name)))
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer(__name__)
    instrument(tracer_provider=provider)
    try:
        with recordings.replay_server(calls, speed=speed) as url:
            recordings.send_all(
                calls, url, speed=speed, around=lambda call: tracer.start_as_current_span(call["id"])
            )
    finally:
        uninstrument()

    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    ours = {names[s.parent.span_id]: s.attributes for s in spans if _names.OUTCOME in s.attributes}
    prefill = _names.DURATION[_names.PREFILL]
    wrong = sum(abs(ours[call["id"]][prefill] - call["truth"]["prefill"] / speed) for call in calls)
    return wrong / sum(ours[call["id"]][_names.TTFT] for call in calls)


def obvious_cut_error(name):
    """The error of calling everything from the headers to the first token prefill."""
    timed = [(call, call["chunks"][first_token_index(call)][0]) for call in recordings.load(name)]
    wrong = sum(abs(ttft - call["headers_at"] - call["truth"]["prefill"]) for call, ttft in timed)
    return wrong / sum(ttft for _, ttft in timed)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_table(names, speed):
    """Return whether every target was met."""
    met = True
    # Replays mostly sleep. Too many at once would delay each other's tokens.
    replays = len(names) * sum(len(variants) for _, variants in CASES.values())
    with ProcessPoolExecutor(min(replays, max(1, round(REPLAYS_AT_ONCE / speed)))) as pool:
        runs = {
            (name, case): [
                pool.submit(replay_error, name, case, variant, speed) for variant in range(len(variants))
            ]
            for name in names
            for case, (_, variants) in CASES.items()
        }
        print(f"\nPlayed at {speed:g}x\n")
        print_row("Recording", "Obvious cut", *CASES)
        print_row("---", *["---:"] * (len(CASES) + 1))
        for name in names:
            cells = []
            for case, (target, _) in CASES.items():
                error = max(run.result() for run in runs[name, case])
                met &= error <= target
                cells.append(f"{error:.1%}" + (" MISSED" if error > target else ""))
            print_row(Path(name).name.removesuffix(".jsonl.gz"), f"{obvious_cut_error(name):.0%}", *cells)
        print_row("Target", "", *(f"{target:.0%}" for target, _ in CASES.values()))
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", nargs="*", default=recordings.names(), help="names or .jsonl.gz paths")
    parser.add_argument(
        "--speed", type=float, action="append", help="how many times faster to play them (default: 1, then 4)"
    )
    options = parser.parse_args()
    speeds = options.speed or [1.0, 4.0]
    if not all(speed > 0 for speed in speeds):
        parser.error("--speed must be above 0")
    for name in options.recordings:
        if name not in recordings.names() and not (name.endswith(".gz") and Path(name).is_file()):
            parser.error(f"{name} is no .jsonl.gz file, nor one of: {', '.join(recordings.names())}")

    met = [print_table(options.recordings, speed) for speed in speeds]
    print(f"\nLoad {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores. Other work delays the tokens.")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
