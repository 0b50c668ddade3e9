import random

import pytest
from pytest import approx

from otel_prefilltap import _names as names
from otel_prefilltap._engine.scheduler import SchedulerSettings
from otel_prefilltap._traces.calls import TracedCall
from tests.support import recordings

from .traced import Traced, traced


def in_turn(count, slowed_from=None, bytes_per_token=None):
    """One call at a time. Its span takes whatever is over the usual prefill for queue."""
    rng, calls = random.Random(0), []
    for number in range(count):
        tenant, tokens = rng.choice(["acme", "initech"]), rng.randint(800, 1600)
        slower = 2 if slowed_from is not None and number >= slowed_from else 1
        wait, gap = (0.01 + tokens * 1e-4) * slower * rng.gauss(1, 0.02), 0.01 * slower * rng.gauss(1, 0.01)
        call = TracedCall(f"t{number}", f"s{number}", number * 3 * 10**6, names.OK, tenant=tenant)
        call.source, call.streamed, call.ttft, call.chunks = names.ESTIMATED, True, wait, 51
        call.sequence_id, call.sequence_number, call.decode = "one", number + 1, 50 * gap
        if bytes_per_token:
            call.request_bytes = tokens * bytes_per_token[tenant]
            slower = max(bytes_per_token.values()) / bytes_per_token[tenant]
        else:
            call.input_tokens, call.output_tokens = tokens, 51
        call.prefill, call.queue = wait / slower, wait - wait / slower
        calls.append(call)
    return Traced(calls, [], {})


def queue_share(rows):
    return sum(row["queue"] for row in rows) / sum(row["ttft"] for row in rows)


@pytest.mark.parametrize(
    ("recording", "workers", "target"),
    [("rig/bursts", 1, 0.03), ("rig/bursts", 8, 0.05), ("rig/quiet", 8, 0.05), ("gpu/bursts", 8, 0.05)],
)
def test_the_split_is_near_the_step_log_however_many_workers_share_the_calls(recording, workers, target):
    assert traced(recording, workers=workers).fit().error() < target


@pytest.mark.parametrize(("recording", "ahead"), [("rig/bursts", True), ("gpu/bursts", False)])
def test_the_engines_settings_are_found_and_no_limit_is_made_up(recording, ahead):
    (engine,) = traced(recording, workers=8).fit().fleet.engines

    assert engine.fit.trusted
    assert engine.fit.settings == SchedulerSettings(token_budget=8192, ahead=ahead)


def test_the_phases_still_add_up_to_the_observed_wait():
    rows = traced("rig/bursts", workers=8).fit().rows

    assert sum(row["source"] == names.FROM_MODEL for row in rows) > 50
    for row in rows:
        assert min(row["queue"], row["prefill"]) >= 0
        assert row["network"] + row["queue"] + row["prefill"] + row["unsplit"] == approx(
            row["ttft"], abs=1e-5
        )


def test_vllms_own_figure_is_corrected_where_it_counts_another_calls_step():
    run = traced("rig/bursts", workers=8, timings=True)

    assert recordings.split_error(run.truths)[0] > 0.1
    assert run.fit().error() < 0.03


@pytest.mark.parametrize("recording", ["vllm-steady", "llamacpp-burst", "ollama-steady"])
def test_a_servers_figure_that_is_right_stays(recording):
    assert traced(recording, timings=True).fit().sources() == {names.FROM_SERVER}


@pytest.mark.parametrize("workers", [1, 8])
@pytest.mark.parametrize("recording", ["llamacpp-steady", "llamacpp-prefix", "ollama-steady", "vllm-batched"])
def test_cpu_engines_are_no_worse_than_in_their_spans(recording, workers):
    run = traced(recording, workers=workers)

    assert run.fit().error() <= recordings.split_error(run.truths)[0] + 0.005


