"""What to change for each kind of slowness, with the setting for each engine."""

import math
from collections.abc import Iterable
from typing import Literal

Remedy = Literal[
    "slots", "prefill_wait", "refuse_early", "priority", "tenant_limits", "prefill", "decode", "stalls",
    "model_load", "network", "pool", "hosted", "timings", "reader", "buffering", "unseen",
]  # fmt: skip

HOSTED = "hosted"  # stands in for the engine of an API that somebody else runs

_CHUNK_SECONDS, _LEAST_CHUNKS, _LEAST_CHUNK_TOKENS = 0.1, 4, 64
_REMEDIES: dict[Remedy, tuple[str, dict[str, str]]] = {
    "slots": (
        "Let more calls run at once, or add a replica",
        {
            "vllm": "raise --max-num-seqs, and --gpu-memory-utilization if the KV cache is full",
            "sglang": "raise --max-running-requests, and --mem-fraction-static if the KV cache is full",
            "tgi": "raise --max-batch-total-tokens and --max-batch-size",
            "llama.cpp": "raise --parallel, and --ctx-size with it",
            "ollama": "raise OLLAMA_NUM_PARALLEL",
        },
    ),
    "prefill_wait": (
        "Let short prompts past long ones: give those a replica of their own, or prefill them in chunks, "
        "which delays their own first token",
        # Smaller steps alone do not do it: they are filled in order of arrival, so a long prompt takes all.
        {"vllm": "--long-prefill-token-threshold {chunk}, with --max-num-batched-tokens many times that"},
    ),
    "refuse_early": (
        "Refuse calls that would time out anyway",
        {
            "vllm": "set --max-num-queued-reqs",
            "sglang": "set --max-queued-requests",
            "tgi": "lower --max-concurrent-requests",
            "ollama": "lower OLLAMA_MAX_QUEUE",
        },
    ),
    "priority": (
        "Use priority scheduling, in the engine or at a gateway, so that interactive calls go first",
        {
            "vllm": "--scheduling-policy priority, and a priority in each request",
            "sglang": "--enable-priority-scheduling, and a priority in each request",
        },
    ),
    "tenant_limits": ("Set per-tenant limits on concurrency or prompt size, in the app or at a gateway", {}),
    "prefill": (
        "Shorten the prompts, and put their fixed part first so that the prefix cache holds it",
        {
            "vllm": "--enable-prefix-caching; raise --max-num-batched-tokens or --tensor-parallel-size",
            "sglang": "leave --disable-radix-cache off; raise --chunked-prefill-size",
            "tgi": "raise --max-batch-prefill-tokens or --num-shard",
            "llama.cpp": "keep --cache-prompt on; set --cache-reuse; raise --ubatch-size",
            "ollama": "set OLLAMA_FLASH_ATTENTION=1; raise the num_batch option",
        },
    ),
    "decode": (
        "Ask for fewer tokens, or generate faster: a smaller or quantized model, or speculative decoding",
        {
            "vllm": "--speculative-config, --quantization or --tensor-parallel-size",
            "sglang": "--speculative-algorithm, --quantization or --tp-size",
            "tgi": "--speculate or --quantize",
            "llama.cpp": "raise --gpu-layers; --spec-type with --spec-draft-model",
            "ollama": "raise the num_gpu option; OLLAMA_KV_CACHE_TYPE",
        },
    ),
    "stalls": (
        "Keep new prompts from pausing the running streams",
        {
            "vllm": "--long-prefill-token-threshold {chunk}, or lower --max-num-batched-tokens",
            "sglang": "lower --chunked-prefill-size and set --enable-mixed-chunk",
            "tgi": "raise --max-waiting-tokens",
            "llama.cpp": "lower --batch-size",
            "ollama": "lower the num_batch option",
        },
    ),
    "model_load": (
        "Keep the model in memory",
        {
            "llama.cpp": "raise --sleep-idle-seconds and --models-max",
            "ollama": "raise OLLAMA_KEEP_ALIVE and OLLAMA_MAX_LOADED_MODELS",
        },
    ),
    "network": ("Reuse one client, so that connections stay open, and run it nearer to the server", {}),
    "pool": ("Raise max_connections in the client's httpx.Limits, and close streams when done with them", {}),
    "hosted": ("The provider runs this server: try a priority tier, another region or a smaller model", {}),
    "timings": (
        "Stream the calls, have the server report its timings, or collect more traffic",
        {"vllm": "--enable-per-request-metrics", "ollama": "call /api/chat, not /v1"},
    ),
    "unseen": (
        "Look for what these traces do not show: other clients of the server, or a gateway before it",
        {},
    ),
    "reader": ("Read streams promptly: move slow work out of the reading loop and off the event loop", {}),
    "buffering": ("Turn off response buffering in the proxy (in nginx: proxy_buffering off)", {}),
}
_NEEDS_THE_SERVER = {"slots", "prefill_wait", "refuse_early", "priority", "stalls", "model_load"}


def chunk_tokens(long_prompt_tokens: float | None, prefill_tokens_per_second: float | None) -> int | None:
    """How much of a long prompt to prefill in one step: as long as a short call may be kept waiting.

    A power of two. Below the least, a step's fixed cost outweighs its work.
    """
    if not long_prompt_tokens or not prefill_tokens_per_second:
        return None
    tokens = min(prefill_tokens_per_second * _CHUNK_SECONDS, long_prompt_tokens / _LEAST_CHUNKS)
    return 1 << int(math.log2(max(tokens, _LEAST_CHUNK_TOKENS)))


def advise(remedies: Iterable[Remedy], engine: str | None, chunk: int | None = None) -> list[str]:
    """One sentence for each remedy. An engine that is not known gets vLLM's setting, as an example.

    `chunk` is from `chunk_tokens`.
    """
    sentences, size = [], chunk or f"at 1/{_LEAST_CHUNKS} of a long prompt or less"
    for remedy in remedies:
        action, settings = _REMEDIES["hosted" if engine == HOSTED and remedy in _NEEDS_THE_SERVER else remedy]
        if engine in settings:
            action += f" ({engine}: {settings[engine]})"
        elif engine is None and "vllm" in settings:
            action += f" (if the engine is vllm: {settings['vllm']})"
        sentences.append(f"{action.format(chunk=size)}.")
    return list(dict.fromkeys(sentences))
