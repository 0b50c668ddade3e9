"""vLLM 0.32.0's own API server, scheduler and prefix cache, with a timed sleep for the forward pass.

    PACE=8b STEP_LOG=steps.jsonl .cache/vllm/bin/python -m benchmarks.rig.paced_vllm --port 8000 [vLLM flags]

Output is random words. servers.py starts this with the environment that it needs.
"""

import json
import os
import random
import sys
import time
from concurrent.futures import Future

import torch
import vllm.config.vllm
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

from benchmarks.rig.paces import PACES
from benchmarks.rig.workload import MODEL, WORDS
from tests.e2e.programs import HOST, installed

PACE = PACES[os.environ["PACE"]]
H100_DEFAULTS = ("--max-num-batched-tokens", "8192", "--max-num-seqs", "1024", "--block-size", "16")


class PacedStep(Future):
    """Asking for its result blocks until the step ends."""

    def __init__(self, output, entry, log):
        super().__init__()
        self.set_result(output)
        self._entry, self._log = entry, log

    def result(self, timeout=None):
        time.sleep(max(0.0, self._entry["end"] - time.monotonic()))
        print(json.dumps(self._entry | {"late": time.monotonic() - self._entry["end"]}), file=self._log)
        return super().result()


class PacedExecutor(Executor):
    def _init_executor(self):
        vocabulary = json.loads((installed("model") / "vocab.json").read_text())
        self.words = [vocabulary["Ġ" + word] for word in WORDS]  # "Ġ" is a leading space
        self.rng, self.free_at, self.prompt_tokens = random.Random(0), 0.0, {}
        self.log = open(os.environ["STEP_LOG"], "w", buffering=1)  # noqa: SIM115

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        """Answer the questions of start-up. The KV cache is only book-keeping: nothing is allocated."""
        size = self.cache_config.block_size
        spec = FullAttentionSpec(block_size=size, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)
        return {
            "get_kv_cache_spec": [{"model.layers.0.self_attn.attn": spec}],
            "get_supported_kv_cache_layouts": [["LBNHC"]],
            "determine_available_memory": [PACE.cache_tokens // size * spec.page_size_bytes],
            "get_supported_tasks": [("generate",)],
        }.get(method, [])

    def execute_model(self, batch, non_block=False):
        for key in batch.finished_req_ids:
            self.prompt_tokens.pop(key, None)
        running = batch.scheduled_cached_reqs
        before = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in batch.scheduled_new_reqs:  # those resumed after preemption too
            before[new.req_id] = new.num_computed_tokens
            self.prompt_tokens[new.req_id] = len(new.prefill_token_ids)
        work = {key: (before[key], tokens) for key, tokens in batch.num_scheduled_tokens.items()}
        tokens = [
            [self.rng.choice(self.words)] if sum(work[key]) >= self.prompt_tokens[key] else [] for key in work
        ]
        output = ModelRunnerOutput(list(work), {key: index for index, key in enumerate(work)}, tokens)
        if work:
            self.step = PacedStep(output, self._book_step(work, batch.preempted_req_ids or ()), self.log)
        done = Future()
        done.set_result(None if work else output)  # after None, the engine calls sample_tokens
        return done if non_block else done.result()

    def _book_step(self, work, preempted):
        start = max(self.free_at, time.monotonic() + PACE.host)
        self.free_at = start + PACE.step_seconds(work.values(), self.rng, start)
        prefills = {
            _reply_id(key): [before, new, self.prompt_tokens[key]]
            for key, (before, new) in work.items()
            if before < self.prompt_tokens[key]
        }
        preempted = list(map(_reply_id, preempted))
        return {"start": start, "end": self.free_at, "prefills": prefills, "preempted": preempted}

    def sample_tokens(self, grammar_output, non_block=False):
        return self.step if non_block else self.step.result()

    def check_health(self):
        pass

    @classmethod
    def supports_async_scheduling(cls):
        return True  # so vLLM turns it on, as on a GPU, unless given --no-async-scheduling


def _reply_id(key):
    return key.rpartition("-")[0]  # the engine adds a suffix


def serve():
    from vllm.entrypoints.launchers.api_server.entry import main

    # The CPU platform would turn scheduling ahead off, and force blocks of 128 tokens.
    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
    vllm.config.vllm.HAS_TRITON = True  # the GPU runner's kernels would need it, but none runs
    sys.modules["paced_vllm"] = sys.modules[__name__]
    sys.argv[1:] = [  # the last occurrence of a flag wins
        *("--model", str(installed("model")), "--served-model-name", MODEL, "--enforce-eager"),
        *("--hf-overrides", '{"max_position_embeddings": 131072}', "--max-model-len", "32768"),
        *("--distributed-executor-backend", "paced_vllm.PacedExecutor", *H100_DEFAULTS),
        *("--enable-per-request-metrics", "--enable-prompt-tokens-details"),
        *sys.argv[1:],
        *("--host", HOST),
    ]
    main()


if __name__ == "__main__":
    serve()