def test_without_usage_each_tenant_has_its_own_tokens_per_byte():
    run = traced("rig/bursts", workers=8, usage=False)
    dense = run.edit(lambda call, _: {"request_bytes": call.request_bytes // (1 + (call.tenant == "globex"))})

    fitted = dense.fit()

    assert fitted.fleet.engines[0].tokens_estimated
    assert fitted.error() < 0.05


def test_a_tenant_that_writes_chinese_gets_no_queue_on_an_idle_server():
    assert queue_share(in_turn(80, bytes_per_token={"acme": 4, "initech": 2}).fit().rows) < 0.05


def test_a_server_that_became_slower_for_good_is_not_queue():
    fitted = in_turn(100, slowed_from=60).fit()

    (engine,) = fitted.fleet.engines
    assert engine.slowness.calls.tolist() == [False] * 60 + [True] * 40
    assert engine.slowness.factor == approx(2, rel=0.05)
    assert engine.fit.trusted
    assert queue_share(fitted.rows) < 0.05


def test_a_steady_server_has_no_change_of_speed():
    assert in_turn(100).fit().fleet.engines[0].slowness is None


def test_a_prefix_cache_that_the_server_does_not_report_is_allowed_for():
    def add_history(call, truth):
        rng = random.Random(truth.id)
        history = rng.randint(1000, 6000) if call.tenant != "globex" and rng.random() < 0.7 else 0
        sizes = dict.fromkeys(("earlier_bytes", "repeated_bytes", "reusable_bytes"), 4 * history)
        tokens = call.input_tokens + history
        return {"cached_tokens": None, "input_tokens": tokens, "prompt_bytes": 4 * tokens, **sizes}

    fitted = traced("rig/bursts", workers=8).edit(add_history).fit()

    assert fitted.fleet.engines[0].fit.trusted
    assert fitted.error() < 0.05


@pytest.mark.parametrize("operation", ["chat", "embeddings"])
def test_calls_with_no_stream_count_as_load(operation):
    def unstreamed(call, _):
        if call.tenant != "globex":
            return {}
        server = call.queue + call.prefill + call.unsplit + (call.decode if operation == "chat" else 0)
        phases = dict.fromkeys(["queue", "prefill", "unsplit", "decode", "chunks"], 0) | {"server": server}
        output_tokens = call.output_tokens if operation == "chat" else None
        unknown = dict.fromkeys(["ttft", "longest_gap"]) | {"source": names.UNKNOWN, "streamed": False}
        return phases | unknown | {"operation": operation, "output_tokens": output_tokens}

    fitted = traced("rig/bursts", workers=8).edit(unstreamed).fit()

    assert fitted.fleet.engines[0].fit.trusted
    assert {row["source"] for row in fitted.rows if not row["streamed"]} == {names.UNKNOWN}


@pytest.mark.parametrize(
    "change",
    [
        lambda call, truth: None if call.tenant == "globex" else {},
        lambda call, truth: {} if random.Random(truth.id).random() < 0.1 else None,
        lambda call, truth: {
            "queue": call.queue + 2,
            "ttft": call.ttft + 2,
            "start_us": call.start_us - 2 * 10**6,
        },
    ],
    ids=["untraced client", "sample", "time outside the engine"],
)
def test_waits_that_the_traced_calls_cannot_explain_are_noticed_and_left_alone(change):
    fitted = traced("rig/bursts", workers=8).edit(change).fit()

    (engine,) = fitted.fleet.engines
    assert engine.fit.unexplained > 0.5
    assert not (engine.fit.trusted or engine.mixed)
    assert names.FROM_MODEL not in fitted.sources()


def test_a_wait_that_later_calls_passed_is_not_called_queue():
    def reasoned_first(call, truth):
        if truth.id != "acme-100":
            return {}
        phases = {"queue": 0, "prefill": 0, "unsplit": call.ttft + 2, "ttft": call.ttft + 2}
        return phases | {"source": names.UNKNOWN, "start_us": call.start_us - 2 * 10**6}

    fitted = traced("rig/bursts", workers=8).edit(reasoned_first).fit()

    assert fitted.fleet.engines[0].fit.trusted
    assert [row["source"] for row in fitted.rows if fitted.truths[row["span_id"]].id == "acme-100"] == [
        names.UNKNOWN
    ]


def test_a_hosted_api_is_not_modelled():
    fitted = traced("rig/quiet", workers=8).edit(lambda *_: {"address": "api.openai.com"}).fit()

    assert [engine.fit for engine in fitted.fleet.engines] == [None]
    assert {row["engine_id"] for row in fitted.rows} == {0}


def test_the_order_of_the_source_changes_nothing():
    run = traced("rig/two-replicas", workers=8)

    assert run.fit().rows == Traced(run.calls[::-1], run.stalls[::-1], run.truths).fit().rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(30))
def test_any_calls_at_all_give_finite_phases_that_add_up(seed):
    rng = random.Random(seed)

    def pick(*values):  # each seed draws from a few of the values, so that some runs have only odd ones
        return rng.choice(random.Random(f"{seed}{values}").sample(values, random.Random(seed).randint(1, 2)))

    calls = []
    for number in range(rng.choice([1, 25, 70])):
        wait = pick(0.0, 1e-6, 0.05, 0.3, 1e6) * pick(1, 0.5, 1.5)
        call = TracedCall("t", f"s{number}", number * pick(0, 10**4, 10**6, 10**12), names.OK, unsplit=wait)
        call.outcome = pick(names.OK, names.OK, names.OK, names.RUNNING, names.CANCELLED, names.ERROR)
        call.ttft, call.decode = pick(wait, wait, wait, None) and wait, pick(0.0, 0.01, 1.0, 3.0, 1e6)
        call.input_tokens, call.cached_tokens = pick(None, 0, 100, 2**53), pick(None, 0, 2**53)
        call.output_tokens, call.chunks = pick(None, 0, 1, 50, 2**53), pick(0, 1, 50)
        call.request_bytes, call.host = pick(None, 0, 5000, 2**53), pick(None, "a", "b")
        calls.append(call)

    rows = Traced(calls, [], {}).fit().rows

    for row, call in zip(rows, sorted(calls, key=lambda call: call.span_id), strict=True):
        assert row["queue"] + row["prefill"] + row["unsplit"] == approx(call.unsplit, rel=1e-5)
        assert min(row["queue"], row["prefill"]) >= 0
