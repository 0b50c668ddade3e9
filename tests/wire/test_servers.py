"""Whole replies as particular servers send them, and what their timing fields do to the phases."""

import pytest

from otel_prefilltap._wire.fields import IN_BODY, IN_HEADERS, IN_SERVER_TIMING

from .harness import CHAT, STREAM, document, facts, reported, sse
from .streams import APIS, DONE, USAGE, chunk, unstreamed

WAIT = 0.04
WHOLE = {"model": "m"}
COUNTS = {"prompt_tokens": 11, "completion_tokens": 9, "total_tokens": 20}


def stream(*events):
    return [event if isinstance(event, float) else sse(event) for event in events]


def test_vllm_first_token_time_is_prefill_alone(tracer):
    metrics = {"queue_time_ms": 5.0, "time_to_first_token_ms": 12.0, "generation_time_ms": None}
    metrics["speculative_decoding"] = {"num_draft_tokens": 8, "num_accepted_draft_tokens": 6}
    role = chunk({"role": "assistant", "content": ""}, prompt_token_ids=None)
    last = {"choices": [], "usage": COUNTS, "metrics": metrics}
    span = tracer.call(stream(WAIT, role, chunk({"content": "Hi"}, "stop"), last, DONE))

    assert facts(span) == {"outcome": "ok", "finish": ("stop",), "input": 11, "output": 9, "chunks": 1}
    assert (span["prefilltap.engine"], span["prefilltap.source"]) == ("vllm", "server")
    assert span["prefilltap.prefill.duration"] == pytest.approx(0.012)
    assert reported(span) == pytest.approx({"queue": 0.005, "prefill": 0.012})
    assert span["prefilltap.speculative.acceptance_rate"] == 0.75


def test_sglang_chat_stream_has_counts_in_a_chunk_of_its_own(tracer):
    end = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "matched_stop": 2}]}
    extras = {
        "cached_tokens_details": {"device": 3, "host": 1},
        "spec_tokens_details": {"spec_num_proposed_drafts": 8, "spec_num_correct_drafts": 2},
    }
    usage = {"choices": [], "usage": COUNTS | {"prompt_tokens_details": None, "reasoning_tokens": 2}}
    span = tracer.call(stream(chunk({"content": "Hi"}), end, {"choices": [], "sglext": extras}, usage, DONE))

    assert facts(span) == APIS["chat"].facts(chunks=1)
    assert (span["prefilltap.engine"], span["prefilltap.speculative.acceptance_rate"]) == ("sglang", 0.25)


@pytest.mark.parametrize("text", ["Hi", "long " * 10_000], ids=["short", "long"])
def test_sglang_chat_document_is_split_by_its_meta_info(tracer, text):
    meta = {"queue_time": 0.004, "prefill_latency": 0.01, "first_token_latency": 0.015, "e2e_latency": 0.035}
    choice = {"message": {"content": text}, "finish_reason": "stop", "meta_info": meta}
    span = tracer.call([WAIT, document({"choices": [choice], "usage": COUNTS})], CHAT, WHOLE)

    assert span["prefilltap.source"] == "server"
    assert span["prefilltap.prefill.duration"] == pytest.approx(0.01)
    assert span["prefilltap.decode.duration"] >= 0.0199


def test_tgi_document_has_a_queue_and_then_one_server_span(tracer):
    headers = {
        "x-compute-type": "1-nvidia-a10g",
        "x-compute-time": "0.03",
        "x-queue-time": "10",
        "x-inference-time": "20",
        "x-prompt-tokens": "11",
        "x-generated-tokens": "9",
    }
    span = tracer.call([WAIT, document({"generated_text": "Hi"})], *unstreamed(APIS["tgi"]), headers=headers)

    assert facts(span) == {"outcome": "ok", "input": 11, "output": 9}
    assert span["prefilltap.queue.duration"] == pytest.approx(0.01)
    assert "prefilltap.server.duration" in span and "prefilltap.prefill.duration" not in span
    assert span["http.response.header.x-queue-time"] == ("10",)


def test_openai_reasoning_that_was_not_streamed_is_never_called_prefill(tracer):
    role = chunk({"role": "assistant", "content": "", "refusal": None}, usage=None)
    events = stream(
        role, WAIT, chunk({"content": "Hi"}), chunk({}, "stop"), {"choices": [], "usage": USAGE}, DONE
    )
    span = tracer.call(events, headers={"openai-processing-ms": "1", "x-queue-time": "1"})

    assert facts(span) == APIS["chat"].facts(chunks=1)
    assert span["prefilltap.source"] == "unknown"


