"""The queries and alerts of examples/stack, unchanged, on a real Prometheus fed by the demo."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.e2e.programs import HOST, answers, free_ports, installed, running, wait_for

ROOT = Path(__file__).parents[2]
STACK = ROOT / "examples/stack"
DASHBOARD = json.loads((STACK / "grafana/dashboard.json").read_text())
QUERIES = {
    panel["title"]: target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
    if "expr" in target
}
TENANT = "prefilltap_tenant"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    port, metrics_port = free_ports(2)
    url = f"http://{HOST}:{port}"
    config = (STACK / "prometheus.yaml").read_text().replace("collector:8889", f"{HOST}:{metrics_port}")
    (folder / "prometheus.yaml").write_text(config.replace("interval: 5s", "interval: 1s"))
    shutil.copy(STACK / "alerts.yaml", folder)
    prometheus = [
        installed("prometheus") / "bin/prometheus",
        "--config.file=prometheus.yaml",
        f"--web.listen-address={HOST}:{port}",
    ]

    def get(path, **params):
        return httpx.get(f"{url}/api/v1/{path}", params=params).raise_for_status().json()["data"]

    with (
        running(prometheus, ready=lambda: answers(f"{url}/-/ready"), cwd=folder),
        running(
            [sys.executable, "-m", "tests.e2e.prometheus_feed", metrics_port],
            ready=lambda: answers(f"http://{HOST}:{metrics_port}"),
            env={"PYTHONPATH": str(ROOT)},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as feed,
    ):
        assert b"fed\n" in feed.stdout
        yield get


def panel(api, title, by=TENANT, tenant=".*"):
    variables = {"__rate_interval": "5m", "tenant": tenant, "model": ".*", "server": ".*"}
    query = re.sub(r"\$(\w+)", lambda match: variables[match[1]], QUERIES[title])
    return {row["metric"].get(by): float(row["value"][1]) for row in api("query", query=query)["result"]}


@pytest.mark.parametrize("title", QUERIES)
def test_every_panel_has_data(api, title):
    by = "prefilltap_phase" if "by (prefilltap_phase)" in QUERIES[title] else TENANT
    assert any(math.isfinite(value) and value > 0 for value in panel(api, title, by).values())


def test_every_dashboard_variable_has_values(api):
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert api(f"label/{label}/values", **{"match[]": metric})


def test_panels_tell_the_tenants_apart(api):
    ttft_s = panel(api, "Time to first token, p95")
    prefill_s = panel(api, "Prefill, p95")

    assert ttft_s["healthy"] < 0.5 < ttft_s["acme"]
    assert prefill_s["healthy"] < 0.2 < prefill_s["globex"]
    assert (
        panel(api, "First token within 500 ms")["acme"] < panel(api, "First token within 500 ms")["healthy"]
    )


def test_mean_call_is_as_long_as_the_server_made_it(api):
    phases_s = panel(api, "Where the mean call's time goes", by="prefilltap_phase", tenant="slow-tokens")

    assert phases_s["prefill"] == pytest.approx(0.08, rel=0.3)  # one step
    assert phases_s["decode"] == pytest.approx(0.24, rel=0.3)  # three more


def test_each_alert_is_raised_for_the_tenants_that_earn_it(api):
    rules = wait_for(lambda: api("rules")["groups"], "the alert rules")[0]["rules"]
    # They are pending: alerts.test.yaml takes them on to firing.
    raised = {rule["name"]: {alert["labels"].get(TENANT) for alert in rule["alerts"]} for rule in rules}
    demo = {"acme", "initech", "globex"}

    assert {name: tenants - demo for name, tenants in raised.items()} == {
        "SlowFirstToken": {"queued"},
        "SlowTokens": {"slow-tokens"},
        "SlowChunks": {"slow-chunks"},
        "MostlyQueueing": {"queued"},
        "CallsNotFinishing": {"failing", None},
        "ClientLagging": {"lagging"},
        "CallsStuckWaiting": {"stuck"},
    }
    assert raised["SlowFirstToken"] >= {"acme", "initech"}
    assert not (raised["SlowChunks"] | raised["CallsNotFinishing"]) & demo
    for alert in (alert for rule in rules for alert in rule["alerts"]):
        tenant = alert["labels"].get(TENANT, "(no tenant)")
        assert re.match(rf"{re.escape(tenant)}: .*\d", alert["annotations"]["summary"])
