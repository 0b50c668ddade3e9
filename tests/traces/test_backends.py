import re
import socket
import time
from datetime import datetime, timezone
from functools import partial

import pytest

from otel_prefilltap import _names as names
from otel_prefilltap._traces.backends.jaeger import Jaeger
from otel_prefilltap._traces.backends.tempo import Tempo
from otel_prefilltap._traces.calls import ReadSummary
from otel_prefilltap._traces.documents import calls_among
from tests.support.traces import EPOCH_S, call, figures, in_flight, mixed, spaced
from tests.traces.fakes import FakeJaeger, FakeTempo, serving

BACKENDS = {
    "jaeger-ui": ("--jaeger", partial(FakeJaeger, ui_api=True)),
    "jaeger-v3": ("--jaeger", partial(FakeJaeger, ui_api=False)),
    "jaeger-v3-snake-case": ("--jaeger", partial(FakeJaeger, ui_api=False, snake_case=True)),
    "tempo": ("--tempo", FakeTempo),
}


def window(first_s=-10, last_s=3600):
    since, until = (datetime.fromtimestamp(EPOCH_S + s, timezone.utc).isoformat() for s in (first_s, last_s))
    return "--since", since, "--until", until


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


def test_a_backend_with_small_replies_gives_the_same_figures_as_the_file(backend, report):
    stalled = [call("hooli", 200, decode=3, stalls=[(201, 2)]), call("globex", 200.99, prefill=2)]
    (flag, fake), calls = backend, mixed() + stalled
    with serving(fake(calls, max_limit=30)) as url:
        live = report(flag, url, *window(-30 * 86400), "--traces-per-query", 30)

    assert figures(live) == figures(report(calls))
    assert live["complete"] and any(pair["stalled"] for pair in live["blame"])


def test_a_crowd_in_one_instant_is_fetched_with_a_higher_limit(backend, report):
    flag, fake = backend
    with serving(fake(spaced(25, every=0))) as url:
        live = report(flag, url, *window(-1, 1), "--traces-per-query", 10)

    assert (live["requests"], live["complete"]) == (25, True)


def test_a_crowd_over_the_backends_limit_is_never_shown_as_whole(backend, report, run):
    flag, fake = backend
    with serving(fake(spaced(25, every=0, queue=0.1), max_limit=10)) as url:
        arguments = (flag, url, *window(-1, 1), "--traces-per-query", 10)
        live = report(*arguments)
        gated = run(*arguments, "--ttft-slo", "9s", "--fail-under", "90", exit_code=1)

    assert (live["requests"], live["complete"], live["unexplained"]) == (10, False, [])
    assert live["diagnosis"].startswith("Incomplete")
    assert gated.output.startswith("! Incomplete") and "cannot be confirmed" in gated.output


@pytest.mark.parametrize(("every", "requests"), [(2, 45), (0, 20)])
def test_a_limit_that_the_backend_applies_without_a_word_is_noticed(backend, every, requests, report):
    flag, fake = backend
    with serving(fake([call(at=-5), *spaced(45, every=every)], silent_limit=20)) as url:
        live = report(flag, url, *window())

    assert (live["requests"], live["complete"]) == (1 + requests, requests == 45)


def test_a_round_number_of_traces_in_one_instant_is_whole(backend, report):
    flag, fake = backend
    with serving(fake(spaced(20, every=0))) as url:
        live = report(flag, url, *window())

    assert (live["requests"], live["complete"]) == (20, True)


def test_only_the_service_and_window_asked_for_are_counted(backend, report):
    (flag, fake), service = backend, 'a" } || { true \\ é'
    shared_trace = "f" * 32
    calls = [call(at=at, service=service, trace_id=shared_trace) for at in (5, 500)]
    with serving(fake([*calls, call(at=6, trace_id=shared_trace), call(at=7)])) as url:
        assert report(flag, url, *window(0, 10), "--service", service)["requests"] == 1


def test_credentials_are_sent_and_never_printed(backend, run, report):
    flag, fake = backend
    tenant_header = "X-Scope-OrgID" if flag == "--tempo" else "x-tenant"
    required = {tenant_header: "a|b", "Authorization": "Bearer secret", "x-team": "blue"}
    with serving(fake([call()], required_headers=required)) as url:
        given = ("--org-id", "a|b", "-H", "x-team: blue")
        allowed = report(flag, url, *window(), *given, env={"PREFILLTAP_TOKEN": "secret"})
        refused = run(flag, url.replace("//", "//me:secret@"), *window(), exit_code=2)

    assert allowed["requests"] == 1
    assert "401" in refused.output and "--org-id" in refused.output
    assert "secret" not in refused.output + str(allowed)


def test_an_empty_backend_says_which_window_was_searched(backend, run):
    flag, fake = backend
    with serving(fake([call()])) as url:
        output = run(flag, url, exit_code=2).output

    assert "No calls in" in output and "Searched from" in output


def test_a_refused_limit_names_the_option_to_lower(backend, run):
    flag, fake = backend
    with serving(fake([call()], max_limit=20)) as url:
        assert "--traces-per-query" in run(flag, url, exit_code=2).output


@pytest.mark.parametrize(
    ("flag", "other"), [("--tempo", FakeJaeger([], ui_api=True)), ("--jaeger", FakeTempo([]))]
)
def test_the_wrong_kind_of_server_is_named_as_the_cause(flag, other, run):
    with serving(other) as url:
        assert "Is this the URL of its query API" in run(flag, url, exit_code=2).output


def test_an_unreachable_backend_is_named(run):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"

        assert f"Cannot reach Jaeger at http://{address}" in run("--jaeger", address, exit_code=2).output


