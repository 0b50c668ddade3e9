"""Time `prefilltap report` on generated traces: python benchmarks/report.py [CALLS...] [--keep FOLDER]

The traffic is the hard case for blame: 500 tenants on one server with 64 slots, close to saturation, with
bursts of long prompts and stalls. Each call has five spans, and its parent as many attributes as a real one.
Exits with an error if a target is missed.
"""

import argparse
import heapq
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from otel_prefilltap import _names as names

TENANTS, SLOTS, CALLS_PER_SECOND, CALLS_PER_LINE = 500, 64, 24, 64
TARGET_SECONDS = {1_000: 1.5, 100_000: 6, 1_000_000: 30}
TARGET_MEGABYTES = 2000


def attributes(values):
    kinds = {str: "stringValue", float: "doubleValue", bool: "boolValue", int: "intValue"}
    return [
        {"key": key, "value": {kinds[type(value)]: str(value) if type(value) is int else value}}
        for key, value in values.items()
    ]


def call_spans(rng, number, tenant, start_s, phases, input_tokens, output_tokens):
    shared = {names.TENANT: tenant, names.REQUEST_MODEL: "llama-3.1-8b"}
    ttft = sum(phases.values()) - phases[names.DECODE]
    per_token = phases[names.DECODE] / (output_tokens - 1)
    stall_s = phases[names.DECODE] / 4 if rng.random() < 0.1 else 0
    values = {
        **shared,
        **{names.DURATION[phase]: seconds for phase, seconds in phases.items()},
        **{names.REPORTED + phase: phases[phase] for phase in (names.QUEUE, names.PREFILL, names.DECODE)},
        **({names.STALL_COUNT: 1, names.STALL_DURATION: stall_s} if stall_s else {}),
        names.OPERATION: "chat", names.PROVIDER: "openai", names.ENGINE: "vllm", names.OUTCOME: "ok",
        names.SERVER_ADDRESS: "vllm.internal", names.SERVER_PORT: 8000, names.STATUS_CODE: 200,
        names.REQUEST_STREAM: True, names.REQUEST_MAX_TOKENS: 256, names.REQUEST_BYTES: input_tokens * 4,
        names.RESPONSE_ID: f"chatcmpl-{number:032x}", names.RESPONSE_MODEL: "llama-3.1-8b",
        names.FINISH_REASONS: "stop", names.SOURCE: "server", names.RTT: phases[names.NETWORK],
        names.INPUT_TOKENS: input_tokens, names.OUTPUT_TOKENS: output_tokens, names.CACHED_TOKENS: 16,
        names.TTFT: ttft, names.TIME_TO_FIRST_CHUNK: ttft, names.TPOT: per_token,
        names.CHUNK_INTERVAL: per_token, names.CHUNKS: output_tokens, names.LONGEST_GAP: per_token * 2,
        names.SEQUENCE_ID: "5f1c9a7e03b2d846", names.SEQUENCE_NUMBER: number + 1,
    }  # fmt: skip
    trace_id = f"{rng.getrandbits(128):032x}"

    def span(name, seconds, values, **more):
        return {
            "traceId": trace_id, "spanId": f"{rng.getrandbits(64):016x}", "name": name, "kind": 1,
            "startTimeUnixNano": str(round(start_s * 1e9)),
            "endTimeUnixNano": str(round((start_s + seconds) * 1e9)),
            "attributes": attributes(values), "status": {}, **more,
        }  # fmt: skip

    spans = [span("chat llama-3.1-8b", sum(phases.values()), values)]
    for phase, seconds in phases.items():
        spans.append(span(phase, seconds, shared, parentSpanId=spans[0]["spanId"]))
        start_s += seconds
    if stall_s:
        event = {"name": names.STALL_EVENT, "timeUnixNano": str(round((start_s - 2 * stall_s) * 1e9))}
        spans[-1]["events"] = [{**event, "attributes": attributes({names.STALL_DURATION: stall_s})}]
    return spans


def write_traces(path, call_count):
    rng, now_s, free_at_s, spans = random.Random(0), 1.78e9, [0.0] * SLOTS, []
    resource = {"attributes": attributes({"service.name": "chat"})}
    with open(path, "wb") as file:
        for number in range(call_count):
            in_burst = number % 1000 in range(300, 380)
            now_s += rng.expovariate(CALLS_PER_SECOND * (20 if in_burst else 1))
            tenant = "bulk" if in_burst else f"tenant-{rng.randrange(TENANTS - 1):03}"
            input_tokens = round(rng.lognormvariate(9.5 if in_burst else 6, 0.6))
            output_tokens = rng.randint(20, 160)
            network = rng.uniform(0.001, 0.003)
            phases = {
                names.NETWORK: network,
                names.QUEUE: max(free_at_s[0] - now_s - network, 0) + rng.uniform(0, 0.01),
                names.PREFILL: input_tokens * 2e-4,
                names.DECODE: output_tokens * 0.02,
            }
            heapq.heapreplace(free_at_s, now_s + sum(phases.values()))
            spans += call_spans(rng, number, tenant, now_s, phases, input_tokens, output_tokens)
            if (number + 1) % CALLS_PER_LINE == 0 or number + 1 == call_count:
                line = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": spans}]}]}
                file.write(msgspec.json.encode(line) + b"\n")
                spans = []


def measure(path):
    """The report, and the wall seconds and peak megabytes of the whole command, its workers included."""
    command = [sys.executable, "-m", "otel_prefilltap", "report", path, "--json", "--ttft-slo", "chat"]
    with tempfile.TemporaryFile() as output:
        started_s, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children()]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
            time.sleep(min(0.01 + (time.perf_counter() - started_s) / 100, 0.1))
        seconds = time.perf_counter() - started_s
        output.seek(0)
        return json.load(output), seconds, peak_bytes / 1e6


def main(call_counts, folder):
    print("     calls   file MB   seconds   peak MB")
    missed = []
    for call_count in call_counts:
        path = Path(folder, f"traces-{call_count}.jsonl")
        if not path.exists():
            write_traces(path, call_count)
        report, seconds, megabytes = measure(path)
        print(
            f"{call_count:10,}{path.stat().st_size / 1e6:10,.0f}{seconds:10.2f}{megabytes:10,.0f}", flush=True
        )
        assert report["requests"] == call_count and report["blame"]
        if seconds > TARGET_SECONDS.get(call_count, seconds) or megabytes > TARGET_MEGABYTES:
            missed.append(call_count)
    if missed:
        sys.exit(f"Targets missed for {missed} calls.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=int, nargs="*", default=[1_000, 100_000, 1_000_000])
    parser.add_argument("--keep", metavar="FOLDER", help="leave the traces here, and reuse any that are")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(options.calls, options.keep or temporary)
