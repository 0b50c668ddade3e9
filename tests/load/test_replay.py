"""`prefilltap replay` against servers on loopback."""

import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import otel_prefilltap
from otel_prefilltap._analysis.remedies import advise, chunk_tokens
from otel_prefilltap._cli.app import app
from otel_prefilltap._demo.simulator import simulated_server
from otel_prefilltap._load.client.prompts import Prompts
from otel_prefilltap._load.replay import open_loop
from otel_prefilltap._traces.files import Files
from tests.load.servers import chat_server, prompt_of, refusal, reply
from tests.support.server import DONE, FINISH, Script, document, refusing_url, serve, token, usage
from tests.support.traces import lines, spaced

pytestmark = pytest.mark.real_time

ROWS = [(0, 60, 3, "acme"), (0.05, 900, 8, "globex"), (0.05, 700, 2, "globex"), (0.4, 80, 5, "acme")]
WARM_UP_CALLS = 3
TIMED = [token(), token(), token(), FINISH, usage(timings={"prompt_ms": 0.001, "predicted_ms": 0.001}), DONE]
WARM_UP = [Script(TIMED)] * WARM_UP_CALLS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    write(ROWS)


@pytest.fixture(scope="module")
def url():
    with simulated_server(step_s=0.002, prefill_s_per_token=1e-5, context_tokens=1000) as url:
        yield url


@pytest.fixture
def scripted(monkeypatch):
    """A scripted server would take the question about its version for a call."""

    async def no_version(*arguments):
        return None

    monkeypatch.setattr("otel_prefilltap._load.client.target.engine_version", no_version)
    return lambda server, *more, **given: run(f"{server.url}/v1", "--model", "m-1", *more, **given)


def write(rows):
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    Path("w.csv").write_text(f"time,input_tokens,output_tokens,tenant\n{text}")


