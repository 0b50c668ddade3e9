"""Replay real engines' traffic through the library, and check whom the report calls noisy.

python -m benchmarks.verdicts [--speed 10] [--keep FOLDER]
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from string import digits

from otel_prefilltap import flush, instrument
from otel_prefilltap._analysis.analysis import analyse
from otel_prefilltap._traces.files import Files
from tests.support import recordings

GLOBEX_SLOWS_BOTH = [("globex", ["acme", "initech"])]
# The other recordings are replayed too, but their scenarios do not settle the answer.
EXPECTED = dict.fromkeys(("burst", "bursts", "seqs"), GLOBEX_SLOWS_BOTH) | {"steady": []}
EVIDENCE = {
    "timings": lambda call: call,
    "usage": recordings.without_timings,
    "neither": lambda call: recordings.without_usage(recordings.without_timings(call)),
}
REPLAYS_AT_ONCE = 6  # they mostly sleep


def replay(name, evidence, speed, path):
    calls = [EVIDENCE[evidence](call) for call in recordings.load(name)]
    path.unlink(missing_ok=True)
    instrument(file=path)
    with recordings.replay_server(calls, speed=speed) as url:
        recordings.send_all(calls, url, speed=speed)
    flush()


def noisy_tenants(name, evidence, speed, folder):
    path = Path(folder, f"{name}-{evidence}.jsonl")
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:  # so that the estimator starts cold
        fresh_process.submit(replay, name, evidence, speed, path).result()
    findings = analyse(Files([path])).findings
    return [(found.about[0], sorted(found.about[1:])) for found in findings if found.kind == "noisy_tenant"]


def main(speed, folder):
    cases = [(name, evidence) for name in recordings.names() for evidence in EVIDENCE]
    wrong = 0
    with ThreadPoolExecutor(REPLAYS_AT_ONCE) as pool:
        verdicts = pool.map(lambda case: noisy_tenants(*case, speed, folder), cases)
        for (name, evidence), found in zip(cases, verdicts, strict=True):
            expected = EXPECTED.get(name.rpartition("-")[2].rstrip(digits))
            mark = "" if expected is None else "right" if found == expected else "WRONG"
            wrong += mark == "WRONG"
            print(f"{name:20}{evidence:9}{mark:7}{found}", flush=True)
    sys.exit(f"{wrong} verdicts are wrong." if wrong else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=float, default=10)
    parser.add_argument("--keep", metavar="FOLDER", help="leave the trace files in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(options.speed, options.keep or temporary)
