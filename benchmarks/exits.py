"""How long each app of tests/hosts takes to exit, with the library off and on.

    python -m benchmarks.exits [words of a scenario's name]

The time runs from the app's last line, or the signal, to the end of its process. It fails if an exit with the
library on takes more than 2 s, or than the scenario's own lower limit.
"""

import sys
import tempfile
from pathlib import Path

from tests.hosts.runner import run
from tests.hosts.scenarios import SCENARIOS


def time_exit(scenario, *, on):
    with tempfile.TemporaryDirectory() as folder:
        return run(scenario, Path(folder, "app"), on=on).exit_seconds


def main(words):
    too_slow = 0
    print(f"{'off':>7} {'on':>7}")
    for scenario in (each for each in SCENARIOS if words in each.name):
        if not scenario.python:
            print(f"{'skipped':>15}  {scenario.name} (HOSTS_PYTHON_312 is not set)")
            continue
        off, on = time_exit(scenario, on=False), time_exit(scenario, on=True)
        too_slow += on > scenario.max_exit_seconds
        remark = f"  OVER {scenario.max_exit_seconds:g} s" if on > scenario.max_exit_seconds else ""
        print(f"{off:6.2f}s {on:6.2f}s  {scenario.name}{remark}", flush=True)
    print(f"{too_slow} exit(s) took too long")
    return 1 if too_slow else 0


if __name__ == "__main__":
    sys.exit(main(" ".join(sys.argv[1:])))
