"""The timings and counts that servers add to a reply. To read another, add a row to FIELDS.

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
BODY, HEADER, SERVER_TIMING = "body", "header", "server-timing"

MAX_HEADER_VALUES = 8
_GATEWAY_FIGURES = ("gateway", "upstream", "proxied")
LITELLM_PREFIX = "llm_provider-"  # LiteLLM puts this before the names of its upstream's headers


class Field(NamedTuple):
    place: str
    name: str  # in a body, a dotted path
    figure: str
    unit: float | None
    engine: str | None = None  # the only one that sends this


# fmt: off
FIELDS = (
    Field(BODY, "metrics.queue_time_ms", "queue", MS, "vllm"),
    Field(BODY, "metrics.time_to_first_token_ms", "prefill", MS, "vllm"),
    Field(BODY, "metrics.generation_time_ms", "decode", MS, "vllm"),
    Field(BODY, "metrics.mean_itl_ms", "per_token", MS, "vllm"),
    Field(BODY, "metrics.time_to_first_content_token_ms", "answer", MS, "vllm"),
    Field(BODY, "metrics.speculative_decoding.draft_acceptance_rate", "acceptance_rate", COUNT),
    Field(BODY, "metrics.speculative_decoding.num_draft_tokens", "drafted_tokens", COUNT),
    Field(BODY, "metrics.speculative_decoding.num_accepted_draft_tokens", "accepted_tokens", COUNT),
    # Proposed for vLLM, and sent by patched builds and sidecars.
    Field(HEADER, "x-vllm-queue-time", "queue", MS, "vllm"),
    Field(HEADER, "x-vllm-prefill-time", "prefill", MS, "vllm"),
    Field(HEADER, "x-vllm-decode-time", "decode", MS, "vllm"),
    Field(HEADER, "x-vllm-inference-time", "inference", MS, "vllm"),
    Field(HEADER, "x-vllm-total-time", "total", MS, "vllm"),
    Field(HEADER, "x-vllm-time-per-output-token", "per_token", MS, "vllm"),
    Field(HEADER, "x-vllm-prompt-tokens", "input_tokens", COUNT, "vllm"),
    Field(HEADER, "x-vllm-completion-tokens", "output_tokens", COUNT, "vllm"),
    Field(HEADER, "x-vllm-cached-tokens", "cached_tokens", COUNT, "vllm"),

    Field(BODY, "meta_info.queue_time", "queue", S, "sglang"),
    Field(BODY, "meta_info.prefill_latency", "prefill", S, "sglang"),
    Field(BODY, "meta_info.first_token_latency", "ttft", S, "sglang"),
    Field(BODY, "meta_info.e2e_latency", "total", S, "sglang"),
    Field(BODY, "meta_info.before_queue", "preprocess", S, "sglang"),
    Field(BODY, "meta_info.after_prefill", "postprocess", S, "sglang"),
    Field(BODY, "sglext.spec_tokens_details.spec_accept_rate", "acceptance_rate", COUNT, "sglang"),
    Field(BODY, "sglext.spec_tokens_details.spec_num_proposed_drafts", "drafted_tokens", COUNT, "sglang"),
    Field(BODY, "sglext.spec_tokens_details.spec_num_correct_drafts", "accepted_tokens", COUNT, "sglang"),

    # TGI. Its x-compute-time repeats the total, in seconds there and in milliseconds at Together.
    Field(HEADER, "x-queue-time", "queue", MS),
    Field(HEADER, "x-tgi-queue", "queue", MS, "tgi"),
    Field(HEADER, "x-validation-time", "preprocess", MS, "tgi"),
    Field(HEADER, "x-inference-time", "inference", MS),
    Field(HEADER, "x-total-time", "total", MS),
    Field(HEADER, "x-prompt-tokens", "input_tokens", COUNT),
    Field(HEADER, "x-generated-tokens", "output_tokens", COUNT),

    Field(HEADER, "x-compute-tokens", "input_tokens", COUNT),  # Text Embeddings Inference

    # llama.cpp, and Ollama's /v1 in later releases.
    Field(BODY, "timings.prompt_ms", "prefill", MS, "llama.cpp"),
    Field(BODY, "timings.predicted_ms", "decode", MS, "llama.cpp"),
    Field(BODY, "timings.draft_n", "drafted_tokens", COUNT),
    Field(BODY, "timings.draft_n_accepted", "accepted_tokens", COUNT),

    Field(BODY, "load_duration", "load", NS, "ollama"),
    Field(BODY, "prompt_eval_duration", "prefill", NS, "ollama"),
    Field(BODY, "eval_duration", "decode", NS, "ollama"),
    Field(BODY, "total_duration", "total", NS, "ollama"),

    Field(SERVER_TIMING, "server_queue", "queue", MS, "tensorrt-llm"),
    Field(SERVER_TIMING, "server_ttft", "ttft", MS, "tensorrt-llm"),
    Field(SERVER_TIMING, "server_e2e", "total", MS, "tensorrt-llm"),
    Field(SERVER_TIMING, "server_kv_transfer", "kv_transfer", MS, "tensorrt-llm"),

    # Dynamo. Its "prefill" includes the worker's queue, so it is a router's view of its upstream.
    Field(BODY, "nvext.timing.prefill_wait_time_ms", "gateway", MS),
    Field(BODY, "nvext.timing.prefill_time_ms", "upstream", MS),
    Field(BODY, "nvext.timing.ttft_ms", "ttft", MS),
    Field(BODY, "nvext.timing.total_time_ms", "total", MS),

    # NVIDIA NIM, then LM Studio.
    Field(BODY, "stats.time_in_queue_in_ms", "queue", MS),
    Field(BODY, "stats.generation_time_in_ms", "inference", MS),
    Field(BODY, "stats.total_draft_tokens_count", "drafted_tokens", COUNT),
    Field(BODY, "stats.accepted_draft_tokens_count", "accepted_tokens", COUNT),

    # Groq. Its total leaves out the queue.
    Field(BODY, "usage.queue_time", "queue", S),
    Field(BODY, "usage.prompt_time", "prefill", S),
    Field(BODY, "usage.completion_time", "decode", S),
    Field(BODY, "usage.total_time", "inference", S),

    # Cerebras.
    Field(BODY, "time_info.queue_time", "queue", S),
    Field(BODY, "time_info.prompt_time", "prefill", S),
    Field(BODY, "time_info.completion_time", "decode", S),
    Field(BODY, "time_info.total_time", "total", S),

    Field(HEADER, "fireworks-server-time-to-first-token", "ttft", S),
    Field(HEADER, "fireworks-server-processing-time", "total", S),
    Field(HEADER, "fireworks-cached-prompt-tokens", "cached_tokens", COUNT),
    Field(BODY, "perf_metrics.server-time-to-first-token", "ttft", S),
    Field(BODY, "perf_metrics.server-processing-time", "total", S),
    Field(BODY, "perf_metrics.cached-prompt-tokens", "cached_tokens", COUNT),

    # Bedrock. Its latency includes its own front end.
    Field(HEADER, "x-amzn-bedrock-invocation-latency", "upstream", MS),
    Field(BODY, "metrics.latencyMs", "upstream", MS),
    Field(HEADER, "x-amzn-bedrock-input-token-count", "input_tokens", COUNT),
    Field(HEADER, "x-amzn-bedrock-output-token-count", "output_tokens", COUNT),

    # SambaNova.
    Field(BODY, "usage.acceptance_rate", "acceptance_rate", COUNT),

    # Names that any server may give to its own phases.
    Field(SERVER_TIMING, "queue", "queue", MS),
    Field(SERVER_TIMING, "prefill", "prefill", MS),
    Field(SERVER_TIMING, "decode", "decode", MS),

    # Gateways, and the front ends of hosted APIs.
    Field(HEADER, "openai-processing-ms", "upstream", MS),
    Field(HEADER, "x-envoy-upstream-service-time", "upstream", MS),
    Field(HEADER, "x-kong-upstream-latency", "upstream", MS),
    Field(HEADER, "x-kong-proxy-latency", "gateway", MS),
    Field(HEADER, "x-litellm-response-duration-ms", "proxied", MS),
    Field(HEADER, "x-litellm-overhead-duration-ms", "gateway", MS),
    Field(HEADER, "x-litellm-timing-llm-api-ms", "upstream", MS),
    Field(SERVER_TIMING, "origin", "upstream", MS),
    Field(SERVER_TIMING, "edge", "gateway", MS),
    Field(SERVER_TIMING, "cfworker", "gateway", MS),
    Field(BODY, "openrouter_metadata.generation_time", "upstream", MS),
)
# fmt: on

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

_BY_HEADER = {field.name: field for field in FIELDS if field.place == HEADER}
_BY_METRIC = {field.name: field for field in FIELDS if field.place == SERVER_TIMING}
_BY_KEY: dict[str, Any] = {}  # nested as a body is, with fields for leaves
for _field in FIELDS:
    if _field.place == BODY:
        *_holders, _key = _field.name.split(".")
        reduce(lambda level, key: level.setdefault(key, {}), _holders, _BY_KEY)[_key] = _field

BODY_ROOTS = frozenset(_BY_KEY)
HEADER_NAMES = frozenset(
    f"{prefix}{name}".encode() for name in (*_BY_HEADER, *RAW_HEADERS) for prefix in ("", LITELLM_PREFIX)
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
    if name == SERVER_TIMING:
        read_server_timing(value, reply)
    elif name in _BY_HEADER:
        _store(_BY_HEADER[name], value, reply)


def read_server_timing(header: str, reply: Reply) -> None:
    for name, duration in _metrics(header):
        if name in _BY_METRIC:
            _store(_BY_METRIC[name], duration, reply)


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
