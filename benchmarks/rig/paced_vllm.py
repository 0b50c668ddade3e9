"""vLLM 0.32.0's own API server, scheduler and prefix cache, with a timed sleep for the forward pass.

    PACE=8b STEP_LOG=steps.jsonl .cache/vllm/bin/python -m benchmarks.rig.paced_vllm --port 8000 [vLLM flags]

Output is random words. servers.py starts this with the environment that it needs.
"""

import sys
from concurrent.futures import Future

import torch
import vllm.config.vllm
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

from benchmarks.rig.imaginary_gpu import PACE, ImaginaryGpu
from benchmarks.rig.workload import MODEL
from tests.e2e.programs import HOST, installed

H100_DEFAULTS = ("--max-num-batched-tokens", "8192", "--max-num-seqs", "1024", "--block-size", "16")


class PacedStep(Future):
    """Asking for its result blocks until the step ends."""

    def __init__(self, output, step):
        super().__init__()
        self.set_result(output)
        self._step = step

    def result(self, timeout=None):
        self._step.synchronize()
        return super().result()


class PacedExecutor(Executor):
    def _init_executor(self):
        self.gpu, self.prompt_tokens = ImaginaryGpu(), {}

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
        tokens = [[self.gpu.token()] if sum(work[key]) >= self.prompt_tokens[key] else [] for key in work]
        output = ModelRunnerOutput(list(work), {key: index for index, key in enumerate(work)}, tokens)
        if work:
            self.step = PacedStep(output, self._launch(work, batch.preempted_req_ids or ()))
        done = Future()
        done.set_result(None if work else output)  # after None, the engine calls sample_tokens
        return done if non_block else done.result()

    def _launch(self, work, preempted):
        prefills = {
            _reply_id(key): [before, new, self.prompt_tokens[key]]
            for key, (before, new) in work.items()
            if before < self.prompt_tokens[key]
        }
        return self.gpu.launch(work.values(), prefills, list(map(_reply_id, preempted)))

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
