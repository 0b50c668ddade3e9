import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from otel_prefilltap import _names
from otel_prefilltap._traces.files import Files

pytestmark = pytest.mark.real_time

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def env():
    command = [sys.executable, "-m", "otel_prefilltap", "simulate", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        try:
            yield {**os.environ, "LLM_BASE_URL": simulator.stdout.readline().split()[-1]}
        finally:
            simulator.terminate()


def traced_tenants(folder):
    calls = Files([folder / "traces.jsonl"]).calls()
    assert {(call.outcome, call.source) for call in calls} == {("ok", "server")}
    return sorted(call.tenant for call in calls)


@pytest.mark.parametrize(
    ("script", "tenants"),
    [
        ("openai_sync.py", ["acme"]),
        ("openai_async.py", ["acme", "globex", "initech"]),
        ("plain_httpx.py", ["acme"]),
    ],
)
def test_script_prints_replies_and_leaves_their_spans(script, tenants, env, tmp_path):
    run = subprocess.run(
        [sys.executable, EXAMPLES / script], env=env, cwd=tmp_path, capture_output=True, text=True
    )

    assert (run.returncode, run.stderr) == (0, "")
    assert ["This reply is simulated" in line for line in run.stdout.splitlines()] == [True] * len(tenants)
    assert traced_tenants(tmp_path) == tenants


def test_service_keeps_the_tenant_through_a_streaming_response_and_a_thread_pool(env, tmp_path):
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--port", "0", "fastapi_service:app"]
    with subprocess.Popen(command, env=env, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as service:
        try:
            url = next(found[0] for line in service.stderr if (found := re.search(r"http://[\d.:]+", line)))
            with httpx.Client(base_url=url, timeout=60) as client:
                streamed = client.post("/stream?question=Why", headers={"x-tenant-id": "acme"})
                batches = [
                    client.post("/batch", json=["Who", "How"], headers={"x-tenant-id": name})
                    for name in ("globex", "initech")
                ]
        finally:
            service.terminate()

    assert streamed.text.startswith("This reply is simulated")
    assert [batch.json() for batch in batches] == [[streamed.text] * 2] * 2
    assert traced_tenants(tmp_path) == ["acme", "globex", "globex", "initech", "initech"]


@pytest.mark.parametrize("name", ["compose.yaml", "stack/compose.yaml"])
def test_compose_file_publishes_on_loopback_only_and_mounts_files_that_exist(name):
    path = EXAMPLES / name
    services = yaml.safe_load(path.read_text())["services"].values()

    assert {port.split(":")[0] for service in services for port in service["ports"]} == {"127.0.0.1"}
    for volume in (volume for service in services for volume in service.get("volumes", ())):
        assert not volume.startswith(".") or (path.parent / volume.split(":")[0]).is_file()


def test_traceql_queries_use_names_that_we_emit():
    queries = (EXAMPLES / "stack/queries.traceql").read_text()
    panels = json.loads((EXAMPLES / "stack/grafana/dashboard.json").read_text())["panels"]
    ours = {name for name in vars(_names).values() if isinstance(name, str)} | set(_names.DURATION.values())

    assert {_names.TENANT} < set(re.findall(r"\bspan\.([\w.]*\w)", queries)) <= ours
    assert set(re.findall(r'span:name = "(\w+)"', queries)) <= set(_names.PHASES)
    assert panels[-1]["targets"][0]["query"] in queries
