"""What to change for each kind of slowness, with the setting for each engine."""

import math
from collections.abc import Iterable

from .._engine.scheduler import SchedulerSettings
from .._providers import HOSTED
from .._text import percent

_CHUNK_SECONDS = 0.1  # as long as a short call may be kept waiting
_MIN_CHUNKS = 4  # in a long prompt, or short ones gain little
MIN_CHUNK_TOKENS = 64  # below this, a step's fixed cost outweighs its work

_REMEDIES = {
    "slots": "Let more calls run at once, or add a replica",
    "replica": "Add a replica, or send the server less work",
    "shared_steps": (
        "Prompts that arrive together share steps and slow each other: add a replica, or send fewer at once"
    ),
    "prefill_wait": (
        "Stop short prompts from waiting behind long ones: give long prompts their own replica, or "
        "prefill them in chunks, which slows only the long ones"
    ),
    "priority": "Use priority scheduling, in the engine or at a gateway, so that interactive calls go first",
    "tenant_limits": "Limit that tenant's calls at once, or its prompts' size, in the app or at a gateway",
    "prefill": "Shorten the prompts, and put their fixed part first so that the prefix cache holds it",
    "decode": (
        "Ask for fewer tokens, or generate faster: a smaller or quantized model, or speculative decoding"
    ),
    "drafts": (
        "Ask for fewer tokens, or use a smaller or quantized model. Speculative decoding is already "
        "on, and {accepted} of its draft tokens are accepted: if that is few, try another draft "
        "model, or none"
    ),
    "stalls": "Keep new prompts from pausing the running streams",
    "lone_stalls": (
        "Look for what holds tokens back: a tool-call parser, a proxy, or clients that are not traced"
    ),
    "model_load": "Keep the model in memory",
    "network": "Reuse one client, so that connections stay open, and run it nearer to the server",
    "pool": (
        "Raise the client's limit on connections (max_connections in httpx, limit in aiohttp, "
        "pool_maxsize in requests), and close streams when done with them"
    ),
    "hosted": "The provider runs this server: try a priority tier, another region or a smaller model",
    "cache_report": "Have the server report its cache hits, with usage",
    "reasoning": "Lower the reasoning effort or the thinking budget where a quick answer matters",
    "usage": 'Send stream_options={{"include_usage": True}}, as token counts and timings come only with it',
    "stream": "Stream the calls, so that the first token shows where the wait ends",
    "timings": "Have the server report its timings, or collect more traffic",
    "unseen": (
        "Find the other clients of the server, such as batch jobs or embeddings, and trace or move "
        "them. If it has none, look in its log for a pause"
    ),
    "gateway": (
        "Look at what lies before the engine's scheduler: a gateway, a proxy, or its own API server's CPU"
    ),
    "clocks": "If the server has no other clients, synchronise the hosts' clocks with NTP",
    "every_call": (
        'Keep every call with instrument(every_call="calls.jsonl"), and run the report on that file'
    ),
    "name_replicas": (
        "If the server has replicas, name each in a header (in nginx: add_header X-Upstream-Addr "
        "$upstream_addr)"
    ),
    "slow_replica": "Take that replica out of rotation, and compare its GPU and flags with the others'",
    "balance": "Spread the calls evenly, as by least connections (in nginx: least_conn)",
    "slow_engine": "Check what changed at that time: a deploy, a throttled GPU, or another process on it",
    "retries": "Raise the server's rate limit or capacity, or send fewer calls at once",
    "errors": "Open a failed call's trace, and look up that moment in the server's log",
    "timeouts": "Stream long replies, ask for fewer tokens, or raise the client's timeout",
    "event_loop": (
        "Find what pauses the process: blocking work on its event loop, a thread that holds the GIL, "
        "garbage collection, or a host or container that is short of CPU"
    ),
    "reader": "Read streams promptly: move slow work out of the loop that reads them",
    "buffering": "Turn off response buffering in the proxy (in nginx: proxy_buffering off)",
}
# On vLLM a lower priority goes first, and on SGLang a higher one.
PRIORITY_FLAGS = {
    "vllm": "--scheduling-policy priority, and send priority 10 with calls that can wait",
    "sglang": (
        "--enable-priority-scheduling --default-priority-value 0, and send priority -1 with calls "
        "that can wait"
    ),
}
# With which setting, on the engines that have one.
_SETTINGS = {
    "slots": {
        "vllm": "raise --max-num-seqs, and --gpu-memory-utilization if the KV cache is full",
        "sglang": "raise --max-running-requests, and --mem-fraction-static if the KV cache is full",
        "tgi": "raise --max-batch-total-tokens if it is set, or else --num-shard",
        "llama.cpp": "raise --parallel, and --ctx-size with it",
        "ollama": "raise OLLAMA_NUM_PARALLEL",
    },
    # Smaller steps alone do not do it: they are filled in order of arrival, so a long prompt takes all.
    "prefill_wait": {
        "vllm": "--long-prefill-token-threshold {chunk}, with --max-num-batched-tokens many times that"
    },
    "priority": PRIORITY_FLAGS,
    "prefill": {
        "vllm": "leave prefix caching on; raise --max-num-batched-tokens or --tensor-parallel-size",
        "sglang": "leave --disable-radix-cache off; raise --chunked-prefill-size",
        "tgi": "raise --max-batch-prefill-tokens or --num-shard",
        "llama.cpp": "keep --cache-prompt on; set --cache-reuse; raise --ubatch-size",
        "ollama": "raise the num_batch option",
    },
    "decode": {
        "vllm": "--speculative-config, --quantization or --tensor-parallel-size",
        "sglang": "--speculative-algorithm, --quantization or --tp-size",
        "tgi": "--speculate or --quantize",
        "llama.cpp": "raise --gpu-layers; --spec-type with --spec-draft-model",
        "ollama": "raise the num_gpu option; OLLAMA_KV_CACHE_TYPE",
    },
    "stalls": {
        "vllm": "--long-prefill-token-threshold {chunk}, or lower --max-num-batched-tokens",
        "sglang": "lower --chunked-prefill-size and set --enable-mixed-chunk",
        "tgi": "lower --max-batch-prefill-tokens",
        "llama.cpp": "lower --batch-size",
        "ollama": "lower the num_batch option",
    },
    "model_load": {
        "llama.cpp": "raise --sleep-idle-seconds and --models-max",
        "ollama": "raise OLLAMA_KEEP_ALIVE and OLLAMA_MAX_LOADED_MODELS",
    },
    "cache_report": {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"},
    "timings": {"vllm": "--enable-per-request-metrics", "ollama": "call /api/chat, not /v1"},
}
# Whether these help depends on the traffic, so where the engine model fits, its predictions replace them.
_PREDICTABLE = {"slots", "replica", "prefill_wait", "priority", "stalls", "tenant_limits"}
_NEEDS_THE_SERVER = (_PREDICTABLE - {"tenant_limits"}) | {"model_load", "timings", "slow_engine"}


def software_shown(named: str | None, found: SchedulerSettings) -> str | None:
    """SGLang's chat replies do not name it, but its order of work shows."""
    return named or ("sglang" if found.prefill_first else None)


def chunk_tokens(long_prompt_tokens: float, prefill_tokens_per_second: float | None) -> int | None:
    """How much of a long prompt to prefill in one step, as a power of two."""
    if not prefill_tokens_per_second:
        return None
    tokens = min(prefill_tokens_per_second * _CHUNK_SECONDS, long_prompt_tokens / _MIN_CHUNKS)
    return 1 << int(math.log2(max(tokens, MIN_CHUNK_TOKENS)))


def advise(
    remedies: Iterable[str], engine: str | None, chunk: int | None = None, *, accepted: float | None = None
) -> list[str]:
    """One sentence for each remedy. An engine that is not known gets vLLM's setting, as an example.

    `chunk` is from `chunk_tokens`, and `accepted` is the share of draft tokens, if the server reports any.
    """
    sentences = []
    size = chunk or f"at 1/{_MIN_CHUNKS} of a long prompt or less"
    for remedy in ("drafts" if each == "decode" and accepted is not None else each for each in remedies):
        name = "hosted" if engine == HOSTED and remedy in _NEEDS_THE_SERVER else remedy
        action = _REMEDIES[name]
        settings = _SETTINGS.get(name, {})
        if engine in settings:
            action += f" ({engine}: {settings[engine]})"
        elif engine is None and "vllm" in settings:
            action += f" (if the engine is vllm: {settings['vllm']})"
        is_general = remedy in _PREDICTABLE and engine != HOSTED
        sentences.append(
            f"{'General advice: ' * is_general}{action.format(chunk=size, accepted=percent(accepted))}."
        )
    return list(dict.fromkeys(sentences))