def test_together_sends_text_and_delta_with_usage_on_its_last_token(tracer):
    def token(text, reason=None, usage=None):
        delta = {"token_id": 1, "role": "assistant", "content": text, "tool_calls": None}
        return {
            "choices": [{"index": 0, "text": text, "finish_reason": reason, "delta": delta}],
            "usage": usage,
        }

    span = tracer.call(stream(token("Hi"), token("!"), token("", "eos", COUNTS | {"cached_tokens": 4}), DONE))
    assert facts(span) == {
        "outcome": "ok",
        "finish": ("eos",),
        "input": 11,
        "cached": 4,
        "output": 9,
        "chunks": 2,
    }


def test_deepseek_keep_alives_are_part_of_the_wait(tracer):
    usage = COUNTS | {"prompt_cache_hit_tokens": 4, "completion_tokens_details": {"reasoning_tokens": 2}}
    events = stream(
        b": keep-alive\n\n",
        chunk({"role": "assistant", "content": None, "reasoning_content": ""}),
        WAIT,
        chunk({"content": None, "reasoning_content": "Hm"}),
        chunk({"content": "Hi", "reasoning_content": None}),
        chunk({"content": ""}, "stop", usage=usage),
        DONE,
    )
    span = tracer.call(events, "/chat/completions")
    assert facts(span) == APIS["chat"].facts(chunks=2)
    assert span["prefilltap.ttft"] >= WAIT


def test_tensorrt_llm_sends_its_figures_after_the_end(tracer):
    figures = {"Server-Timing": "server_queue;dur=20, server_ttft;dur=30, server_e2e;dur=31"}
    late = b"event: trtllm.perf_metrics\n" + sse(figures)
    span = tracer.call(stream(WAIT, chunk({"content": "Hi"}, "stop"), DONE, late))
    assert span["prefilltap.prefill.duration"] == pytest.approx(0.01)


def nested(path, value):
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


def with_field(tracer, place, name, value, *, wait=0.0):
    headers = {"header": {name: str(value)}, "server-timing": {"server-timing": f"{name};dur={value}"}}
    last = {"choices": []} | (nested(name, value) if place == "body" else {})
    events = stream(wait, chunk({"content": "Hi"}, "stop"), last, DONE)
    return tracer.call(events, headers=headers.get(place, {}))


# From each server's source or documentation: (place, how it writes 1.5 ms, {name: what it covers}).
ENGINE_FIELDS = [
    ("body", 1.5, {
        "metrics.queue_time_ms": "queue", "metrics.time_to_first_token_ms": "prefill",
        "metrics.generation_time_ms": "decode", "metrics.mean_itl_ms": "per_token",
        "metrics.time_to_first_content_token_ms": "answer",
        "timings.prompt_ms": "prefill", "timings.predicted_ms": "decode",
        "nvext.timing.ttft_ms": "ttft", "nvext.timing.total_time_ms": "total",
        "stats.time_in_queue_in_ms": "queue", "stats.generation_time_in_ms": "inference",
    }),
    ("body", 0.0015, {
        "meta_info.queue_time": "queue", "meta_info.prefill_latency": "prefill",
        "meta_info.first_token_latency": "ttft", "meta_info.e2e_latency": "total",
        "meta_info.before_queue": "preprocess", "meta_info.after_prefill": "postprocess",
        "usage.queue_time": "queue", "usage.prompt_time": "prefill",
        "usage.completion_time": "decode", "usage.total_time": "inference",
        "time_info.queue_time": "queue", "time_info.prompt_time": "prefill",
        "time_info.completion_time": "decode", "time_info.total_time": "total",
        "perf_metrics.server-time-to-first-token": "ttft", "perf_metrics.server-processing-time": "total",
    }),
    ("body", 1_500_000, {
        "load_duration": "load", "prompt_eval_duration": "prefill",
        "eval_duration": "decode", "total_duration": "total",
    }),
    ("header", 1.5, {
        "x-vllm-queue-time": "queue", "x-vllm-prefill-time": "prefill", "x-vllm-decode-time": "decode",
        "x-vllm-inference-time": "inference", "x-vllm-total-time": "total",
        "x-vllm-time-per-output-token": "per_token",
        "x-queue-time": "queue", "x-tgi-queue": "queue", "x-validation-time": "preprocess",
        "x-inference-time": "inference", "x-total-time": "total", "llm_provider-x-queue-time": "queue",
    }),
    ("header", 0.0015, {
        "fireworks-server-time-to-first-token": "ttft", "fireworks-server-processing-time": "total",
    }),
    ("server-timing", 1.5, {
        "server_queue": "queue", "server_ttft": "ttft", "server_e2e": "total",
        "server_kv_transfer": "kv_transfer", "queue": "queue", "prefill": "prefill", "decode": "decode",
    }),
]  # fmt: skip
GATEWAY_FIELDS = [
    ("header", 1.5, {
        "openai-processing-ms": "upstream", "x-amzn-bedrock-invocation-latency": "upstream",
        "x-envoy-upstream-service-time": "upstream",
        "x-kong-upstream-latency": "upstream", "x-kong-proxy-latency": "gateway",
        "x-litellm-response-duration-ms": "proxied", "x-litellm-overhead-duration-ms": "gateway",
        "x-litellm-timing-llm-api-ms": "upstream",
    }),
    ("server-timing", 1.5, {"origin": "upstream", "edge": "gateway", "cfWorker": "gateway"}),
    ("body", 1.5, {
        "openrouter_metadata.generation_time": "upstream",
        "nvext.timing.prefill_wait_time_ms": "gateway", "nvext.timing.prefill_time_ms": "upstream",
    }),
]  # fmt: skip