def test_an_unknown_service_lists_those_that_jaeger_has(run):
    with serving(FakeJaeger([call()], ui_api=False)) as url:
        assert "It has: chat" in run("--jaeger", url, "--service", "chta", exit_code=2).output


def test_an_agents_long_trace_is_read_whole_without_fetching_it(report):
    tempo = FakeTempo(spaced(150, every=1, trace_id="a" * 32), max_spans=3)
    with serving(tempo) as url:
        live = report("--tempo", url, *window())

    assert (live["requests"], live["complete"]) == (150, True)
    assert set(tempo.requests) == {"/api/search"}


@pytest.mark.parametrize(("is_partial", "requests"), [(False, 120), (True, 10)])
def test_a_trace_with_more_calls_than_tempo_lists_is_fetched_whole(is_partial, requests, report):
    class Ungrouped(FakeTempo):
        _PIECE_NS = 10**30

        def _search(self, query):
            return super()._search(query | {"q": query["q"].replace(" | by(span:id)", "")})

    calls = spaced(120, every=1, trace_id="a" * 32)
    tempo = Ungrouped(calls, partial=is_partial)
    with serving(tempo) as url:
        live = report("--tempo", url, *window())

    assert (live["requests"], live["complete"]) == (requests, not is_partial)
    assert tempo.requests.count("/api/v2/traces/" + "a" * 32) == 1


@pytest.mark.parametrize(("limit", "complete"), [(1000, True), (20, False)])
def test_a_backend_that_ignores_the_window_is_not_asked_for_every_instant(limit, complete, report):
    class Timeless(FakeJaeger):
        def _find(self, *conditions):
            assert len(self.requests) < 30
            return super()._find(*conditions[:-3], 0, 2**62, conditions[-1])

    with serving(Timeless(spaced(20), ui_api=True)) as url:
        live = report("--jaeger", url, *window(), "--traces-per-query", limit)

    assert (live["requests"], live["complete"]) == (20, complete)


def test_a_tempo_without_select_or_the_v2_api_gives_the_same_figures_as_the_file(report):
    class Older(FakeTempo):
        def answer(self, path, query):
            if path == "/api/search":
                return self._search(
                    query | {"q": re.sub(r"select.*", "select(span.prefilltap.outcome)", query["q"])}
                )
            if path.startswith("/api/traces/"):
                _, reply = super().answer(path.replace("/api", "/api/v2"), query)
                return 200, {"batches": reply["trace"]["resourceSpans"]}
            return 404, "404 page not found"

    calls = mixed()[-24:]
    with serving(Older(calls)) as url:
        live = report("--tempo", url, *window())

    assert figures(live) == figures(report(calls)) and live["complete"]


def test_a_backend_under_load_is_asked_again(backend, report, run):
    flag, fake = backend
    with serving(fake(spaced(3), overloads=[429, None, 503, 500, 502])) as url:
        assert report(flag, url, *window())["requests"] == 3
    with serving(fake(spaced(3), overloads=[503] * 99)) as url:
        assert "answered 503" in run(flag, url, *window(), exit_code=2).output


def test_a_tempo_that_allows_only_short_searches_is_asked_in_parts(report):
    with serving(FakeTempo(spaced(30), max_seconds=600)) as url:
        live = report("--tempo", url, *window())

    assert (live["requests"], live["complete"]) == (30, True)


@pytest.mark.parametrize("since", ["29s", "30s", "31s", "60s", "61s"])
def test_a_window_that_tempo_hides_is_explained_and_not_refused(since, run):
    with serving(FakeTempo([call(at=time.time() - EPOCH_S - 600)])) as url:
        output = " ".join(run("--tempo", url, "--since", since, exit_code=2).output.split())

    assert "No calls in" in output and "hides the last 30 seconds" in output


def test_a_busy_tempo_is_read_whole_up_to_what_it_hides(report):
    calls = spaced(200, at=time.time() - EPOCH_S - 240, every=1)
    with serving(FakeTempo(calls)) as url:
        live = report("--tempo", url, "--since", "5m", "--traces-per-query", 20)

    assert (live["requests"], live["complete"]) == (200, True)


def test_calls_that_are_running_or_began_long_before_the_window_are_read(backend):
    (flag, fake), running = backend, call("running", 90, decode=8)
    calls = [call("long", -2000, decode=2050), call("over", -200), call(at=5), in_flight([running], 98)]
    since, until = (datetime.fromisoformat(moment) for moment in window(0, 80)[1::2])
    with serving(fake(calls)) as url:
        source = (Tempo if flag == "--tempo" else Jaeger)(url=url, since=since, until=until)
        found = calls_among(source.read(ReadSummary(), lambda _: None))

    assert [(it.tenant, it.outcome) for it in found] == [
        ("long", "ok"),
        ("acme", "ok"),
        ("running", "running"),
    ]


def test_a_call_is_found_by_its_ids_without_reading_the_rest(backend):
    flag, fake = backend
    wanted = call("wanted", 5, attributes={names.RESPONSE_ID: 'chat"1'})
    since, until = (datetime.fromisoformat(moment) for moment in window()[1::2])
    with serving(server := fake([*spaced(30), wanted])) as url:
        source = (Tempo if flag == "--tempo" else Jaeger)(
            url=url, since=since, until=until, traces_per_query=2
        )
        by_trace = source.find(trace_id=wanted[0]["trace_id"].lstrip("0").upper())
        by_response = source.find(response_id='chat"1')
        assert len(server.requests) <= 4
        assert source.find(trace_id="f" * 32) == source.find(response_id="other") == []

    assert [it.tenant for it in by_trace] == [it.tenant for it in by_response] == ["wanted"]
