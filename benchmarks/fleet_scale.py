"""Time the report's fit of engines, and measure the memory that it adds, on a recording played over and over.

python -m benchmarks.fleet_scale [--calls N] [--recording NAME] [--servers N] [--hosts N] [--tenants N]
"""

import argparse
import resource
import time
from itertools import count

from msgspec.structs import replace

from otel_prefilltap import _names
from otel_prefilltap._analysis.engines.fleet import find_engines
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._analysis.store import Store
from otel_prefilltap._traces.database import temporary
from tests.analysis.engines.traced import traced

ROUND_US = 71_000_000  # a recording, and time for its last calls to end
DURATIONS = ("queue", "prefill", "unsplit", "decode", "ttft", "longest_gap")


def records(arguments):
    """Each server plays the recording at a speed of its own, or they would seem to be one engine."""
    run, left = traced(arguments.recording, workers=8), arguments.calls
    origin_us = min(call.start_us for call in run.calls)
    for turn in count():
        lap, server = divmod(turn, arguments.servers)
        slower = 1 + server * 0.618 % 1

        def moved(record, lap=lap, slower=slower, turn=turn):
            start_us = origin_us + round((record.start_us - origin_us + lap * ROUND_US) * slower)
            return {"trace_id": f"{record.trace_id}{turn}", "start_us": start_us}

        for number, call in enumerate(run.calls[:left]):
            yield replace(
                call,
                **moved(call),
                **{name: getattr(call, name) * slower for name in DURATIONS},
                port=server,
                host=f"host-{(turn + number) % arguments.hosts}",
                tenant=f"{call.tenant}-{turn % max(arguments.tenants // 4, 1)}",
            )
        for stall in run.stalls:
            yield replace(stall, **moved(stall), seconds=stall.seconds * slower)
        left -= len(run.calls)
        if left <= 0:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recording", default="rig/bursts")
    for name, default in {"calls": 1000, "servers": 1, "hosts": 1, "tenants": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    with temporary(Store) as store:
        store.fill(records(arguments), Options())
        peak_kb, started, cpu = resource.getrusage(0).ru_maxrss, time.perf_counter(), time.process_time()
        fleet = find_engines(store, lambda route: route["call_count"])
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
        split = store.value("SELECT avg((source = $model)::INT) FROM served", model=_names.FROM_MODEL)
        print(
            f"{seconds:.2f} s ({cpu:.2f} s of CPU); "
            f"peak memory {peak_kb // 1024} MB before, {resource.getrusage(0).ru_maxrss // 1024} MB after; "
            f"{sum(bool(engine.fit) for engine in fleet.engines)} of {len(fleet.engines)} engines fitted; "
            f"{split:.0%} of the calls split"
        )


if __name__ == "__main__":
    main()
