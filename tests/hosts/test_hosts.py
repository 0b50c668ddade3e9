"""An app ends the same way, and prints the same, with the library off and on.

`python -m benchmarks.exits` times the exits. The scenarios for Python 3.12 run if the variable
HOSTS_PYTHON_312 names such an interpreter, with our dependencies and gevent installed.
"""

import sys

import pytest

from tests.hosts.runner import run
from tests.hosts.scenarios import SCENARIOS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, signals and /proc")


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_app_runs_as_without_us(scenario, tmp_path):
    if not scenario.python:
        pytest.skip("HOSTS_PYTHON_312 is not set")
    off = run(scenario, tmp_path / "off", on=False)
    assert off.status == scenario.status, f"the scenario itself is broken: {off}"

    on = run(scenario, tmp_path / "on", on=True)

    assert (on.status, on.stderr, on.stdout) == (off.status, off.stderr, off.stdout)
    assert on.tenants == sorted((scenario.arrive or "").split()), on.warnings
    assert len({call.trace_id for call in on.calls}) == len(on.calls)
    assert scenario.warns in "\n".join(on.warnings)
