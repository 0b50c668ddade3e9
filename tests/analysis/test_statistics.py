import pytest
from pytest import approx

from otel_prefilltap import _names as names
from tests.support.traces import call, in_flight, spaced, timed_out


def test_json_has_percentiles_shares_and_the_bottleneck(report):
    calls = [call(at=n * 9, network=0.1, queue=n / 100, prefill=0.1, decode=0.3) for n in range(101)]
    read = report(calls)
    acme = read["of"]["acme"]

    assert (read["requests"], acme["requests"], acme["errors"], acme["cancelled"]) == (101, 101, 0, 0)
    assert acme["ttft"] == approx({"p50": 0.7, "p95": 1.15, "p99": 1.19, "n": 101})
    assert acme["total"] == approx({"p50": 1.0, "p95": 1.45, "p99": 1.49, "n": 101})
    others = {"pool_wait": 0, "unsplit": 0, "unread": 0}
    assert acme["share"] == approx({"network": 0.1, "queue": 0.5, "prefill": 0.1, "decode": 0.3, **others})
    assert acme["bottleneck"] == "queue"
    assert acme["tail_share"]["queue"] == approx(0.975 / 1.175)
    assert acme["trace_ids"]["wait"] == [spans[0]["trace_id"] for spans in calls[:-4:-1]]


def test_a_wait_that_was_not_split_is_never_shown_as_prefill(report):
    calls = [call(source="unknown", prefill=2), call(server=3), call(source="estimated", prefill=0.5), call()]
    acme = report(calls)["of"]["acme"]

    assert (acme["seconds"]["unsplit"], acme["seconds"]["prefill"]) == approx((5, 0.55))
    assert acme["split"] == {"server": 0.25, "first_byte": 0, "estimated": 0.25, "unknown": 0.5}
    assert acme["ttft"]["n"] == 3


def test_a_slow_readers_time_is_not_decode(report):
    seconds = report([call(decode=5, attributes={names.SLOW_READER: True, names.UNREAD: 4.5})])["overall"][
        "seconds"
    ]

    assert (seconds["decode"], seconds["unread"]) == approx((0.5, 4.5))


def test_failures_are_counted_beside_the_percentiles_and_miss_the_slo(report):
    calls = [
        *spaced(4),
        call(queue=1),
        timed_out(),
        call(server=0.1, outcome="cancelled"),
        call(server=0.01, outcome="error", attributes={names.ERROR_TYPE: "503"}),
        call(outcome="truncated"),
        call(outcome="cancelled"),
        call(server=9),
    ]
    acme = report(calls, "--ttft-slo", "chat")["of"]["acme"]

    assert (acme["errors"], acme["cancelled"], acme["gave_up"]) == (3, 2, 2)
    assert (acme["ttft"]["n"], acme["wait"]["n"], acme["total"]["n"]) == (7, 9, 6)
    assert acme["slo"]["ttft"] == {"met": 5, "judged": 9, "share": 5 / 9}  # One hung up before it was due.


def test_a_call_must_meet_every_target_that_it_can_be_judged_on(report):
    calls = [call(), call(queue=1), call(decode=9), call(attributes={names.TPOT: None})]
    slo = report(calls, "--ttft-slo", "300ms", "--tpot-slo", "0.05s")["overall"]["slo"]

    assert {name: (it["met"], it["judged"]) for name, it in slo.items()} == {
        "ttft": (3, 4),
        "tpot": (2, 3),
        "all": (2, 4),
    }


def test_chunk_gaps_stand_in_for_time_per_token_and_are_marked(report, run, write):
    path = write([call(attributes={names.TPOT: None, names.CHUNK_INTERVAL: 0.04})])
    read = report(path)

    assert (read["overall"]["tpot"]["p50"], read["overall"]["tpot_from_chunks"]) == (0.04, 1)
    assert "~40ms" in run(path).output and "gap between chunks" in read["notes"][0]


def test_tokens_and_cache_hits_are_absent_when_no_server_gave_them(report):
    def usage(tenant, at, cached=None, address="gpu-1"):
        counts = {names.INPUT_TOKENS: 100, names.OUTPUT_TOKENS: 20, names.CACHED_TOKENS: cached}
        return call(tenant, at, attributes=counts | {names.SERVER_ADDRESS: address})

    of = report([usage("a", 0, 50), usage("a", 9.74), usage("b", 1, address="gpu-2"), call("c", 1)])["of"]

    assert (of["a"]["cache_hit_rate"], of["a"]["output_tokens_per_second"]) == approx((0.25, 4))
    assert of["b"]["cache_hit_rate"] is of["c"]["output_tokens_per_second"] is None


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("tenant", [("42", 1), ("acme", 2), (None, 1)]),
        ("server,service", [("gpu-1:8000", "batch", 1), ("gpu-1:8000", "chat", 2), ("gpu-1:9", "chat", 1)]),
        ("model", [("big", 1), ("small", 3)]),
        ("prompt-length", [("under 256 tokens", 1), ("1k-4k tokens", 1), ("4-16 kB", 1), (None, 1)]),
    ],
)
def test_calls_are_grouped_by_any_keys(by, expected, report):
    calls = [
        call(attributes={names.INPUT_TOKENS: 1024, names.REQUEST_MODEL: "big"}),
        call(service="batch", attributes={names.INPUT_TOKENS: 255}),
        call(42, attributes={names.REQUEST_BYTES: 5000, names.SERVER_PORT: 9}),
        call(None),
    ]
    keys = [*by.replace("-", "_").split(","), "requests"]

    assert [tuple(group[key] for key in keys) for group in report(calls, "--by", by)["groups"]] == expected


