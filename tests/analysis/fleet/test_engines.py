import numpy as np
import pytest
from pytest import approx

from otel_prefilltap import _names as names
from otel_prefilltap._traces.calls import TracedCall

from .traced import Traced, traced


def misplaced_share(fitted):
    """Of the pairs of calls sent within a second, those wrongly put together or wrongly put apart."""
    truths = [fitted.truths[row["span_id"]] for row in fitted.rows]
    found, true, sent = np.array(
        [[r["engine_id"], t.replica, t.sent] for r, t in zip(fitted.rows, truths, strict=True)]
    ).T
    wrong = (found[:, None] == found) != (true[:, None] == true)
    return wrong[abs(sent[:, None] - sent) < 1].mean()


def on_hosts(*seconds_ahead):
    def change(call, truth):
        host = truth.worker % len(seconds_ahead)
        return {"host": f"host-{host}", "start_us": call.start_us + round(seconds_ahead[host] * 1e6)}

    return change


def test_replicas_that_nothing_names_are_told_apart():
    fitted = traced("rig/two-replicas", workers=8).fit()

    assert [(each.replica, each.pool_id) for each in fitted.fleet.engines] == [
        ("inferred-1", 0),
        ("inferred-2", 0),
    ]
    assert {row["replica"] for row in fitted.rows} == {"inferred-1", "inferred-2"}
    assert misplaced_share(fitted) < 0.1
    assert fitted.error() < 0.1


def test_a_tenant_with_a_replica_of_its_own_comes_apart():
    fitted = traced("rig/own-replica", workers=8).fit()

    assert len(fitted.fleet.engines) == 2
    assert len({row["engine_id"] for row in fitted.rows if fitted.truths[row["span_id"]].replica == 1}) == 1
    assert misplaced_share(fitted) < 0.05


def test_a_slow_replica_is_told_apart_and_has_its_own_cost():
    def slowed(call, _):
        times = {name: 2 * getattr(call, name) for name in ("queue", "prefill", "unsplit", "decode", "ttft")}
        return times | {"start_us": 2 * call.start_us - start_us, "longest_gap": 2 * call.longest_gap}

    quick = traced("rig/quiet", workers=8)
    start_us = min(call.start_us for call in quick.calls)
    slow = traced("rig/quiet", workers=8, seed=1).edit(
        lambda call, truth: slowed(call, truth) if truth.sent < 30 else None
    )

    engines = quick.beside(slow._replace(stalls=[])).fit().fleet.engines

    fast_floor, slow_floor = sorted(engine.fit.cost.floor for engine in engines)
    assert slow_floor / fast_floor == approx(2, rel=0.1)


def test_named_replicas_keep_their_names():
    fitted = traced("rig/two-replicas", workers=8, replica_header=True).fit()

    assert [(each.replica, each.replica_inferred) for each in fitted.fleet.engines] == [
        ("10.0.0.1:8000", False),
        ("10.0.0.2:8000", False),
    ]
    assert fitted.error() < 0.05


@pytest.mark.parametrize("field", ["address", "model"])
def test_separate_engines_are_not_joined(field):
    fitted = (
        traced("rig/two-replicas", workers=8).edit(lambda _, truth: {field: f"name-{truth.replica}"}).fit()
    )

    assert [engine.pool_id for engine in fitted.fleet.engines] == [0, 1]
    assert misplaced_share(fitted) == 0


def test_a_proxy_and_the_direct_address_are_one_engine():
    def proxied(call, _):
        changed = {"address": "litellm", "model": "alias", "start_us": call.start_us + 6000}
        return changed if call.tenant == "globex" else {}

    (engine,) = traced("rig/bursts", workers=8).edit(proxied).fit().fleet.engines

    assert len(engine.server_ids) == 2
    assert engine.fit.trusted


@pytest.mark.parametrize(
    ("replica", "engines"),
    [("10.0.0.1:8000", 1), ("127.0.0.1:8000", 2), ("http://127.0.0.1", 2), ("worker-0", 2)],
)
def test_two_addresses_that_name_the_same_remote_replica_are_one_engine(replica, engines):
    calls = [
        TracedCall("t", str(port), 0, names.OK, address="gateway", port=port, replica=replica, decode=1.0)
        for port in (1, 2)
    ]

    assert len(Traced(calls, [], {}).fit().fleet.engines) == engines


def test_a_proxy_is_joined_by_the_waits_that_its_calls_explain_where_no_pause_shows_it():
    run = traced("rig/bursts", workers=8)._replace(stalls=[])

    fitted = run.edit(lambda call, _: {"address": "litellm"} if call.tenant == "globex" else {}).fit()

    assert [len(engine.server_ids) for engine in fitted.fleet.engines] == [2]
    assert {row["engine_id"] for row in fitted.rows} == {0}


@pytest.mark.parametrize("recording", ["rig/bursts", "rig/quiet"])
def test_clocks_are_aligned_to_those_of_most_calls(recording):
    run = traced(recording, workers=8)

    fitted = run.edit(on_hosts(1, 0, 0, -0.3)).fit()

    assert fitted.fleet.clock_offsets == approx({"host-0": 1, "host-3": -0.3}, abs=0.003)
    true_starts = {call.span_id: call.start_us for call in run.calls}
    assert {row["span_id"]: row["start_us"] for row in fitted.rows} == approx(true_starts, abs=3000)
    assert fitted.error() < 0.05


def test_clocks_that_agree_are_left_alone():
    fleet = traced("rig/bursts", workers=8).edit(on_hosts(0, 0, 0, 0)).fit().fleet

    assert fleet.clock_offsets == {}
    assert fleet.engines[0].unaligned_hosts == []


@pytest.mark.parametrize("host", range(4))
def test_a_clock_that_cannot_be_aligned_is_named(host):
    offsets = [3600 * (each == host) for each in range(4)]

    (engine,) = traced("rig/bursts", workers=8).edit(on_hosts(*offsets)).fit().fleet.engines

    assert not engine.fit.trusted
    assert engine.unaligned_hosts == [f"host-{host}"]


def test_with_no_pauses_a_wrong_clock_is_suspected_but_missing_calls_are_not_taken_for_one():
    run = traced("rig/bursts", workers=8)._replace(stalls=[])
    untraced = run.edit(lambda call, _: None if call.tenant == "globex" else {})

    assert run.edit(on_hosts(1, 0)).fit().fleet.engines[0].unaligned_hosts == ["host-0", "host-1"]
    assert untraced.edit(on_hosts(0, 0)).fit().fleet.engines[0].unaligned_hosts == []


def test_every_row_has_an_engine_when_there_are_too_many_to_fit():
    fitted = traced("rig/bursts", workers=8).edit(lambda call, _: {"port": int(call.span_id, 16) % 100}).fit()

    assert {row["engine_id"] for row in fitted.rows} == {engine.engine_id for engine in fitted.fleet.engines}
    assert sum(engine.call_count for engine in fitted.fleet.engines) == len(fitted.rows)