def run(url, *options, workload="w.csv", exit_code=0):
    result = CliRunner().invoke(
        app, ["replay", workload, "--base-url", url, *options], catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return result


def traced(path="traces.jsonl"):
    return sorted(Files([path]).calls(), key=lambda call: call.sequence_number)


def sizes(calls):
    return [(call.input_tokens, call.output_tokens, call.tenant) for call in calls]


def test_the_traces_hold_the_workload_and_no_warm_up(url):
    result = json.loads(run(url, "--json").stdout)

    assert sizes(traced()) == [row[1:] for row in ROWS]
    assert (result["sent"], result["succeeded"], result["warm_up_calls"]) == (4, 4, WARM_UP_CALLS)
    assert result["planned_rate"] == pytest.approx(3 / 0.4)
    assert 0 < result["achieved_rate"] <= result["planned_rate"] and result["seconds"] >= 0.4
    assert {group["tenant"]: group["requests"] for group in result["report"]["groups"]} == {
        "acme": 2,
        "globex": 2,
    }


def test_the_same_calls_go_out_over_otlp(url):
    with serve(Script([], headers={"content-type": "application/x-protobuf"})) as collector:
        run(url, "--endpoint", collector.url)

    exported = b"".join(request.body for request in collector.requests if request.path == "/v1/traces")
    assert [exported.count(bytes.fromhex(call.trace_id)) >= 5 for call in traced()] == [True] * 4
    assert exported.count(b"prefilltap.outcome") == 4


def test_its_own_traces_replay_to_the_same_calls_in_another_file(url):
    run(url)
    printed = run(url, workload="traces.jsonl").stdout

    assert sorted(sizes(traced("traces-2.jsonl"))) == sorted(sizes(traced())) != []
    assert "Sent 4 of 4 calls to simulated" in printed and "Wrote traces-2.jsonl" in printed
    assert "Achieved rate" in printed and "globex" in printed


def test_calls_are_sent_while_none_has_been_answered(scripted):
    write([(n / 1000, 50, 3, f"t{n % 2}") for n in range(150)])
    all_came = threading.Event()

    class Last(list):
        def __iter__(self):
            all_came.set()
            return super().__iter__()

    with serve(*WARM_UP, *[Script([all_came, *TIMED])] * 149, Script(Last(TIMED))) as server:
        result = json.loads(scripted(server, "--json", "--tenant-header", "x-team").stdout)

    assert (result["most_open"], result["succeeded"]) == (150, 150)
    teams = [dict(request.headers).get("x-team") for request in server.requests[WARM_UP_CALLS:]]
    assert sorted(teams) == ["t0"] * 75 + ["t1"] * 75
    assert len({request.body for request in server.requests}) == len(server.requests)


def test_a_late_client_is_named_and_its_delay_is_counted(url, monkeypatch):
    write([(0, 50, 2, "acme")] * 6)
    make = Prompts.make
    monkeypatch.setattr(Prompts, "make", lambda *arguments: time.sleep(0.05) or make(*arguments))

    result = run(url, "--json")

    assert json.loads(result.stdout)["client_lagged"] and "This client lagged" in result.stderr
    last = traced()[-1]
    assert last.ttft > last.pool_wait >= 0.25


def test_a_tenant_waits_at_its_limit_and_the_wait_is_in_its_ttft():
    write([(0, 50, 9, "globex")] * 3 + [(0, 50, 9, "acme"), (0, 50, 9, "initech"), (9, 50, 9, "acme")])
    with chat_server(lambda request: reply(request, before=[0.3 * (request["max_tokens"] == 9)])) as server:
        run(server.url, "--limit", "globex=1", "--without", "initech", "--limit", "5")

    assert sorted(call.tenant for call in traced()) == ["acme", "globex", "globex", "globex"]
    last = traced()[-1]
    assert last.tenant == "globex" and last.ttft >= 0.9 and last.pool_wait >= 0.6


def test_the_wait_at_a_limit_that_was_asked_for_is_no_fault():
    write([(0, 50, 9, "globex")] * 12 + [(n / 10, 50, 3, "acme") for n in range(10)])
    with chat_server(lambda request: reply(request, before=[0.15 * (request["max_tokens"] == 9)])) as server:
        shown = run(server.url, "--limit", "globex=1").stdout
    later = otel_prefilltap.report("traces.jsonl").diagnosis

    for said in shown, later:
        assert "Replay itself held back globex" in said and "max_connections" not in said


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (["--without", "Acme"], "It has acme and globex"),
        (["--limit", "nobody=2"], "has no tenant 'nobody'"),
        (["--limit", "acme=0"], "such as acme=2"),
        (["--limit", "0"], "not in the range"),
        (["--without", "acme", "--without", "globex"], "leaves no call"),
    ],
)
def test_a_tenant_option_that_cannot_apply_is_refused(url, option, words):
    assert words in run(url, *option, exit_code=2).stderr


def test_an_empty_name_does_not_leave_out_the_calls_with_no_tenant(url):
    write([(0, 60, 3, "acme"), (0.1, 60, 3, "")])

    assert "has no tenant ''. It has acme." in run(url, "--without", "", exit_code=2).stderr


def test_mooncakes_calls_share_the_prefixes_that_it_names():
    calls = [(0, 1300, [0, 1, 2]), (100, 1100, [0, 1, 3]), (200, 600, [0, 4]), (300, 600, [5, 6])]
    keys = ("timestamp", "input_length", "hash_ids")
    records = (json.dumps(dict(zip(keys, call, strict=True), output_length=9)) for call in calls)
    Path("m.jsonl").write_text("\n".join(records))
    with chat_server() as server:
        result = json.loads(run(server.url, "--json", workload="m.jsonl").stdout)

    prompts = sorted((prompt_of(each).split() for each in server.chats() if each["max_tokens"] == 9), key=len)
    shared = sorted(list(map(str.__eq__, prompts[-1], other)).index(False) for other in prompts[:-1])
    assert result["workload"]["seconds"] == 0.3
    assert (list(map(len, prompts)), shared) == ([600, 600, 1100, 1300], [0, 512, 1024])


def test_failures_under_load_are_results(scripted):
    with serve(*WARM_UP, document({"error": "busy"}, status=503), Script(TIMED)) as server:
        result = scripted(server)

    assert "3 succeeded, 1 failed" in result.stdout and "503: busy" in result.stdout
    assert sorted(call.outcome for call in traced()) == ["error", "ok", "ok", "ok"]
    assert "ended its replies early" in result.stderr


