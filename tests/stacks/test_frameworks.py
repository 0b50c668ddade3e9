import subprocess
import sys
from pathlib import Path

import pytest

from otel_prefilltap import _names
from tests.stacks.frameworks import MAX_TOKENS
from tests.stacks.trees import wait_for_calls

LAUNCHERS = {"instrument": [], "auto": [Path(sys.executable).with_name("opentelemetry-instrument")]}


@pytest.mark.parametrize("mode", LAUNCHERS)
@pytest.mark.parametrize(
    "framework", ["langchain", "llamaindex", "litellm", "pydantic_ai", "openai_agents", "requests"]
)
def test_each_call_is_one_whole_tree_with_its_parent_and_tenant(framework, mode, base_url, jaeger, service):
    app = subprocess.run(
        [*LAUNCHERS[mode], sys.executable, "-m", "tests.stacks.app", mode, framework, base_url],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert app.returncode == 0, app.stderr
    assert "prefilltap" not in app.stderr
    tenants = [line.split()[1] for line in app.stdout.splitlines() if line.startswith("tenant ")]
    assert len(tenants) >= 8

    calls = wait_for_calls(jaeger, service, len(tenants))

    assert len(calls) == len(tenants)
    assert {
        call[_names.TENANT]: (
            call.parent and call.parent["operationName"],
            call.phases,
            call[_names.OUTCOME],
            call[_names.OUTPUT_TOKENS],
        )
        for call in calls
    } == {name: (name, ["network", "queue", "prefill", "decode"], "ok", MAX_TOKENS) for name in tenants}
    for call in calls:
        call.assert_whole()
        assert call[_names.RTT] > 0  # also where httpx sends through aiohttp
