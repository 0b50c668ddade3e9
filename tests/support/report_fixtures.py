import json

import pytest
from click.testing import CliRunner

from otel_prefilltap._cli.app import app
from tests.support.traces import lines


@pytest.fixture
def write(tmp_path):
    def write(calls, name="traces.jsonl"):
        path = tmp_path / name
        path.write_bytes(calls if isinstance(calls, bytes) else lines(calls).encode())
        return path

    return write


@pytest.fixture
def run():
    """Run the command as a user would. A traceback fails the test."""

    def run(*arguments, exit_code=0, **given):
        result = CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False, **given)
        assert result.exit_code == exit_code, result.output
        return result

    return run


@pytest.fixture
def report(write, run):
    """The JSON for a list of calls or for any arguments, with each group also under `of[tenant]`."""

    def report(*arguments, **given):
        arguments = [write(argument) if isinstance(argument, list) else argument for argument in arguments]
        parsed = json.loads(run(*arguments, "--json", **given).stdout)
        return parsed | {"of": {group.get("tenant"): group for group in parsed["groups"]}}

    return report
