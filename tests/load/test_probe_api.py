import asyncio
import subprocess
import sys

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_prefilltap import Breakdown, LoadError, Probe, decompose
from otel_prefilltap._demo.simulator import MODEL, simulated_server
from otel_prefilltap._load.client.address import Address
from tests.load.servers import chat_server, prefilltap, refusal, reply
from tests.support.apps import run_app
from tests.support.server import refusing_url, serve

PHASES = ["network", "queue", "prefill", "decode"]
WITHOUT_THE_EXTRA = """
import asyncio, sys
sys.modules.update(dict.fromkeys(["aiohttp", "click", "duckdb", "httptools", "numpy", "plotly", "rich"]))
from otel_prefilltap import Probe, decompose
print(*decompose(asyncio.run(Probe(sys.argv[1]).run("m", "Hi", max_tokens=3)), network_rtt_ms=0).share())
"""


def slow_start(request):
    return reply(request, before=[0.3], gap=0.01, timings={"prompt_ms": 100})


@pytest.fixture(scope="module")
def result():
    with chat_server(slow_start) as server:
        return asyncio.run(Probe(server.url).run("m", "Hello there", max_tokens=4))


def test_a_call_is_cut_where_the_server_says(result):
    phases = decompose(result)

    assert isinstance(phases, Breakdown) and phases.source == "server"
    assert phases.durations["prefill"] == pytest.approx(0.1)
    assert phases.ttft >= 0.3
    assert sum(phases.share().values()) == pytest.approx(1)
    assert (result.reply.input_tokens, result.reply.output_tokens) == (2, 4)


def test_a_given_round_trip_comes_out_of_the_queue(result):
    near, far = (decompose(result, network_rtt_ms=rtt).durations for rtt in (0, 50))

    assert far["network"] - near["network"] == pytest.approx(0.05)
    assert near["queue"] - far["queue"] == pytest.approx(0.05)
    assert far["prefill"] == near["prefill"]


@given(st.floats(0, 1e6))
def test_no_round_trip_changes_the_total_or_decode(result, rtt):
    durations = decompose(result, network_rtt_ms=rtt).durations

    assert min(durations.values()) >= 0
    assert sum(durations.values()) == pytest.approx(result.total)
    assert durations["decode"] == result.durations["decode"]


@pytest.mark.parametrize("rtt", [-1, float("nan"), float("inf")])
def test_an_impossible_round_trip_is_refused(result, rtt):
    with pytest.raises(ValueError, match="network_rtt_ms"):
        decompose(result, network_rtt_ms=rtt)


def test_one_call_with_no_timing_claims_no_queue():
    with simulated_server(report_metrics=False) as url:
        result = asyncio.run(Probe(url).run(MODEL, "Hello", max_tokens=2))

    assert result.source == "unknown"
    assert decompose(result, network_rtt_ms=1).share()["queue"] == 0


def test_the_prompt_goes_as_it_is_with_the_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("PREFILLTAP_API_KEY", "sk-from-env")
    with chat_server() as server:
        asyncio.run(Probe(server.url).run("m", "Grüß dich"))

    assert ("authorization", "Bearer sk-from-env") in server.requests[0].headers
    assert server.chats() == [
        {
            "model": "m",
            "messages": [{"role": "user", "content": "Grüß dich"}],
            "stream": True,
            "max_tokens": 256,
            "stream_options": {"include_usage": True},
        }
    ]


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "openai"),
        ("https://eu.api.openai.com/v1", "openai"),
        ("https://gateway.test:443/other/v1", "openai"),
        ("http://api.openai.com/v1", "ours"),
        ("https://notapi.openai.com.test/v1", "ours"),
        ("http://gateway.test/v1", "ours"),
        ("https://gateway.test:8443/v1", "ours"),
    ],
)
def test_openais_key_is_for_openai_and_its_base_url_alone(monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("PREFILLTAP_API_KEY", "ours")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.test/v1")

    assert Address(url).headers["authorization"] == f"Bearer {key}"


def test_openais_key_does_not_reach_another_server_and_a_401_says_why(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    with chat_server(lambda _: refusal(401, "No key")) as server:
        with pytest.raises(LoadError, match="set PREFILLTAP_API_KEY"):
            asyncio.run(Probe(server.url).run("m", "Hi"))
        for command in (["probe"], ["sweep"], ["demo"]):
            assert prefilltap(*command, "--base-url", server.url, "--model", "m").exit_code == 1

    assert len(server.requests) == 4 and "sk-for-openai" not in repr(
        [each.headers for each in server.requests]
    )


def test_a_probe_serves_one_event_loop_after_another():
    with chat_server() as server:
        probe = Probe(server.url)
        results = [
            anyio.run(probe.run, "m", "Hi", 2, backend=name) for name in ("asyncio", "trio", "asyncio")
        ]

    assert [result.outcome for result in results] == ["ok"] * 3


def test_calls_at_once_do_not_disturb_each_other():
    async def main(probe):
        return await asyncio.gather(*(probe.run("m", "Hi", tokens) for tokens in range(2, 8)))

    with chat_server(lambda request: reply(request, gap=0.01)) as server:
        results = asyncio.run(main(Probe(server.url)))

    assert [result.reply.output_tokens for result in results] == list(range(2, 8))


def test_a_failure_raises_one_line_without_the_key():
    with (
        chat_server(lambda _: refusal(401, "Bad key sk-secret")) as server,
        pytest.raises(LoadError) as caught,
    ):
        asyncio.run(Probe(server.url, "sk-secret").run("m", "Hi"))

    assert "refused the API key (401)" in str(caught.value)
    assert "secret" not in repr(caught.value)


def test_a_refused_connection_is_named():
    with refusing_url() as url, pytest.raises(LoadError, match="connection refused"):
        asyncio.run(Probe(url).run("m", "Hi"))


def test_it_needs_nothing_of_the_cli_extra():
    with chat_server() as server:
        run = subprocess.run(
            [sys.executable, "-c", WITHOUT_THE_EXTRA, server.url], capture_output=True, text=True
        )

    assert run.stdout.split()[:4] == PHASES, run.stderr


def test_a_processs_first_call_holds_no_start_up_and_its_shares_add_up(tmp_path):
    code = """
        import asyncio, os, sys, time
        from otel_prefilltap import Probe
        imported_at = []
        sys.addaudithook(lambda event, _: event == "import" and imported_at.append(time.perf_counter()))
        call = asyncio.run(Probe(os.environ["URL"]).run("m", "Hi"))
        assert not [at for at in imported_at if call.timeline.started_at < at < call.timeline.ended_at]
        call.cuts.append(("client_lag", call.timeline.ended_at + 1))
        call.timeline.ended_at += 1
        assert abs(sum(call.share().values()) - 1) < 1e-9
        """
    with serve() as server:
        run_app(tmp_path, code, prelude="", URL=server.url)
