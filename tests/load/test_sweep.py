import csv
import json
import math
import signal
import subprocess
import sys
import threading
import zlib
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_prefilltap._analysis.slo import Slo, is_missed, meets
from otel_prefilltap._demo.simulator import simulated_server
from otel_prefilltap._load.figures.row import Row, tightest_slos
from otel_prefilltap._load.figures.tally import Tally
from otel_prefilltap._load.sweep.cliff import breach
from otel_prefilltap._traces.files import Files
from tests.load.servers import chat_server, only_line, prefilltap, prompt_of, refusal, reply
from tests.support.server import Script, event, refusing_url, token

pytestmark = pytest.mark.real_time

OUTPUT_TOKENS = 3
TOKENIZERS = {
    "words and a template": lambda text: len(text.split()) + 30,
    "characters": lambda text: len(text) // 4,
    "bytes": lambda text: len(text) + 11,
    "some words in two": lambda text: sum(1 + (zlib.crc32(word.encode()) % 50 == 0) for word in text.split()),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments(url, lengths="64", concurrencies="1", samples=2):
    plan = ["--input-lengths", lengths, "--concurrencies", concurrencies, "--samples", str(samples)]
    return ["sweep", "--base-url", url, "--max-tokens", str(OUTPUT_TOKENS), *plan]


def rows(*columns):
    with open("sweep.csv", newline="") as file:
        return [tuple(row[column] for column in columns) if columns else row for row in csv.DictReader(file)]


def test_each_length_and_concurrency_gets_a_row_that_says_how_it_was_measured():
    with simulated_server(slots=1, step_s=0.02, prefill_s_per_token=0) as url:
        result = prefilltap(*arguments(url, "512, 64", "4,1", 4), "--traces", "t.jsonl", "--html", "s.html")

    assert result.exit_code == 0
    assert rows("input_length", "concurrency") == [("64", "1"), ("64", "4"), ("512", "1"), ("512", "4")]
    how = rows("samples", "errors", "model", "engine", "output_length", "load", "split_server")
    assert set(how) == {("4", "0", "simulated", "vllm", "3", "closed loop", "4")}
    assert rows("warm_up_calls") == [("3",), ("3",), ("4",), ("4",)]
    for row in rows():
        for name in ("total", "ttft", "network", "queue", "prefill", "decode"):
            assert (
                0
                <= float(row[f"{name}_p50_ms"])
                <= float(row[f"{name}_p95_ms"])
                <= float(row["total_p95_ms"])
            )
    assert float(rows()[1]["queue_p95_ms"]) > 60
    assert len(list(Files(["t.jsonl"]).calls())) == 16
    assert "Closed loop" in result.stdout
    assert Path("s.html").read_text().count("data-lines=") == 3


def test_the_decode_rate_is_of_tokens_and_not_of_chunks():
    def four_to_a_chunk(request):
        return reply(request, gap=0.05, usage={"prompt_tokens": 64, "completion_tokens": 9})

    with chat_server(four_to_a_chunk) as server:
        prefilltap(*arguments(server.url, samples=1))

    [row] = rows()
    assert float(row["decode_tps"]) == pytest.approx(1000 / float(row["tpot_p50_ms"]), rel=0.01)
    assert float(row["tpot_p50_ms"]) <= float(row["decode_p50_ms"]) / 8 + 0.01


@pytest.mark.parametrize("name", TOKENIZERS)
def test_prompts_have_the_length_asked_by_the_servers_count(name):
    with chat_server(lambda request: reply(request, count=TOKENIZERS[name])) as server:
        prefilltap(*arguments(server.url, "64,500,100k", samples=4))

    assert [float(tokens) for (tokens,) in rows("input_tokens_mean")] == pytest.approx(
        [64, 500, 102400], rel=0.05
    )


def test_a_length_below_the_chat_template_is_told():
    with chat_server(lambda request: reply(request, count=TOKENIZERS["words and a template"])) as server:
        result = prefilltap(*arguments(server.url, "16"))

    assert "counted 31 input tokens for the 16 asked. Its chat template alone takes 30." in result.stderr


def test_no_two_prompts_begin_alike_within_or_across_runs():
    with chat_server() as server:
        for _ in range(2):
            prefilltap(*arguments(server.url, "32,64", "1,8", 40))

    beginnings = {tuple(prompt_of(request).split()[:5]) for request in server.chats()}
    assert len(beginnings) == len(server.chats()) == 2 * (160 + 4)


def test_all_streams_are_open_at_once_even_with_fewer_samples():
    streams, everyone, arrived = 150, threading.Event(), count(1)

    def wait_for_all(request):
        if request["max_tokens"] != OUTPUT_TOKENS:
            return reply(request)
        if next(arrived) == streams:
            everyone.set()
        return reply(request, before=[everyone])

    with chat_server(wait_for_all) as server:
        result = prefilltap(*arguments(server.url, concurrencies=streams), "--warm-up", 0, "--timeout", "25s")

    assert rows("samples", "errors") == [("150", "0")]
    assert "one call is sent for each stream" in result.stderr


def test_failed_calls_are_counted_and_are_in_no_percentile():
    numbers = count()

    def flaky(request):
        return refusal(429, "Slow down") if next(numbers) % 2 else reply(request, before=[0.1])

    with chat_server(flaky) as server:
        result = prefilltap(*arguments(server.url, samples=6), "--ttft-slo", "1m")

    assert result.exit_code == 0
    assert rows("samples", "errors") == [("6", "3")]
    assert float(rows()[0]["total_p50_ms"]) >= 100
    assert "At concurrency 1, 3 of 6 calls failed." in " ".join(result.stdout.split())
    assert "answered 429: Slow down" in result.stderr


def test_a_sweep_in_which_all_fails_has_empty_figures_and_fails():
    with chat_server(
        lambda r: refusal(503, "Busy") if r["max_tokens"] == OUTPUT_TOKENS else reply(r)
    ) as server:
        result = prefilltap(*arguments(server.url))

    assert result.exit_code == 1
    assert "No call succeeded" in result.stderr
    assert rows("errors", "ttft_p50_ms", "decode_tps") == [("2", "", "")]


def test_a_call_that_fails_after_a_low_count_keeps_the_servers_reason():
    low_count = event(choices=[], usage={"prompt_tokens": 10, "completion_tokens": 1})
    failure = Script([token(), low_count, event(error={"code": "overloaded"})])
    with chat_server(lambda r: failure if r["max_tokens"] == OUTPUT_TOKENS else reply(r)) as server:
        result = prefilltap(*arguments(server.url), "--warm-up", 0)

    assert "overloaded" in result.stderr and "too long" not in result.stderr


def test_a_length_that_is_too_long_ends_the_sweep_and_keeps_the_rows_before():
    with simulated_server(context_tokens=1000) as url:
        result = prefilltap(*arguments(url, "64,2000,4000"), "--json")

    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith("Error: At 2,000 input tokens: The prompt is too long")
    assert rows("input_length") == [("64",)]
    assert json.loads(result.stdout)["complete"] is False


def test_a_false_start_spares_the_earlier_file():
    Path("sweep.csv").write_text("earlier")
    with refusing_url() as url:
        assert "connection refused" in only_line(prefilltap(*arguments(url), "-o", "sweep.csv"))

    assert Path("sweep.csv").read_text() == "earlier"


def test_a_collector_that_takes_nothing_is_named_and_the_file_is_not(caplog):
    with chat_server() as server, refusing_url() as collector:
        prefilltap(*arguments(server.url), "--traces", "t.jsonl", "--endpoint", collector)

    assert len(Files(["t.jsonl"]).calls()) == 2
    assert f"2 call(s) did not reach {collector}" in caplog.text and "t.jsonl" not in caplog.text


def test_a_second_sweep_takes_another_name():
    Path("sweep.csv").write_text("earlier")
    with chat_server() as server:
        result = prefilltap(*arguments(server.url))

    assert Path("sweep.csv").read_text() == "earlier"
    assert "Wrote sweep-2.csv" in result.stderr and Path("sweep-2.csv").exists()


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=12),
    st.integers(0, 80),
    st.integers(0, 3),
    st.sampled_from([Slo(5.5, None), Slo(None, 5.5), Slo(5.5, 5.5), Slo(8.5, 2.5)]),
)
def test_a_row_meets_an_slo_exactly_when_a_report_would_say_so(slow, fast, errors, slo):
    tally, calls = Tally(), slow + [(1, 1)] * fast
    tally.judged.extend(seconds for call in calls for seconds in call)
    tally.succeeded, tally.failures["refused"] = len(calls), errors
    counts = {"input_length": 1, "concurrency": 1, "samples": tally.sent, "errors": errors}
    row = Row(**counts, ttft_p95_ms=1, tpot_p95_ms=1, slos_met_ms=tightest_slos(tally))

    seconds = np.transpose([*calls, *[(math.inf, math.inf)] * errors])
    met = meets(seconds, np.array([[slo.ttft], [slo.tpot]], float))
    assert (breach(row, slo) is not None) == is_missed(met.sum(), len(met))


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_loses_no_finished_row():
    reached, never = threading.Event(), threading.Event()

    def hang_on_long_prompts(request):
        if len(prompt_of(request).split()) < 500:
            return reply(request)
        reached.set()
        return reply(request, before=[never])

    with chat_server(hang_on_long_prompts) as server:
        command = [sys.executable, "-m", "otel_prefilltap", *arguments(server.url, "64,512", "1,2")]
        with subprocess.Popen(
            [*command, "--warm-up", "0", "--traces", "t.jsonl"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            assert reached.wait(60)
            before = rows("input_length", "concurrency")
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=25)
        never.set()

    assert before == rows("input_length", "concurrency") == [("64", "1"), ("64", "2")]
    assert process.returncode == 130
    assert "TTFT" in stdout and "Traceback" not in stderr
    assert sorted(call.outcome for call in Files(["t.jsonl"]).calls()) == ["cancelled"] + ["ok"] * 4


def test_a_models_name_stays_text():
    name = "=1+1</script><b>[red]\x1b[2J"
    with chat_server() as server:
        result = prefilltap(*arguments(server.url), "--model", name, "--html", "s.html")

    assert rows("model") == [(r"'=1+1</script><b>[red]\x1b[2J",)]
    assert r"[red]\x1b[2J" in result.stdout
    assert "</script><b>" not in Path("s.html").read_text()


@pytest.mark.parametrize("lengths", ["", "0", "64,x", "-1", "1.5", "1,000", "99999999"])
def test_a_bad_list_is_refused(lengths):
    with refusing_url() as url:
        result = prefilltap(*arguments(url, lengths))

    assert result.exit_code == 2
    assert "is not a whole number" in result.stderr


def test_without_token_counts_the_gap_between_chunks_stands_in_and_says_so():
    with chat_server(lambda request: reply(request, gap=0.05, usage=None)) as server:
        result = prefilltap(*arguments(server.url), "--tpot-slo", "1ms")

    [(tokens_per_second, gap_ms)] = rows("decode_tps", "chunk_interval_p50_ms")
    assert tokens_per_second == "" and float(gap_ms) > 1
    assert "~" in result.stdout and "time per chunk p95 is" in " ".join(result.stdout.split())
    assert "timed by the chunk" in result.stderr
    assert "met up to" in prefilltap("sweep", "--from", "sweep.csv", "--tpot-slo", "60s").stdout


@pytest.mark.parametrize("step", [0, 1])
def test_counts_that_do_not_follow_the_prompt_do_not_set_its_length(step):
    counts = count(12, step)
    with chat_server(lambda request: reply(request, count=lambda text: next(counts))) as server:
        result = prefilltap(*arguments(server.url))

    assert result.exit_code == 0 and "do not follow the prompt" in result.stderr
    assert len(prompt_of(server.chats()[-1]).split()) == 64
