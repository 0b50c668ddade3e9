import pytest
from pytest import approx

from .traced import traced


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
    assert fitted.misplaced_share() < 0.1
    assert fitted.error() < 0.1


def test_a_tenant_with_a_replica_of_its_own_comes_apart():
    fitted = traced("rig/own-replica", workers=8).fit()

    assert len(fitted.fleet.engines) == 2
    assert len({row["engine_id"] for row in fitted.rows if fitted.truths[row["span_id"]].replica == 1}) == 1
    assert fitted.misplaced_share() < 0.05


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

    assert [(each.replica, each.is_inferred) for each in fitted.fleet.engines] == [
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
    assert fitted.misplaced_share() == 0


@pytest.mark.parametrize("recording", ["rig/bursts", "rig/quiet", "sglang/bursts", "dynamo/bursts"])
@pytest.mark.parametrize("models", [2, 60])
def test_adapters_and_served_names_on_one_engine_are_one_engine(recording, models):
    def with_adapter(call, _):
        return {"model": f"adapter-{int(call.span_id, 16) % models}"}

    (engine,) = traced(recording, workers=4).edit(with_adapter).fit().fleet.engines

    assert engine.fit.trusted and engine.name == "llm.test:8000"


@pytest.mark.parametrize("other", ["sglang/bursts", "dynamo/bursts"])
def test_two_models_that_get_the_same_calls_are_not_joined(other):
    mirrored = traced(other, workers=4, seed=1).edit(lambda *_: {"model": "other"})

    engines = traced("rig/bursts", workers=4).beside(mirrored).fit().fleet.engines

    assert [engine.trusted for engine in engines] == [True, True]


def test_adapters_on_named_replicas_are_one_pool():
    run = traced("rig/two-replicas", workers=8, replica_header=True)

    engines = run.edit(lambda _, truth: {"model": truth.tenant}).fit().fleet.engines

    assert [(engine.pool_id, engine.trusted) for engine in engines] == [(0, True), (0, True)]


def test_a_proxy_is_joined_by_the_fit_where_streams_never_pause():
    run = traced("dynamo/bursts", workers=4)

    (engine,) = (
        run.edit(lambda call, _: {"address": "litellm"} if call.tenant == "globex" else {})
        .fit()
        .fleet.engines
    )

    assert engine.fit.trusted


def test_the_reports_split_holds_where_prefill_goes_first():
    assert traced("sglang/bursts", workers=4).fit().error() < 0.03


def test_a_proxy_and_the_direct_address_are_one_engine():
    def proxied(call, _):
        changed = {"address": "litellm", "model": "alias", "start_us": call.start_us + 6000}
        return changed if call.tenant == "globex" else {}

    (engine,) = traced("rig/bursts", workers=8).edit(proxied).fit().fleet.engines

    assert engine.fit.trusted


@pytest.mark.parametrize(("recording", "engines"), [("rig/two-replicas", 2), ("rig/bursts", 1)])
def test_two_addresses_with_one_name_for_a_replica_are_apart_unless_they_pause_together(recording, engines):
    def behind_gateways(call, truth):
        gateway = truth.replica if engines == 2 else truth.worker % 2
        return {"address": f"gateway-{gateway}", "replica": "172.17.0.2:8000"}

    assert len(traced(recording, workers=8).edit(behind_gateways).fit().fleet.engines) == engines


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


@pytest.mark.parametrize("host", range(4))
def test_a_clock_that_cannot_be_aligned_leaves_the_fit_untrusted(host):
    offsets = [3600 * (each == host) for each in range(4)]

    (engine,) = traced("rig/bursts", workers=8).edit(on_hosts(*offsets)).fit().fleet.engines

    assert not engine.fit.trusted


def test_every_row_has_an_engine_when_there_are_too_many_to_fit():
    fitted = traced("rig/bursts", workers=8).edit(lambda call, _: {"port": int(call.span_id, 16) % 100}).fit()

    assert {row["engine_id"] for row in fitted.rows} == set(range(len(fitted.fleet.engines)))
    assert sum(len(engine.table) for engine in fitted.fleet.engines) == len(fitted.rows)
