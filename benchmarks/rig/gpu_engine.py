"""An engine that really computes: transformers 5.17's continuous batching, behind a minimal chat API.

    STEP_LOG=steps.jsonl python -m benchmarks.rig.gpu_engine --port 8000

The model has the shape of Llama 3.1 8B, in bf16, with random weights; without a GPU it is a tiny one. The
scheduler, paged KV cache, prefix sharing and forward pass are transformers' own, with no CUDA graphs and no
scheduling ahead. Attention is the FlashAttention kernel that comes with PyTorch. Each word is one token.
It needs torch, transformers and aiohttp.
"""

import argparse
import asyncio
import json
import os
import time
import uuid
from zlib import crc32

import torch
from aiohttp import web
from transformers import AttentionInterface, AutoModelForCausalLM, GenerationConfig, LlamaConfig
from transformers.generation.configuration_utils import ContinuousBatchingConfig
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.scheduler import FIFOScheduler

from tests.e2e.programs import HOST

ON_GPU = torch.cuda.is_available()
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
TINY = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 1000}
BLOCK_TOKENS, CACHE_TOKENS = 32, 256_000


def flash_attention(module, query, key, value, attention_mask, cache, **batch):
    """transformers' own paged attention would need the flash-attn package."""
    key, value = cache.update(key, value, module.layer_idx, batch["read_index"], batch["write_index"])
    output, *_ = torch.ops.aten._flash_attention_forward(
        query.transpose(1, 2).squeeze(0).contiguous(),
        key.contiguous(),
        value.contiguous(),
        batch["cu_seq_lens_q"],
        batch["cu_seq_lens_k"],
        batch["max_seqlen_q"],
        batch["max_seqlen_k"],
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=module.scaling,
    )
    return output, None


def start_engine(max_batch_tokens, slots):
    shape = LLAMA_8B if ON_GPU else TINY
    config = LlamaConfig(
        **shape, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=32768
    )
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    AttentionInterface.register("paged|varlen", flash_attention)
    model.config._attn_implementation_internal = "paged|varlen" if ON_GPU else "paged|sdpa"
    settings = ContinuousBatchingConfig(
        block_size=BLOCK_TOKENS,
        num_blocks=(CACHE_TOKENS if ON_GPU else CACHE_TOKENS // 10) // BLOCK_TOKENS,
        max_batch_tokens=max_batch_tokens,
        max_requests_per_batch=slots,
        use_cuda_graph=False,
        use_async_batching=False,
    )
    engine = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), settings)
    engine.start()
    return engine


def log_steps(log, cached_tokens):
    """A step runs from when it is scheduled until its tokens are back from the GPU."""
    schedule, update, entry = FIFOScheduler.schedule_batch, ContinuousBatchProcessor.update_batch, {}

    def logged_schedule(scheduler, *budgets):
        entry.update(start=time.monotonic(), prefills={}, preempted=[], late=0.0)
        scheduled = schedule(scheduler, *budgets)
        for each in scheduled[0] or ():
            state, prompt_tokens = each.state, len(each.state.initial_tokens)
            if state.position_offset < prompt_tokens:
                entry["prefills"][state.request_id] = [
                    state.position_offset,
                    each.query_length,
                    prompt_tokens,
                ]
                cached_tokens.setdefault(state.request_id, state.position_offset)
        return scheduled

    def logged_update(processor):
        if ON_GPU:
            torch.cuda.synchronize()
        print(json.dumps(entry | {"end": time.monotonic()}), file=log)
        update(processor)

    FIFOScheduler.schedule_batch, ContinuousBatchProcessor.update_batch = logged_schedule, logged_update


def application(engine, cached_tokens):
    async def chat(request):
        body, reply_id, outputs = await request.json(), f"chatcmpl-{uuid.uuid4().hex[:16]}", asyncio.Queue()
        words = " ".join(message["content"] for message in body["messages"]).encode().split()
        vocabulary = engine.model.config.vocab_size
        prompt = [crc32(word) % vocabulary for word in words]
        engine.register_result_handler(reply_id, outputs.put_nowait)
        engine.add_request(prompt, reply_id, body["max_tokens"], streaming=True)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def send(**fields):
            await response.write(f"data: {json.dumps({'id': reply_id} | fields)}\n\n".encode())

        for _ in range(body["max_tokens"]):
            if error := (await outputs.get()).error:
                raise RuntimeError(error)
            await send(choices=[{"index": 0, "delta": {"content": " word"}}])
        details = {"cached_tokens": cached_tokens.pop(reply_id)}
        counts = {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
        await send(choices=[], usage=counts | {"prompt_tokens_details": details})
        await response.write(b"data: [DONE]\n\n")
        return response

    async def health(request):
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/health", health)])
    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-num-batched-tokens", type=int, default=8192)
    parser.add_argument("--max-num-seqs", type=int, default=1024)
    options, cached_tokens = parser.parse_args(), {}
    with open(os.environ["STEP_LOG"], "w", buffering=1) as log:
        log_steps(log, cached_tokens)
        engine = start_engine(options.max_num_batched_tokens, options.max_num_seqs)
        web.run_app(application(engine, cached_tokens), host=HOST, port=options.port)
        engine.stop(hard_stop=True)


if __name__ == "__main__":
    main()