def test_a_run_in_which_nothing_succeeds_fails(scripted):
    with serve(*WARM_UP, document({"error": "busy"}, status=503)) as server:
        assert "No call succeeded" in scripted(server, exit_code=1).stderr


def test_it_stops_when_every_call_is_refused(scripted):
    write([(0, 50, 3, "acme")] * 30 + [(3600, 50, 3, "acme")])
    with serve(*WARM_UP, Script(TIMED), document({}, status=401)) as server:
        result = scripted(server, "--json", exit_code=1)

    assert json.loads(result.stdout)["sent"] <= 30 and "API key" in result.stderr


def test_it_stops_when_the_server_is_too_far_behind(scripted, monkeypatch):
    monkeypatch.setattr(open_loop, "MAX_OPEN_CALLS", 2)
    with serve(*WARM_UP, Script([threading.Event()])) as server:
        result = scripted(server, "--json", exit_code=1)

    assert json.loads(result.stdout)["unfinished"] == 2 and "2 calls behind" in result.stderr


def test_a_false_start_is_one_line_and_leaves_no_file(url):
    with refusing_url() as nowhere, serve(refusal(401, "Bad key sk-wrong")) as locked:
        for cause, arguments in {
            "connection refused": [nowhere],
            "refused the API key": [locked.url, "--api-key", "sk-wrong"],
            "does not serve the model": [url, "--model", "other"],
            "--max-input-tokens": [url, "--output-scale", "20"],
        }.items():
            result = run(*arguments, exit_code=1)

            assert cause in result.stderr.splitlines()[-1] and "sk-wrong" not in result.output
            assert not result.stdout and not Path("traces.jsonl").exists()


def test_an_earlier_replay_is_replaced_but_only_once_the_server_answers(url):
    run(url, "--output", "out.jsonl")
    run(url, "--output", "out.jsonl", "--model", "other", exit_code=1)
    assert len(traced("out.jsonl")) == 4

    run(url, "--output", "out.jsonl", "--limit", "1")
    assert len(traced("out.jsonl")) == 1
    run(url, "--output", "out.jsonl", workload="out.jsonl", exit_code=2)
    assert len(traced("out.jsonl")) == 1


def test_the_traces_of_a_demo_are_replaced_when_named(url):
    Path("traces.jsonl").write_text(lines(spaced(2, service="prefilltap-demo")))
    run(url, "--output", "traces.jsonl")

    assert len(traced("traces.jsonl")) == 4


@pytest.mark.parametrize(
    "content", [lines(spaced(2)), '{"mine": 1}\n'], ids=["an app's traces", "other JSON"]
)
def test_other_files_are_never_replaced(url, content):
    Path("out.jsonl").write_text(content)

    assert "another --output" in run(url, "--output", "out.jsonl", exit_code=2).stderr
    assert Path("out.jsonl").read_text() == content


@pytest.mark.parametrize("speed", ["0", "-1", "nan", "inf", "fast"])
def test_a_speed_must_be_a_positive_number(url, speed):
    assert "not a factor" in run(url, "--speed", speed, exit_code=2).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_keeps_and_reports_what_had_ended(url):
    write([(0, 50, 2, "acme"), (3600, 50, 2, "acme")])
    arguments = [sys.executable, "-m", "otel_prefilltap", "replay", "w.csv", "--base-url", url, "--json"]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        path, deadline = Path("traces.jsonl"), time.monotonic() + 120
        while not (path.exists() and path.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=120)[0])

    assert process.returncode == 130 and result["interrupted"]
    assert (result["planned"], result["sent"], result["report"]["requests"]) == (2, 1, 1)


@pytest.mark.parametrize(
    ("prompt_tokens", "tokens_per_second", "chunk"),
    [(1500, 1000, 64), (1500, 100, 64), (1500, 30_000, 256), (32_000, 30_000, 2048), (1500, None, None)],
)
def test_the_advised_chunk_is_a_short_step_and_a_small_part_of_a_prompt(
    prompt_tokens, tokens_per_second, chunk
):
    assert chunk_tokens(prompt_tokens, tokens_per_second) == chunk
    [sentence] = advise(["prefill_wait"], "vllm", chunk)
    assert f"--long-prefill-token-threshold {chunk or 'at 1/4'}" in sentence
