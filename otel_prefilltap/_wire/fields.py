"""The timings and counts that servers add to a reply. To read another, add a row to a table here.

A row names its figure by the interval that it covers, whatever the server calls it:

    queue        waiting in the engine's scheduler
    prefill      first scheduled -> first token
    decode       first token -> last token
    per_token    decode over the tokens after the first
    answer       first scheduled -> first token that is not reasoning
    inference    prefill and decode together
    ttft         arrival -> first token, queue included
    total        arrival -> end
    load         waiting for the model to be loaded
    preprocess   validating and tokenizing
    postprocess  prefill done -> first output sent
    kv_transfer  moving the KV cache from a prefill worker to a decode worker
    gateway      a gateway's or router's own work
    upstream     a gateway's wait for what stands behind it, often only until the headers
    proxied      a gateway's own work and that wait together

A gateway's row uses only the last three, which never place a phase. Of several gateways, the longest counts.
"""

import re
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from .._types import Json
from .reply import Reply
from .values import number, text

S, MS, NS = 1.0, 1e-3, 1e-9
COUNT = None  # not a duration: the figure is an attribute of Reply

MAX_HEADER_VALUES = 8
_GATEWAY_FIGURES = ("gateway", "upstream", "proxied")
LITELLM_PREFIX = "llm_provider-"  # LiteLLM puts this before the names of its upstream's headers


class Field(NamedTuple):
    figure: str
    unit: float | None
    engine: str | None = None  # the only one that sends this


# By dotted path.
IN_BODY = {
    # vLLM.
    "metrics.queue_time_ms": Field("queue", MS, "vllm"),
    "metrics.time_to_first_token_ms": Field("prefill", MS, "vllm"),
    "metrics.generation_time_ms": Field("decode", MS, "vllm"),
    "metrics.mean_itl_ms": Field("per_token", MS, "vllm"),
    "metrics.time_to_first_content_token_ms": Field("answer", MS, "vllm"),
    "metrics.speculative_decoding.draft_acceptance_rate": Field("acceptance_rate", COUNT),
    "metrics.speculative_decoding.num_draft_tokens": Field("drafted_tokens", COUNT),
    "metrics.speculative_decoding.num_accepted_draft_tokens": Field("accepted_tokens", COUNT),
    # SGLang.
    "meta_info.queue_time": Field("queue", S, "sglang"),
    "meta_info.prefill_latency": Field("prefill", S, "sglang"),
    "meta_info.first_token_latency": Field("ttft", S, "sglang"),
    "meta_info.e2e_latency": Field("total", S, "sglang"),
    "meta_info.before_queue": Field("preprocess", S, "sglang"),
    "meta_info.after_prefill": Field("postprocess", S, "sglang"),
    "sglext.spec_tokens_details.spec_accept_rate": Field("acceptance_rate", COUNT, "sglang"),
    "sglext.spec_tokens_details.spec_num_proposed_drafts": Field("drafted_tokens", COUNT, "sglang"),
    "sglext.spec_tokens_details.spec_num_correct_drafts": Field("accepted_tokens", COUNT, "sglang"),
    # llama.cpp, and Ollama's /v1 in later releases.
    "timings.prompt_ms": Field("prefill", MS, "llama.cpp"),
    "timings.predicted_ms": Field("decode", MS, "llama.cpp"),
    "timings.draft_n": Field("drafted_tokens", COUNT),
    "timings.draft_n_accepted": Field("accepted_tokens", COUNT),
    # Ollama's own API.
    "load_duration": Field("load", NS, "ollama"),
    "prompt_eval_duration": Field("prefill", NS, "ollama"),
    "eval_duration": Field("decode", NS, "ollama"),
    "total_duration": Field("total", NS, "ollama"),
    # Dynamo. Its "prefill" includes the worker's queue, so it is a router's view of its upstream.
    "nvext.timing.prefill_wait_time_ms": Field("gateway", MS),
    "nvext.timing.prefill_time_ms": Field("upstream", MS),
    "nvext.timing.ttft_ms": Field("ttft", MS),
    "nvext.timing.total_time_ms": Field("total", MS),
    # NVIDIA NIM, then LM Studio.
    "stats.time_in_queue_in_ms": Field("queue", MS),
    "stats.generation_time_in_ms": Field("inference", MS),
    "stats.total_draft_tokens_count": Field("drafted_tokens", COUNT),
    "stats.accepted_draft_tokens_count": Field("accepted_tokens", COUNT),
    # Groq. Its total leaves out the queue.
    "usage.queue_time": Field("queue", S),
    "usage.prompt_time": Field("prefill", S),
    "usage.completion_time": Field("decode", S),
    "usage.total_time": Field("inference", S),
    # Cerebras.
    "time_info.queue_time": Field("queue", S),
    "time_info.prompt_time": Field("prefill", S),
    "time_info.completion_time": Field("decode", S),
    "time_info.total_time": Field("total", S),
    # Fireworks.
    "perf_metrics.server-time-to-first-token": Field("ttft", S),
    "perf_metrics.server-processing-time": Field("total", S),
    "perf_metrics.cached-prompt-tokens": Field("cached_tokens", COUNT),
    # Bedrock. Its latency includes its own front end.
    "metrics.latencyMs": Field("upstream", MS),
    # SambaNova.
    "usage.acceptance_rate": Field("acceptance_rate", COUNT),
    "openrouter_metadata.generation_time": Field("upstream", MS),
}

