"""What stands in for the forward pass in every paced engine. PACE names its speed, and STEP_LOG its log."""

import json
import os
import random
import time

from benchmarks.rig.paces import PACES
from benchmarks.rig.workload import WORDS
from tests.e2e.programs import installed

PACE = PACES[os.environ["PACE"]]


class Step:
    """Like a CUDA event, it blocks whoever waits for it until the step ends."""

    def __init__(self, entry, log):
        self._entry, self._log = entry, log

    def synchronize(self):
        time.sleep(max(0.0, self._entry["end"] - time.monotonic()))
        if "late" not in self._entry:
            self._entry["late"] = time.monotonic() - self._entry["end"]
            print(json.dumps(self._entry), file=self._log)


class ImaginaryGpu:
    def __init__(self):
        vocabulary = json.loads((installed("model") / "vocab.json").read_text())
        self._words = [vocabulary["Ġ" + word] for word in WORDS]  # "Ġ" is a leading space
        self._rng, self._free_at = random.Random(0), 0.0
        self._log = open(os.environ["STEP_LOG"], "w", buffering=1)  # noqa: SIM115

    def token(self):
        return self._rng.choice(self._words)

    def launch(self, work, prefills, preempted):
        """Queue a step behind the one that runs. paces.py explains `work`, and step_log.py the rest."""
        start = max(self._free_at, time.monotonic() + PACE.host)
        self._free_at = start + PACE.step_seconds(work, self._rng, start)
        entry = {"start": start, "end": self._free_at, "prefills": prefills, "preempted": preempted}
        return Step(entry, self._log)
