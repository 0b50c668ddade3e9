"""Score what the report says of the prompt cache, on the rig's agents and on real agents' sessions.

    make bench-cache ARGS="FOLDER --seed N [--sessions CLONE]"

Runs that the folder lacks are recorded first, in about 90 s each, on a quiet machine. CLONE is one
of https://github.com/LMCache/lmcache-agent-trace. It exits 1 if a target is missed.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import timeit
from dataclasses import replace
from itertools import product
from os.path import commonprefix as shared_start
from pathlib import Path

import otel_prefilltap
from benchmarks.rig.agents import TENANTS
from benchmarks.rig.runs import FAULTS, RUNS
from benchmarks.whatif import rerun, whatif
from otel_prefilltap._phases.prefix_memory import PrefixMemory
from otel_prefilltap._wire.dialects import dialects_for
from otel_prefilltap._wire.request import read_request
from tests.support import recordings
from tests.support.predictions import error, measured

MAX_RATE_ERROR, MAX_LATENCY_ERROR, MAX_SESSION_ERROR, MAX_MS_PER_100_KB = 0.04, 0.12, 0.1, 0.3
REASONS = {"timestamp": "system_changed", "tool-order": "tools_changed", "sliding-window": "history_changed"}
# For each run: each tenant's reason, and the run in which that is undone.
PLANTED = {
    "healthy": {},
    "sticky": {},
    "broken": {tenant: (REASONS[fault], f"fixed-{tenant}") for tenant, fault in FAULTS.items()},
    "scattered": dict.fromkeys(TENANTS, ("other_replica", "sticky")),
    "evicted": dict.fromkeys(TENANTS, ("evicted", "healthy")),
}


def hit_rate(calls, tenant):
    own = [call["truth"] for call in calls if call["tenant"] == tenant]
    return sum(each["cached_tokens"] or 0 for each in own) / sum(each["prompt_tokens"] for each in own)


def score_rig(folder, seed, path):
    def load(name):
        return rerun(folder, f"agents/{name}", replace(RUNS[f"agents/{name}"], seed=seed))

    passed = True
    for name, workers, is_named in product(PLANTED, (1, 8), (True, False)):
        if is_named and len(RUNS[f"agents/{name}"].paces) == 1:
            continue
        recordings.trace(load(name), path, workers=workers, replica_header=is_named)
        findings = otel_prefilltap.report(path, ttft_slo=0.5).findings
        found = {each.about[0]: each for each in findings if each.kind == "cache_miss"}
        print(f"\n{name}, {workers} workers{', replicas named' * is_named}: {[it.kind for it in findings]}")
        passed &= found.keys() == PLANTED[name].keys()
        for tenant, finding in found.items():
            reason, undone = PLANTED[name].get(tenant, (None, name))
            has, could = finding.cache["hit_rate"], finding.cache["possible_hit_rate"]
            mended = [tenant] if undone.startswith("fixed") else found
            answer = whatif(path, *(f"--fix-cache={each}" for each in mended))
            off = 1.0 if "refused" in answer else error(answer, measured(load(undone)))
            true = hit_rate(load(undone), tenant)
            is_met = (
                finding.reason == reason and abs(could - true) <= MAX_RATE_ERROR and off <= MAX_LATENCY_ERROR
            )
            print(
                f"  {tenant:9}{finding.reason:16} has {has:5.1%}, could {could:5.1%}, rerun {true:5.1%}; "
                f"latencies {answer.get('refused') or f'{off:.1%} off'}{'' if is_met else '  MISSED'}"
            )
            passed &= is_met
    return passed


def prompt_of(messages, **members):
    body = json.dumps({"model": "m", "messages": messages, **members}).encode()
    return read_request(dialects_for("/chat/completions"), body)[1]


def conversations(path):
    """Each call's time and messages.

    Some logs begin each message with its role. The others give one text, without the model's replies: where
    it continues an earlier call's, that call's reply is put back between the two.
    """
    rows, asked = [json.loads(line) for line in path.open() if line.strip()], {}
    for row in sorted((row for row in rows if row["input"]), key=lambda row: row["timestamp"]):
        before = max(
            (it for it in asked if row["input"].startswith(it) and it != row["input"]), key=len, default=""
        )
        first, *rest = re.split(r"(?:^|\n\n)(system|user|assistant|tool): ", row["input"])
        pairs = list(zip(rest[::2], rest[1::2], strict=True)) or [
            *asked.get(before, ()),
            ("user", first[len(before) :]),
        ]
        asked[row["input"]] = [*pairs, ("assistant", row["output"])]
        yield row["timestamp"], [{"role": role, "content": content} for role, content in pairs]


def score_sessions(clone):
    """Against the longest prefix that each whole prompt shares with any earlier one."""
    passed = True
    print()
    for agent, workers in product(sorted({it.parent for it in clone.glob("*/*.jsonl")}), (1, 8)):
        calls = [call for path in agent.glob("*.jsonl") for call in conversations(path)]
        memories, deal, sent = [PrefixMemory() for _ in range(workers)], random.Random(0), []
        said = exact = total = 0
        for _, messages in sorted(calls, key=lambda call: call[0]):
            whole = "".join(map(json.dumps, messages))
            said += deal.choice(memories).compare("server", prompt_of(messages)).reusable_bytes
            sent = sorted([*sent, whole])  # the longest shared prefix is with a neighbour
            at = sent.index(whole)
            exact += max(
                len(shared_start([whole, it]))  # noqa: RUF071
                for it in ["", *sent[max(at - 1, 0) : at], *sent[at + 1 : at + 2]]
            )
            total += len(whole)
        print(
            f"{agent.name:10}{workers} workers: we say {said / total:.1%}, an exact match {exact / total:.1%}"
        )
        passed &= abs(said / exact - 1) <= MAX_SESSION_ERROR
    return passed


def time_comparison():
    """For prompts of 100 KB, each compared once."""
    rng = random.Random(0)

    def text(size):
        return " ".join(rng.choices(["the", "file,", "was", '"read"', "again\n"], k=size // 6))

    def turn(size):
        return [{"role": "user", "content": text(size)}, {"role": "assistant", "content": text(size)}]

    history, rules = [message for _ in range(50) for message in turn(1000)], text(100_000)
    marker = {"content": [{"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}}]}
    cases = {
        "a later turn of 100 messages": lambda n: prompt_of([*history, *turn(200), turn(200)[0]]),
        "the same, with a cache marker": lambda n: prompt_of([*history, *turn(200), turn(200)[0] | marker]),
        "one new message": lambda n: prompt_of(turn(100_000)[:1]),
        "a system prompt with a time on top": lambda n: prompt_of(turn(200)[:1], system=f"{n} {rules}"),
    }
    passed = True
    print()
    for name, make in cases.items():
        memory, prompts = PrefixMemory(), [make(n) for n in range(50)]
        seconds = sorted(
            timeit.timeit(lambda m=memory, p=each: m.compare("server", p), number=1) for each in prompts
        )
        per_100_kb = seconds[len(seconds) // 2] * 1e8 / sum(map(len, prompts[0].values()))
        print(f"{name:36}{per_100_kb:.2f} ms for each 100 KB")
        passed &= per_100_kb <= MAX_MS_PER_100_KB
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seed", type=int, default=201)
    parser.add_argument("--sessions", type=Path, metavar="CLONE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        passed = [
            time_comparison(),
            not options.sessions or score_sessions(options.sessions),
            not options.folder or score_rig(options.folder, options.seed, Path(scratch, "traces.jsonl")),
        ]
    sys.exit(0 if all(passed) else "A target was missed.")


if __name__ == "__main__":
    main()
