import json
import os
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from rich.console import Console

from otel_prefilltap._cli.app import app
from otel_prefilltap._demo.run import choose_file
from otel_prefilltap._demo.simulator import MODEL, simulated_server
from otel_prefilltap._demo.summary import draw_calls
from otel_prefilltap._show.screen import Screen
from otel_prefilltap._traces.calls import TracedCall
from otel_prefilltap._traces.files import Files
from tests.load.servers import chat_server, reply
from tests.support.server import DONE, Script, token

pytestmark = pytest.mark.real_time


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def demo(folder, *arguments, **env):
    return subprocess.run(
        [sys.executable, "-m", "otel_prefilltap", "demo", "--seconds", "2", *arguments],
        cwd=folder,
        env={**os.environ, "COLUMNS": "80", **env},
        capture_output=True,
        encoding="utf-8",
    )


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    run = demo(folder)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout, folder / "traces.jsonl"


@pytest.fixture
def dead_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def test_shows_a_waterfall_then_the_report_then_next_steps(first_run):
    output, _ = first_run
    parts = [
        "a simulated engine",
        "acme, slowest",
        "globex, burst",
        "$ prefilltap report",
        "Best change",
        "initech",
        "Try next",
    ]

    assert output.lower().count("best change") == 1
    for part in parts:
        _, found, output = output.partition(part)
        assert found, part


def test_suggests_a_command_that_works_as_printed(first_run):
    output, path = first_run
    [line] = [line for line in output.splitlines() if "traces.jsonl --html" in line]

    subprocess.run(line, shell=True, cwd=path.parent, check=True, capture_output=True)

    assert "globex" in path.with_name("report.html").read_text(encoding="utf-8")


def test_leaves_the_calls_of_three_tenants(first_run):
    calls = Files([first_run[1]]).calls()

    assert {(call.tenant, call.outcome, call.source) for call in calls} == {
        (name, "ok", "server") for name in ("acme", "globex", "initech")
    }


def test_replaces_an_earlier_simulated_run(first_run, tmp_path):
    (tmp_path / "traces.jsonl").write_bytes(first_run[1].read_bytes())

    assert demo(tmp_path).returncode == 0

    assert [path.name for path in tmp_path.iterdir()] == ["traces.jsonl"]
    assert len({call.sequence_id for call in Files([tmp_path / "traces.jsonl"]).calls()}) == 1


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda run: run + run.replace(b"prefilltap-demo", b"shop"), id="an app appended"),
        pytest.param(lambda run: run.replace(b'"simulated"', b'"llama"'), id="a real server's"),
        pytest.param(lambda run: run + b'{"resourceSp', id="being written"),
        pytest.param(lambda run: b"", id="just opened by an app"),
        pytest.param(lambda run: b"[1]\n", id="other JSON"),
        pytest.param(lambda run: b"\xff\xfe\x00", id="not text"),
    ],
)
def test_leaves_any_other_file_alone(change, first_run, tmp_path):
    theirs = change(first_run[1].read_bytes())
    (tmp_path / "traces.jsonl").write_bytes(theirs)
    (tmp_path / "traces-2.jsonl").mkdir()

    assert choose_file().name == "traces-3.jsonl"


def test_calls_a_given_server_and_prints_only_json(tmp_path):
    with chat_server() as server:
        as_typed = server.url.removeprefix("http://").removesuffix("/v1")
        run = demo(tmp_path, "--base-url", as_typed, "--model", MODEL, "--api-key", "secret", "--json")

    assert json.loads(run.stdout)["requests"] == len(Files([tmp_path / "traces.jsonl"]).calls()) > 0
    assert "secret" not in (tmp_path / "traces.jsonl").read_text()
    for request in server.requests:
        assert request.path == "/v1/chat/completions"
        assert ("authorization", "Bearer secret") in request.headers


def test_endpoint_that_is_down_fails_after_the_report(tmp_path, dead_url):
    run = demo(tmp_path, "--endpoint", dead_url, OTEL_EXPORTER_OTLP_TIMEOUT="1")

    assert run.returncode == 1
    assert "acme" in run.stdout.partition("$ prefilltap report")[2]
    assert "Is anything listening" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model m", "go together"),
        ("--base-url {dead} --model m", "Connection error"),
        ("--base-url {live} --model m", "`m` does not exist"),
        ("--base-url ftp://127.0.0.1 --model m", "http://"),
        ("--endpoint ftp://127.0.0.1", "endpoint"),
    ],
)
def test_bad_input_gets_one_error_and_keeps_the_last_run(arguments, message, first_run, dead_url, tmp_path):
    (tmp_path / "traces.jsonl").write_bytes(first_run[1].read_bytes())
    with simulated_server() as live_url:
        result = CliRunner().invoke(app, ["demo", *arguments.format(dead=dead_url, live=live_url).split()])

    assert isinstance(result.exception, SystemExit)
    assert message in result.output.partition("Error: ")[2]
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [first_run[1].read_bytes()]


def draw(source, **durations_s):
    call = TracedCall("trace", "span", 0, "ok", tenant="globex", ttft=3, source=source, **durations_s)
    console = Console(width=60, color_system=None)
    with console.capture() as capture:
        draw_calls(Screen(console), [call])
    return capture.get()


def test_waterfall_is_to_scale():
    assert "░" * 23 + "█" * 11 + "▒" * 11 in draw("server", network=0.001, queue=2, prefill=1, decode=1)


def test_waterfall_never_shows_an_unsplit_wait_as_prefill():
    drawn = draw("unknown", network=0.001, unsplit=3, decode=1)

    assert "unsplit" in drawn and "prefill" not in drawn


@pytest.mark.parametrize(("sound_calls", "status"), [(0, 1), (1, 0)])
def test_a_server_that_streams_junk_causes_no_traceback(sound_calls, status, tmp_path):
    junk = Script([token(), b"data: {oops\n\n", DONE])
    with chat_server(
        lambda request: reply(request) if request["max_tokens"] <= sound_calls else junk
    ) as server:
        run = demo(tmp_path, "--base-url", server.url, "--model", "m")

    assert run.returncode == status and "Traceback" not in run.stderr
    assert ("A first call" in run.stderr) == (not sound_calls)
