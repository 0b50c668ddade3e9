import subprocess
import sys
from importlib.metadata import requires

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

from otel_prefilltap._cli import NEEDS, main
from otel_prefilltap._cli.app import app

HELP = """
import sys
from otel_prefilltap._cli.app import app
app(["--help"], standalone_mode=False)
slow = {"aiohttp", "duckdb", "httpx", "numpy", "openai", "opentelemetry.sdk", "jinja2"}
print(*slow & sys.modules.keys(), file=sys.stderr)
"""


def test_help_lists_every_command_and_imports_nothing_slow():
    run = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)

    assert run.stderr.split() == []
    assert [
        line.split()[0] for line in run.stdout.split("Commands:\n")[1].split("\n\n")[0].splitlines()
    ] == list(NEEDS)


def test_a_misspelt_command_gets_a_suggestion():
    result = CliRunner().invoke(app, ["repot"])

    assert result.exit_code == 2
    assert "'report'" in result.output


def test_the_check_for_the_extra_knows_all_of_it():
    requirements = list(map(Requirement, requires("otel-prefilltap")))

    assert set().union(*NEEDS.values()) == {
        r.name.replace("-", ".") for r in requirements if r.marker and r.marker.evaluate({"extra": "cli"})
    }


def test_a_missing_part_of_the_extra_is_named_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    monkeypatch.setattr(sys, "argv", ["prefilltap", "sweep"])

    with pytest.raises(SystemExit, match=r"(?s)Not installed: jinja2\..*\[cli\]"):
        main()
