import base64
import csv
import gzip
import json
import re

import pytest

from otel_prefilltap._cli import NEEDS
from tests.packaging.installs import ROOT

with_cli = pytest.mark.recipe(extra="cli")


@pytest.mark.recipe(extra=None)
def test_without_the_extra_each_command_says_what_to_install_and_doctor_needs_little(install):
    for command in ("--help", *NEEDS):
        run = install.run("prefilltap", command)

        assert run.returncode == 1
        assert "[cli]" in run.stderr
        assert "Traceback" not in run.stderr

    install.add(*run.stderr.rpartition("pip install")[2].split())
    assert "was delivered" in install.output("prefilltap", "doctor", "--file", "doctor.jsonl")


@with_cli
def test_demo_and_report(install):
    shown = install.output("prefilltap", "demo", "--seconds", 3)
    files = ("--html", "report.html", "--csv", "report.csv")
    report = json.loads(install.output("prefilltap", "report", "traces.jsonl", "--json", *files))

    tenants = {"acme", "globex", "initech"}
    assert {group["tenant"] for group in report["groups"]} == tenants
    assert report["blame"]
    page, table = ((install.folder / name).read_text() for name in files[1::2])
    # The page's text names only the tenants of the verdict. All are in its data, which is gzip in base64.
    data = gzip.decompress(base64.b64decode(re.search(r"H4sI[\w+/=]{200,}", page)[0])).decode()
    for text in (shown, data, table):
        assert all(tenant in text for tenant in tenants)


@with_cli
def test_probe(install, base_url):
    shown = install.output("prefilltap", "probe", "--base-url", base_url, "--output-length", 4)

    assert all(phase in shown for phase in ("network", "queue", "prefill", "decode"))


@with_cli
def test_sweep(install, base_url):
    grid = ("--input-lengths", "16,64", "--concurrencies", "1,2", "--samples", 2, "--output-length", 4)
    install.output("prefilltap", "sweep", "--base-url", base_url, *grid, "--html", "sweep.html")

    rows = csv.DictReader((install.folder / "sweep.csv").read_text().splitlines())
    assert [(row["samples"], row["errors"]) for row in rows] == [("2", "0")] * 4
    assert "uPlot" in (install.folder / "sweep.html").read_text()


@with_cli
def test_replay(install, base_url):
    (install.folder / "load.csv").write_text("time,input_tokens,output_tokens,tenant\n0,20,4,a\n0.1,30,4,b\n")
    install.output("prefilltap", "replay", "load.csv", "--base-url", base_url, "--output", "replay.jsonl")

    report = json.loads(install.output("prefilltap", "report", "replay.jsonl", "--json"))
    assert {(group["tenant"], group["errors"]) for group in report["groups"]} == {("a", 0), ("b", 0)}


@with_cli
def test_doctor(install):
    result = json.loads(install.output("prefilltap", "doctor", "--file", "doctor.jsonl", "--json"))

    [openai] = [library for library in result["libraries"] if library["name"] == "openai"]
    assert result["delivered"]
    assert (openai["version"].split(".")[0], openai["status"]) == (str(install.recipe.openai), "traced")


@pytest.mark.recipe(extra=None, dependencies="newest", python="3.13", source="git")
def test_each_command_runs_with_only_the_packages_that_it_asks_for(install, base_url):
    def run_with_what_it_asks(*arguments):
        if "pip install" in (asked := install.run("prefilltap", arguments[0], "--help").stderr):
            install.add(*asked.rpartition("pip install")[2].split())
        return install.output("prefilltap", *arguments)

    assert "prefill" in run_with_what_it_asks("probe", "--base-url", base_url, "--output-length", 4)
    assert "duckdb" not in install.versions()
    assert "acme" in run_with_what_it_asks("report", ROOT / "tests/traces/samples/0.1.0.jsonl")
    assert "aiohttp" not in install.versions()