def rows(table):
    return [
        pytest.param(place, name, value, figure, id=name)
        for place, value, figures in table
        for name, figure in figures.items()
    ]


@pytest.mark.parametrize(("place", "name", "value", "figure"), rows(ENGINE_FIELDS + GATEWAY_FIELDS))
def test_field_has_its_unit_and_interval(tracer, place, name, value, figure):
    assert reported(with_field(tracer, place, name, value)) == pytest.approx({figure: 0.0015})


@pytest.mark.parametrize(("place", "name", "value", "figure"), rows(GATEWAY_FIELDS))
def test_gateway_figure_places_no_phase(tracer, place, name, value, figure):
    span = with_field(tracer, place, name, value, wait=0.005)
    assert span["prefilltap.source"] == "unknown" and span.get("prefilltap.queue.duration") is None


def test_documentation_names_every_figure(pytestconfig):
    page = (pytestconfig.rootpath / "docs/servers.md").read_text().lower()
    fields = [*IN_BODY.values(), *IN_HEADERS.values(), *IN_SERVER_TIMING.values()]
    assert [field.figure for field in fields if field.unit and f"`{field.figure}`" not in page] == []


@pytest.mark.parametrize("value", [-1, "soon", "nan", "inf", 1e9, True, None, [1], {}])
@pytest.mark.parametrize(("place", "name"), [("body", "timings.prompt_ms"), ("header", "x-queue-time")])
def test_figure_that_cannot_be_true_is_not_believed(tracer, place, name, value):
    span = with_field(tracer, place, name, value)
    assert (reported(span), span["prefilltap.source"]) == ({}, "unknown")


@pytest.mark.parametrize(
    "values",
    [
        ["Queue ; DUR = 1.5"],
        ['queue;desc="a, prefill;dur=1 \\" b";dur="1.5"'],
        ["cache;desc=hit, queue;dur=1.5;dur=1, cfL4"],
        ["gfet4t7; dur=1", "queue;dur=1.5"],
    ],
)
def test_server_timing_syntax(tracer, values):
    span = tracer.call(
        APIS["chat"].reads(), CHAT, STREAM, headers=[("Server-Timing", value) for value in values]
    )
    assert reported(span) == pytest.approx({"queue": 0.0015})
    assert span["http.response.header.server-timing"] == tuple(values)


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_gateways_the_outer_one_counts(tracer, order):
    headers = [("x-kong-upstream-latency", "2"), ("x-envoy-upstream-service-time", "1")][::order]
    assert reported(tracer.call(APIS["chat"].reads(), headers=headers)) == {"upstream": 0.002}


def test_predicted_outputs_are_counted_as_drafts(tracer):
    details = {"accepted_prediction_tokens": 3, "rejected_prediction_tokens": 1}
    span = tracer.call(stream(chunk({}, "stop", usage=COUNTS | {"completion_tokens_details": details})))
    assert span["prefilltap.speculative.acceptance_rate"] == 0.75
