import json
import re
from datetime import datetime, timezone

import pytest
from click.testing import CliRunner
from pytest import approx
from rich.cells import cell_len

from otel_prefilltap import _names as names
from otel_prefilltap._analysis.analysis import analysed
from otel_prefilltap._analysis.explain.calls import explain_rows
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._cli.app import app
from otel_prefilltap._traces.files import Files
from tests.show.samples import HOSTILE, retried
from tests.support import recordings
from tests.support.traces import EPOCH_S, bursts, call, spaced, timed_out
from tests.traces.fakes import serving
from tests.traces.test_backends import BACKENDS, window

TRACE = "00ab" + "7" * 28
USUAL = spaced(10, every=10, attributes={names.OUTPUT_TOKENS: 11})


@pytest.fixture
def explain(write):
    def explain(*arguments, exit_code=0):
        arguments = [write(argument) if isinstance(argument, list) else argument for argument in arguments]
        result = CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout)["calls"] if "--json" in arguments else result.output

    return explain


def time_at(seconds, form="%Y-%m-%dT%H:%M:%S"):
    return datetime.fromtimestamp(EPOCH_S + seconds, timezone.utc).strftime(form)


def slowest_of(tenant, calls):
    own = [spans[0] for spans in calls if spans[0]["attributes"][names.TENANT] == tenant]
    return max(own, key=lambda span: span["attributes"][names.TTFT])


@pytest.mark.parametrize("timings", [True, False])
def test_on_a_real_scheduler_the_first_call_named_was_in_the_way(timings, tmp_path, explain):
    path = tmp_path / "rig.jsonl"
    truths = recordings.trace("rig/bursts", path, workers=4, timings=timings)
    chats = [truth for truth in truths.values() if truth.tenant in ("acme", "initech")]
    slowest = sorted(chats, key=lambda truth: -truth.ttft)[:20]
    # As the command does for each, but reading the traces once.
    with analysed(Files([str(path)]), Options()) as analysis:
        row_of = {
            row["span_id"]: row["rowid"] for row in analysis.store.rows("SELECT rowid, span_id FROM calls")
        }
        explained = explain_rows(analysis.lost, [row_of[truth.span_id] for truth in slowest], 1)
    named = [truths[call.delayed_by[0].span_id] for call in explained]

    assert sum(first.id in truth.delayed_by for first, truth in zip(named, slowest, strict=True)) >= 18
    [printed] = explain(path, "--trace", slowest[0].trace_id, "--json")
    assert printed["delayed_by"][0]["trace_id"] == named[0].trace_id


def test_a_call_is_drawn_with_those_in_its_way_and_their_trace_ids(explain):
    calls = bursts()
    trace_id = slowest_of("acme", calls)["trace_id"]
    output, [found] = explain(calls, "--trace", trace_id), explain(calls, "--trace", trace_id, "--json")
    seconds = [other["seconds"] for other in found["delayed_by"]]

    assert re.search(r"in the queue, mostly behind \d calls of globex", " ".join(output.split()))
    assert "For acme a first token usually takes 60ms" in output
    assert re.search(r"^this call +─?░{30,}█+▒+>?$", output, re.MULTILINE)
    assert re.search(r"^1\. globex .*█{10}", output, re.MULTILINE)
    assert found["delayed_by"][0]["trace_id"] in output and len(output.splitlines()) <= 40
    assert seconds == sorted(seconds, reverse=True)
    assert sum(seconds) + found["unexplained"] == approx(found["phases"]["queue"], abs=0.06)


@pytest.mark.parametrize("flag", BACKENDS)
def test_a_backend_is_asked_only_for_the_minutes_around_the_call(flag, explain):
    calls, (option, fake) = bursts(), BACKENDS[flag]
    slowest = slowest_of("acme", calls)
    slowest["attributes"][names.RESPONSE_ID] = "chatcmpl-1"
    [expected] = explain(calls, "--response-id", "chatcmpl-1", "--json")
    with serving(fake([*calls, *spaced(50, at=1000, every=10)])) as url:
        found = [
            explain(option, url, "--trace", slowest["trace_id"].lstrip("0").upper(), "--json"),
            explain(option, url, "--response-id", "chatcmpl-1", *window(), "--json"),
            explain(option, url, "--tenant", "acme", "--at", time_at(expected["start"] - EPOCH_S), "--json"),
        ]

    for [it] in found:
        assert (it["span_id"], it["delayed_by"][0]["tenant"]) == (expected["span_id"], "globex")
        assert it["usual"]["calls"] <= 60  # and so none of acme's later calls


def test_a_time_finds_the_slowest_call_of_that_minute_on_the_day_of_the_traces(explain):
    minute = -EPOCH_S % 60 + 60
    calls = [call(at=minute - 30, queue=9), call(at=minute + 5), call(at=minute + 40, queue=2)]
    calls.append(call("globex", minute + 10, queue=5))
    [found] = explain(calls, "--tenant", "acme", "--at", time_at(minute, "%H:%M"), "--json")

    assert found["phases"]["queue"] == 2
    assert "This is the nearest" in explain(calls, "--tenant", "acme", "--at", time_at(minute + 61))