IN_HEADERS = {
    # Proposed for vLLM, and sent by patched builds and sidecars.
    "x-vllm-queue-time": Field("queue", MS, "vllm"),
    "x-vllm-prefill-time": Field("prefill", MS, "vllm"),
    "x-vllm-decode-time": Field("decode", MS, "vllm"),
    "x-vllm-inference-time": Field("inference", MS, "vllm"),
    "x-vllm-total-time": Field("total", MS, "vllm"),
    "x-vllm-time-per-output-token": Field("per_token", MS, "vllm"),
    "x-vllm-prompt-tokens": Field("input_tokens", COUNT, "vllm"),
    "x-vllm-completion-tokens": Field("output_tokens", COUNT, "vllm"),
    "x-vllm-cached-tokens": Field("cached_tokens", COUNT, "vllm"),
    # TGI. Its x-compute-time repeats the total, in seconds there and in milliseconds at Together.
    "x-queue-time": Field("queue", MS),
    "x-tgi-queue": Field("queue", MS, "tgi"),
    "x-validation-time": Field("preprocess", MS, "tgi"),
    "x-inference-time": Field("inference", MS),
    "x-total-time": Field("total", MS),
    "x-prompt-tokens": Field("input_tokens", COUNT),
    "x-generated-tokens": Field("output_tokens", COUNT),
    "x-compute-tokens": Field("input_tokens", COUNT),  # Text Embeddings Inference
    "fireworks-server-time-to-first-token": Field("ttft", S),
    "fireworks-server-processing-time": Field("total", S),
    "fireworks-cached-prompt-tokens": Field("cached_tokens", COUNT),
    # Bedrock, as in a body.
    "x-amzn-bedrock-invocation-latency": Field("upstream", MS),
    "x-amzn-bedrock-input-token-count": Field("input_tokens", COUNT),
    "x-amzn-bedrock-output-token-count": Field("output_tokens", COUNT),
    # Gateways, and the front ends of hosted APIs.
    "openai-processing-ms": Field("upstream", MS),
    "x-envoy-upstream-service-time": Field("upstream", MS),
    "x-kong-upstream-latency": Field("upstream", MS),
    "x-kong-proxy-latency": Field("gateway", MS),
    "x-litellm-response-duration-ms": Field("proxied", MS),
    "x-litellm-overhead-duration-ms": Field("gateway", MS),
    "x-litellm-timing-llm-api-ms": Field("upstream", MS),
}

