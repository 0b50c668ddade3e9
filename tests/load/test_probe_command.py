import json
import re
import time
from itertools import count

import pytest

from otel_prefilltap._demo.simulator import simulated_server
from otel_prefilltap._traces.files import Files
from tests.load.servers import chat_server, only_line, prefilltap, prompt_of, refusal, reply
from tests.support.server import CUT, DONE, ROLE, Script, document, event, refusing_url, serve, token

pytestmark = pytest.mark.real_time

SHORT = ("--max-tokens", 5)


def probe(url, *arguments, **options):
    return prefilltap("probe", "--base-url", url, *SHORT, *arguments, **options)


def measured(answer, *arguments):
    with chat_server(answer) as server:
        result = probe(server.url, "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def only_measured(answer):
    """Warm-up calls get a plain reply."""
    return lambda request: answer(request) if request["max_tokens"] == SHORT[1] else reply(request)


def test_it_prints_the_phases_the_rates_and_what_to_change():
    with simulated_server(prefill_s_per_token=0.001) as url:
        result = probe(url, "--input-length", 700)

    assert result.exit_code == 0
    for name in ("network", "queue", "prefill", "decode", "total"):
        assert re.search(rf"^{name} +[\d,.]+ +[<>]?\d+%", result.stdout, re.MULTILINE)
    for words in ("simulated on vllm", "700 input, 5 output", "reported by the server", "ms, measured"):
        assert words in result.stdout
    assert "The largest phase is prefill" in result.stdout
    assert "Change: Shorten the prompts" in result.stdout


def test_it_cites_the_rate_of_accepted_drafts_and_says_that_made_up_prompts_skew_it():
    timings = {"prompt_ms": 0.01, "draft_n": 100, "draft_n_accepted": 1}

    summary = measured(lambda request: reply(request, gap=0.05, timings=timings))

    assert "already on, and 1% of its draft tokens" in summary["advice"][0]
    assert any("Made-up prompts skew that" in warning for warning in summary["warnings"])


def test_the_phases_of_several_calls_add_up():
    summary = measured(lambda request: reply(request, gap=0.02), "--samples", 3)

    assert (summary["samples"], summary["errors"], summary["calibration_calls"]) == (3, 0, 0)
    assert sum(summary["durations_ms"].values()) == pytest.approx(summary["total_ms"], abs=0.01)
    assert sum(summary["share"].values()) == pytest.approx(1)
    assert summary["percentiles_ms"]["total"]["n"] == 3


def test_a_given_round_trip_is_in_the_output_and_in_the_traces(tmp_path):
    traces = tmp_path / "t.jsonl"
    summary = measured(
        only_measured(lambda request: reply(request, before=[0.3])),
        "--network-rtt-ms",
        80,
        "--traces",
        traces,
    )

    [call] = Files([traces]).calls()
    assert (summary["network_rtt_ms"], summary["network_rtt_source"]) == (80, "given")
    assert summary["durations_ms"]["network"] >= 80
    assert call.network * 1000 == pytest.approx(summary["durations_ms"]["network"], abs=0.01)


def test_traces_go_out_over_otlp():
    with serve(Script([])) as collector:
        measured(reply, "--endpoint", collector.url)

    [export] = collector.requests
    assert export.path == "/v1/traces"
    assert export.body.count(b"prefilltap.outcome") == 1


def test_a_server_with_no_timing_is_calibrated_with_a_few_small_calls():
    with chat_server(lambda request: reply(request, timings=None)) as server:
        result = probe(server.url, "--json", "--input-length", 5000)

    *extra, last = server.chats()
    summary = json.loads(result.stdout)
    assert f"{summary['calibration_calls']} small extra calls were sent to calibrate" in result.stderr
    assert len(extra) == summary["calibration_calls"] + summary["warm_up_calls"] <= 10
    assert max(len(prompt_of(request).split()) for request in extra) <= 512
    assert len(prompt_of(last).split()) == 5000


def test_a_wait_that_cannot_be_split_is_not_called_prefill():
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 99,
        "completion_tokens_details": {"reasoning_tokens": 94},
    }
    summary = measured(
        only_measured(lambda request: reply(request, before=[0.5], usage=usage, timings=None)),
        "--prompt",
        "Hi",
    )

    assert (summary["source"], summary["bottleneck"]) == ("unknown", "unsplit")
    assert summary["share"]["prefill"] == 0


def test_a_prompt_of_ones_own_is_sent_unchanged_and_a_cache_hit_is_told():
    text = "Summarise this text. " * 50
    with chat_server(lambda request: reply(request, cached=128)) as server:
        result = probe(server.url, "--prompt", "-", input=text)

    assert prompt_of(server.chats()[-1]) == text
    assert "ignore_eos" not in server.chats()[-1]
    assert "128 of 150 input tokens came from the prefix cache" in result.stderr


def test_failures_are_counted_beside_the_percentiles():
    numbers = count()
    summary = measured(
        lambda request: reply(request) if next(numbers) % 2 else refusal(503, "Overloaded"), "--samples", 4
    )

    assert (summary["samples"], summary["errors"], summary["percentiles_ms"]["total"]["n"]) == (4, 2, 2)
    assert "2 of 4 calls failed" in summary["warnings"][0]


def test_a_short_reply_is_reported_as_it_was():
    summary = measured(lambda request: reply(request, tokens=2))

    assert summary["output_tokens"] == 2
    assert any("after 2 tokens on average, not the 5 asked" in warning for warning in summary["warnings"])