def test_tenants_that_look_alike_stay_apart_with_a_note(report):
    read = report([call("acme"), call("ACME "), call("globex")])

    assert len(read["groups"]) == 3
    assert '"ACME " and "acme" look alike' in read["notes"][-1]


def test_a_wait_of_unknown_split_reads_the_same_from_this_release_and_the_first(report):
    absent = {names.DURATION[names.QUEUE]: None, names.DURATION[names.PREFILL]: None}
    current = call(source="unknown", prefill=2, attributes=absent | {names.DURATION[names.UNSPLIT]: 2.0})
    first = call(source="unknown", prefill=2)

    assert report([current])["overall"]["seconds"] == report([first])["overall"]["seconds"]


def attempts(at, failures, *, succeeds=True):
    """Refusals half a second apart, then perhaps a reply."""
    tried = []
    for number in range(failures + succeeds):
        retry = {names.RETRY_OF: tried[0][0]["span_id"], names.RETRY_ELAPSED: 0.5 * number} if tried else {}
        refused = {"server": 0.01, "outcome": "error"} if number < failures else {}
        tried.append(call(at=at + 0.5 * number, attributes=retry | {names.REQUEST_STREAM: True}, **refused))
    return tried


def test_retries_are_shown_as_attempts_and_as_the_app_saw_them_and_the_slo_judges_the_latter(report):
    calls = [*attempts(0, 0), *attempts(10, 1), *attempts(20, 2), *attempts(30, 3, succeeds=False)]
    acme = report(calls, "--ttft-slo", "1s")["of"]["acme"]

    assert (acme["requests"], acme["errors"], acme["retried"]) == (9, 6, 5)
    assert (acme["app"]["calls"], acme["app"]["errors"]) == (4, 1)
    assert (acme["ttft"]["p50"], acme["app"]["ttft"]["p50"]) == approx((0.06, 0.56))
    assert acme["slo"]["ttft"] == {"met": 2, "judged": 4, "share": 0.5}


def test_the_clients_lag_is_in_no_phase_but_counts_against_the_slo(report):
    lag = {names.CLIENT_LAG: 0.9, names.LAG_BEFORE_FIRST_TOKEN: 0.7}
    acme = report([call(attributes=lag)], "--ttft-slo", "chat")["of"]["acme"]

    assert (acme["ttft"]["p50"], acme["app"]["ttft"]["p50"]) == approx((0.06, 0.76))
    assert (sum(acme["seconds"].values()), acme["client_lag_seconds"]) == approx((0.26, 0.9))
    assert acme["slo"]["ttft"]["met"] == 0


def test_calls_that_are_not_streamed_are_judged_by_total_time_alone(report):
    refused = call(server=0.01, outcome="error", attributes={names.ERROR_TYPE: "429"})
    path_and_ttft = ([*spaced(38, server=1), call(server=3), refused, timed_out()], "--ttft-slo", "chat")
    by_ttft, by_total = (
        report(*path_and_ttft)["overall"],
        report(*path_and_ttft, "--total-slo", "2s")["overall"],
    )

    assert (by_ttft["slo"]["all"]["judged"], by_ttft["gave_up"], by_ttft["wait"]["n"]) == (0, 0, 0)
    assert (by_total["slo"]["all"]["met"], by_total["slo"]["all"]["judged"]) == (38, 41)


def test_a_tenant_can_have_an_slo_of_its_own(report):
    calls = [call(tenant, prefill=1) for tenant in ("acme", "batch=1", None)]
    of = report(calls, "--ttft-slo", "batch=1=30s", "--ttft-slo", "chat")["of"]

    assert {tenant: group["slo"]["all"]["met"] for tenant, group in of.items()} == {
        "acme": 0,
        "batch=1": 1,
        None: 0,
    }


def test_a_running_call_counts_once_and_is_judged_only_when_it_has_missed(report):
    def waiting(seconds, like):
        so_far = call(server=seconds, attributes={names.REQUEST_STREAM: True})
        return [so_far[0] | {key: like[0][key] for key in ("trace_id", "span_id", "start_ns")}]

    ended, stuck, young = (call(at=at, attributes={names.REQUEST_STREAM: True}) for at in (0, 1, 2))
    listings = [
        in_flight([waiting(2, it) for it in (ended, stuck, young)], 4),
        in_flight([waiting(9, stuck)], 10),
    ]
    read = report([listings[1], ended, listings[0]], "--ttft-slo", "5s")
    acme = read["of"]["acme"]

    assert (acme["requests"], acme["running"], acme["errors"], read["duplicates"]) == (3, 2, 0, 0)
    assert acme["slo"]["ttft"] == {"met": 1, "judged": 2, "share": 0.5}
    assert (acme["wait"]["n"], acme["total"]["n"]) == (3, 1)


def test_calls_are_grouped_by_replica_hour_and_day(report):
    calls = [
        call(at=at, attributes={names.REPLICA: replica}) for at, replica in ((0, "a"), (1, "b"), (14400, "a"))
    ]

    def counts(by):
        return {group[by]: group["requests"] for group in report(calls, "--by", by)["groups"]}

    assert counts("host") == {None: 3}
    assert counts("replica") == {"a": 2, "b": 1}
    assert counts("hour") == {"2026-05-28 20:00": 2, "2026-05-29 00:00": 1}
    assert counts("day") == {"2026-05-28": 2, "2026-05-29": 1}