# By the name of a metric in that header.
IN_SERVER_TIMING = {
    "server_queue": Field("queue", MS, "tensorrt-llm"),
    "server_ttft": Field("ttft", MS, "tensorrt-llm"),
    "server_e2e": Field("total", MS, "tensorrt-llm"),
    "server_kv_transfer": Field("kv_transfer", MS, "tensorrt-llm"),
    # Names that any server may give to its own phases.
    "queue": Field("queue", MS),
    "prefill": Field("prefill", MS),
    "decode": Field("decode", MS),
    # Gateways.
    "origin": Field("upstream", MS),
    "edge": Field("gateway", MS),
    "cfworker": Field("gateway", MS),
}

# Timing headers that go on the span as they are, and give no figure.
RAW_HEADERS = (
    "server-timing",
    "x-compute-time",
    "x-time-per-token",
    "x-vllm-tokens-per-second",
    "x-trtllm-start-end-time",
    "cmp-upstream-response-duration",
    "ms-azureml-model-time",
    "x-litellm-callback-duration-ms",
    "x-litellm-timing-pre-processing-ms",
    "x-litellm-timing-post-processing-ms",
    "x-litellm-timing-message-copy-ms",
)

_BY_KEY: dict[str, Any] = {}  # nested as a body is, with fields for leaves
for _path, _field in IN_BODY.items():
    *_holders, _key = _path.split(".")
    reduce(lambda level, key: level.setdefault(key, {}), _holders, _BY_KEY)[_key] = _field

BODY_ROOTS = frozenset(_BY_KEY)
HEADER_NAMES = frozenset(
    f"{prefix}{name}".encode() for name in (*IN_HEADERS, *RAW_HEADERS) for prefix in ("", LITELLM_PREFIX)
)

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"?')  # an open quote matches too, or each one would scan to the end


def read_body_fields(holder: Json, reply: Reply, wanted: dict[str, Any] = _BY_KEY) -> None:
    for key in holder:
        if key in wanted:
            if type(wanted[key]) is Field:
                _store(wanted[key], holder[key], reply)
            elif type(holder[key]) is dict:
                read_body_fields(holder[key], reply, wanted[key])


def read_header_field(name: str, value: str, reply: Reply) -> None:
    kept = reply.timing_headers.setdefault(name, [])
    if len(kept) < MAX_HEADER_VALUES:
        kept.append(text(value) or "")
    name = name.removeprefix(LITELLM_PREFIX)
    if name == "server-timing":
        read_server_timing(value, reply)
    elif name in IN_HEADERS:
        _store(IN_HEADERS[name], value, reply)


def read_server_timing(header: str, reply: Reply) -> None:
    for name, duration in _metrics(header):
        if name in IN_SERVER_TIMING:
            _store(IN_SERVER_TIMING[name], duration, reply)


def _metrics(header: str) -> Iterator[tuple[str, str]]:
    """The name and `dur` of each metric of a Server-Timing header."""
    # A quoted description may hold separators; of quoted values we want only numbers.
    unquoted = _QUOTED.sub(lambda quoted: re.sub(r'[",;]', " ", quoted[0]), header)
    for metric in unquoted.lower().split(","):
        name, *parameters = metric.split(";")
        for key, _, value in (parameter.partition("=") for parameter in parameters):
            if key.strip() == "dur":
                yield name.strip(), value
                break


def _store(field: Field, raw: Any, reply: Reply) -> None:
    value = number(raw)
    if value is None:
        return
    reply.engine = reply.engine or field.engine
    if field.unit is not None:
        if field.figure in _GATEWAY_FIGURES and reply.timings.get(field.figure, 0.0) > value * field.unit:
            return
        reply.timings[field.figure] = value * field.unit
    elif field.figure == "acceptance_rate":
        reply.acceptance_rate = value if value <= 1 else None
    else:
        reply.set_counts(**{field.figure: int(value)})
