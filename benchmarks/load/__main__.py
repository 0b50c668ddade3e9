"""Each load tool's cost and its error in TTFT on a scripted server, or their agreement on a real engine."""

import argparse
import asyncio
import statistics
import sys
from dataclasses import replace

from numpy import quantile

from tests.e2e import engines

from .server import MODEL, Script, Server
from .tools import OURS, TOOLS, Load, cpu_seconds, run

INPUT_TOKENS = 128
# The script, the streams, and the calls.
PACED = Script(ttft=0.05, gap=0.01, tokens=256), 64, 256
UNPACED = Script(ttft=0, gap=0, tokens=1024), 16, 256
CROWDED = Script(ttft=0.2, gap=0.04, tokens=64), 256, 1024
LEAST_SPEED_UP, MOST_DISAGREEMENT = 2.0, 0.05


async def chunks_per_cpu_second(name, script, concurrency, calls):
    """From the first call's arrival to the last one's end: starting up and reporting are not counted."""
    pids, marks = [], []

    def mark(is_time):
        if is_time:
            marks.append(cpu_seconds(pids[0]))

    server = Server(script, lambda: mark(server.started == 1), lambda: mark(server.ended == calls))
    async with server:
        await run(name, Load(server.url, MODEL, INPUT_TOKENS, script.tokens, concurrency, calls), pids.append)
    return calls * script.tokens / (marks[1] - marks[0])


async def ttft_errors(name, script, concurrency, calls):
    async with Server(script) as server:
        timed = await run(name, Load(server.url, MODEL, INPUT_TOKENS, script.tokens, concurrency, calls))
    return [abs(call.ttft - script.ttft) for call in timed], server.most_open


def judge(claim, holds):
    print(f"  {'met' if holds else 'MISSED'}: {claim}\n", flush=True)
    return holds


def scripted(options):
    held, peers = [], options.peers
    for title, case in (("a chunk every 10 ms", PACED), ("chunks as fast as they can be written", UNPACED)):
        print(f"Chunks per CPU second: {case[1]} streams, {title}")
        rates = {}
        for name in (OURS, *peers):
            rates[name] = asyncio.run(chunks_per_cpu_second(name, *case))
            print(f"  {name:12}{rates[name]:12,.0f}", flush=True)
        ratio = rates[OURS] / max(rates[name] for name in peers)
        held.append(
            judge(f"{ratio:.1f} times the better peer's (target {LEAST_SPEED_UP})", ratio >= LEAST_SPEED_UP)
        )

    print(f"Error in TTFT against the script, in ms: {CROWDED[1]} streams, a chunk every 40 ms")
    tails = {}
    for name in (OURS, *peers):
        errors, most_open = asyncio.run(ttft_errors(name, *CROWDED))
        tails[name] = quantile(errors, 0.99)
        spread = f"p50 {quantile(errors, 0.5) * 1000:8.1f}   p99 {tails[name] * 1000:8.1f}"
        print(f"  {name:12}{spread}   with up to {most_open} open", flush=True)
    held.append(judge("a p99 no larger than any peer's", tails[OURS] <= min(tails.values())))
    return all(held)


def agreement(options):
    """The tools take turns, so that a drift in the engine's speed falls on all alike."""
    timed = {name: [] for name in (*options.peers, OURS)}
    with getattr(engines, options.what)() as url:
        load = Load(url, engines.MODEL, INPUT_TOKENS, 24, options.concurrency, options.calls)
        asyncio.run(run(OURS, replace(load, calls=2 * load.concurrency)))  # warms the engine up
        for seed in range(options.rounds):
            for number, (name, calls) in enumerate(timed.items()):
                # A peer's length leaves out the chat template, and ours includes it.
                length = (
                    round(median(timed[options.peers[0]], "input_tokens")) if name == OURS else INPUT_TOKENS
                )
                calls += asyncio.run(run(name, replace(load, input_tokens=length, seed=10 * seed + number)))

    print(f"Medians of {len(timed[OURS])} calls to {options.what}, {options.concurrency} at once")
    gaps = {}
    for name, calls in timed.items():
        ttft, tpot = median(calls, "ttft"), median(calls, "tpot")
        line = f"  {name:12}{median(calls, 'input_tokens'):5.0f} tokens in   TTFT {ttft * 1000:8.1f} ms"
        line += f"   {tpot * 1000:7.2f} ms a token"
        if name != OURS:
            gaps[name] = median(timed[OURS], "ttft") / ttft - 1, median(timed[OURS], "tpot") / tpot - 1
            line += "   ours differ by {:+.1%} and {:+.1%}".format(*gaps[name])
        print(line)
    closest = min(max(map(abs, pair)) for pair in gaps.values())
    return judge(f"both within {MOST_DISAGREEMENT:.0%} of a peer's", closest <= MOST_DISAGREEMENT)


def median(calls, figure):
    return statistics.median(value for call in calls if (value := getattr(call, figure)) is not None)


def main():
    peers = [name for name in TOOLS if name != OURS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument("what", choices=["scripted", "llamacpp", "vllm"], nargs="?", default="scripted")
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    on_engine = parser.add_argument_group("on a real engine")
    on_engine.add_argument("--concurrency", type=int, default=1)
    on_engine.add_argument("--calls", type=int, default=8, help="of each tool in each round")
    on_engine.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    sys.exit(0 if (scripted if options.what == "scripted" else agreement)(options) else 1)


if __name__ == "__main__":
    main()