def test_a_time_alone_finds_the_slowest_call_of_any_tenant(explain):
    calls = [call("acme", queue=1), call("globex", queue=3), call(None, queue=2)]
    [found] = explain(calls, "--at", time_at(0), "--json")

    assert found["tenant"] == "globex"
    assert "No call" in explain(calls, "--at", time_at(0), "--service", "other", exit_code=2)


def test_an_app_without_tenants_reads_of_none(explain):
    [found] = explain(bursts(small=[None], heavy=None), "--at", time_at(4), "--json")

    assert re.search(r"mostly behind \d+ other calls? with", found["sentences"][0])
    assert found["sentences"][1].startswith("For calls with no tenant, a first token")


def test_an_agents_calls_are_all_shown_and_those_it_waited_for_are_marked(explain):
    steps = [(0, 1, "ok"), (1.2, 3, "ok"), (1.199, 0.5, "ok"), (4.3, 1, "ok"), (4.31, 1.01, "cancelled")]
    calls = [call(at=at, decode=decode, outcome=outcome, trace_id=TRACE) for at, decode, outcome in steps]
    found = explain(calls, "--trace", TRACE, "--json")
    marks = re.findall(r"^([* ]) \d\. small +[─█]", explain(calls, "--trace", TRACE), re.MULTILINE)

    assert [it["waited_for"] for it in found] == [True, False, True, True, False]
    assert "".join(marks) == "* ** "


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "It was no slower than usual: its first token took 60ms"),
        ({"queue": 2}, "2.00s of it in the queue, most of which no traced call explains."),
        ({"prefill": 2, "attributes": {names.INPUT_TOKENS: 9000}}, "its own prompt of 9,000 tokens."),
        ({"network": 2}, "2.00s of it on the network."),
        ({"pool_wait": 2}, "waiting for a free connection."),
        ({"prefill": 2, "source": "unknown"}, "did not show how much was queue"),
        ({"server": 2}, "Its reply, which was not streamed, took 2.01s"),
        ({"decode": 3, "stalls": [(201, 2)]}, "then its stream stalled for 2.00s, most of which no traced"),
        ({"decode": 3}, "then each token took 300ms."),
        (
            {"decode": 3, "attributes": {names.TPOT: 0.02, names.OUTPUT_TOKENS: 151}},
            "long reply of 151 tokens",
        ),
        ({"server": 1, "outcome": "error", "attributes": {names.ERROR_TYPE: "500"}}, "with HTTP 500 after"),
        ({"outcome": "truncated"}, "then it ended as truncated."),
        ({"server": 4, "outcome": names.RUNNING}, "It had waited 4.01s when last seen"),
        (
            {"attributes": {names.CLIENT_LAG: 2.0, names.LAG_BEFORE_FIRST_TOKEN: 2.0}},
            "2.00s of it in the app itself",
        ),
    ],
)
def test_each_way_of_being_slow_is_told_apart(given, words, explain):
    [found] = explain([*USUAL, call(at=200, trace_id=TRACE, **given)], "--trace", TRACE, "--json")

    assert words in found["sentences"][0]
    assert sum(found["phases"].values()) == approx(found["total"])


def test_a_timeout_and_a_retry_say_so(explain):
    calls = [timed_out(trace_id=TRACE), *retried(100)]

    assert "It failed with httpx.ReadTimeout after 5.01s" in explain(calls, "--trace", TRACE)
    assert "2.00s of it on earlier attempts" in explain(calls, "--trace", calls[-1][0]["trace_id"])


@pytest.mark.parametrize("tenant", HOSTILE[1:])
def test_names_stay_text(tenant, explain, hostile):
    output = explain(hostile, "--tenant", tenant, "--at", time_at(4))

    assert all(line.isprintable() and cell_len(line) <= 100 for line in output.split("\n"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "Say which call"),
        (("--trace", TRACE, "--response-id", "x"), "Say which call"),
        (("--tenant", "acme"), "needs a time"),
        (("--trace", "chatcmpl-1"), "Is this a --response-id?"),
        (("--trace", TRACE), "No call in"),
        (("--tenant", "acme", "--at", "noon"), "neither an age"),
        (("--tenant", "acne", "--at", "14:05"), "The tenants are acme"),
        (("--tenant", "acme", "--at", time_at(7200)), f"They run from {time_at(0, '%Y-%m-%d %H:%M')}"),
    ],
)
def test_a_question_with_no_answer_says_what_to_try(arguments, words, explain):
    assert words in explain(USUAL, *arguments, exit_code=2)


def test_a_call_that_was_not_streamed_took_all_of_its_time(explain):
    reported = {names.REQUEST_STREAM: False, names.TTFT: None}
    usual = spaced(10, queue=1, decode=9, attributes=reported)
    slow = call(at=2000, queue=16.1, decode=16.64, trace_id=TRACE, attributes=reported)
    [explained] = explain([*usual, slow], "--trace", TRACE, "--json")

    assert "took 32.8s" in explained["sentences"][0] and "no slower" not in explained["sentences"][0]