def test_chunks_are_not_taken_for_tokens():
    summary = measured(only_measured(lambda request: reply(request, gap=0.02, usage=None)))

    assert summary["output_tokens"] is summary["decode_tps"] is None


def test_a_reply_that_is_not_streamed_has_no_first_token():
    whole = {
        "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
        "usage": {"completion_tokens": 5},
    }
    summary = measured(only_measured(lambda _: document(whole)))

    assert summary["ttft_ms"] is None
    assert any("No token was streamed" in warning for warning in summary["warnings"])


def test_an_engine_that_takes_any_name_is_asked_by_ours_and_reported_by_its_own():
    with chat_server(lambda request: reply(request | {"model": "real.gguf"})) as server:
        result = probe(server.url, "--model", "alias", "--json")

    assert {request["model"] for request in server.chats()} == {"alias"}
    assert json.loads(result.stdout)["model"] == "real.gguf"
    assert "answers with the model 'real.gguf', not 'alias'" in result.stderr


def test_a_server_that_hangs_up_unannounced_fails_no_measured_call():
    with chat_server() as server:

        class HangsUpSoon(server.RequestHandlerClass):
            def handle(self):
                self.handle_one_request()
                time.sleep(0.02)

        server.RequestHandlerClass = HangsUpSoon
        result = probe(server.url, "--samples", 6, "--json")

    assert json.loads(result.stdout)["errors"] == 0


def test_fields_that_a_server_refuses_are_given_up():
    def strict(request):
        if "max_tokens" in request:
            return refusal(400, "Use 'max_completion_tokens' instead.")
        return refusal(400, "Extra inputs are not permitted") if "ignore_eos" in request else reply(request)

    assert measured(strict)["output_tokens"] == 5


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_base_url_is_taken_as_people_type_it(path):
    with chat_server() as server:
        assert probe(server.url.removeprefix("http://") + path).exit_code == 0

    assert server.requests[0].path == "/v1/models"
    assert server.requests[1].path == "/v1/chat/completions"
    assert server.chats()[0]["model"] == "m"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "other"], "does not serve the model 'other'. It serves simulated."),
        (["--input-length", 9000], "The prompt is too long for the server (400)"),
    ],
)
def test_a_wrong_set_up_gets_one_line(arguments, words):
    with simulated_server() as url:
        assert words in only_line(probe(url, *arguments))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "wants an API key (401)"), (["--api-key", "wrong", "--model", "m"], "refused the API key (401)")],
)
def test_a_missing_or_wrong_key_gets_one_line(arguments, words):
    with serve(refusal(401, "No")) as server:
        assert words in only_line(probe(server.url, *arguments))


@pytest.mark.parametrize("arguments", [[], ["--model", "m"]])
def test_a_refused_connection_gets_one_line(arguments):
    with refusing_url() as url:
        assert "connection refused" in only_line(probe(url, *arguments))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (Script([ROLE, token(), CUT]), "broke"),
        (Script([ROLE, token()]), "cut its reply short"),
        (Script([ROLE, DONE]), "no output"),
        (Script([event(error={"type": "overloaded"}), DONE]), "error inside its reply (overloaded)"),
        (
            Script([b"<html>Hello</html>"], headers={"content-type": "text/html"}),
            "not with a chat completion",
        ),
        (Script([], status=308, headers={"location": "/v2"}), "redirects elsewhere"),
        (refusal(500, "One\nTwo \x1b[2J"), r"answered 500: One Two \x1b[2J."),
    ],
)
def test_a_broken_reply_gets_one_line(script, words):
    with chat_server(only_measured(lambda _: script)) as server:
        assert words in only_line(probe(server.url))


def test_a_prompt_that_the_server_cuts_is_too_long():
    with chat_server(
        lambda request: reply(request, count=lambda text: min(len(text.split()), 200))
    ) as server:
        assert "read only 200 of 1,000 tokens" in only_line(probe(server.url, "--input-length", 1000))


def test_a_missing_certificate_file_gets_one_line(tmp_path):
    with refusing_url() as url:
        assert "SSL_CERT_FILE" in only_line(probe(url, env={"SSL_CERT_FILE": str(tmp_path / "none.pem")}))


def test_a_call_that_hangs_times_out():
    with chat_server(lambda _: Script([30])) as server:
        assert "before the timeout" in only_line(probe(server.url, "--timeout", "200ms"))


def test_no_secret_is_printed_or_saved(tmp_path):
    numbers, traces = count(), tmp_path / "t.jsonl"
    leak = refusal(500, "Bearer sk-secret-key at ?token=secret-query")
    with chat_server(only_measured(lambda request: leak if next(numbers) else reply(request))) as server:
        url, env = f"{server.url}/v1?token=secret-query", {"PREFILLTAP_API_KEY": "sk-secret-key"}
        result = probe(
            url, "--samples", 2, "--prompt", "secret prompt", "--traces", traces, "--json", env=env
        )

    assert ("authorization", "Bearer sk-secret-key") in server.requests[-1].headers
    assert server.requests[-1].path.endswith("?token=secret-query")
    assert "answered 500" in result.stderr
    assert "secret" not in result.stdout + result.stderr + traces.read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--network-rtt-ms", "nan"],
        ["--samples", 0],
        ["--prompt", " "],
        ["--prompt", "Hi", "--input-length", 9],
        ["--api-key", "two\nlines"],
        ["--base-url", "ftp://127.0.0.1"],
    ],
)
def test_bad_options_send_nothing(arguments):
    with chat_server() as server:
        assert probe(server.url, *arguments).exit_code == 2

    assert not server.requests
