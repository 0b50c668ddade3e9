"""SGLang 0.5.23's own API server, scheduler and radix cache, with a timed sleep for the forward pass.

    PACE=8b STEP_LOG=steps.jsonl .cache/sglang/bin/python -m benchmarks.rig.paced_sglang --port 8000 [flags]

Output is random words. servers.py starts this with the environment that it needs.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers.utils

from benchmarks.rig.imaginary_gpu import PACE, ImaginaryGpu
from benchmarks.rig.workload import MODEL
from tests.e2e.programs import HOST, installed

# SGLang imports these, but never calls them here. Transformers must look first, or take them for real.
transformers.utils.is_torchvision_available()
for _name in ("sgl_kernel", "sgl_kernel.scalar_type", "torchvision", "torchvision.transforms"):
    sys.modules[_name] = MagicMock(name=_name)
sys.modules["torchvision.transforms.functional"] = MagicMock()

from sglang.launch_server import kill_process_tree, prepare_server_args, run_server  # noqa: E402
from sglang.srt.layers.logits_processor import LogitsProcessorOutput  # noqa: E402
from sglang.srt.managers import tp_worker  # noqa: E402
from sglang.srt.managers.schedule_batch import Req  # noqa: E402
from sglang.srt.managers.scheduler import Scheduler  # noqa: E402
from sglang.srt.managers.utils import GenerationBatchResult  # noqa: E402
from sglang.srt.model_executor.model_runner import ModelRunner  # noqa: E402

H100_DEFAULTS = ("--chunked-prefill-size", "8192", "--max-total-tokens", str(PACE.cache_tokens))
# The KV cache is only book-keeping, so it gets the smallest model that there can be.
TINY_MODEL = {
    "max_position_embeddings": 131072,
    "num_hidden_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
preempted = []  # since the last step


class PacedRunner(ModelRunner):
    """Builds SGLang's real pools of requests and tokens, but no model, attention kernels or graphs."""

    attn_backend = decode_cuda_graph_runner = prefill_cuda_graph_runner = sliding_window_size = None
    weight_load_mem_usage, prefill_aware_swa = 0, False

    def load_model(self):
        self.model, self.dtype = torch.nn.Identity(), self.model_config.dtype
        self.loader = SimpleNamespace(preloaded_weights_bytes=0)

    def init_attention_backends(self):
        pass

    def init_cuda_graphs(self, capture_decode_cuda_graph=True):
        pass


class PacedWorker(tp_worker.TpModelWorker):
    def __init__(self, **options):
        super().__init__(**options)
        self.imaginary_gpu = ImaginaryGpu()

    def forward_batch_generation(self, batch, **_):
        if batch.forward_mode.is_decode():
            work, prompts = [(length - 1, 1) for length in batch.seq_lens_cpu.tolist()], []
        else:  # in a mixed chunk, the decoding calls come last
            work = list(zip(batch.prefix_lens, batch.extend_lens, strict=True))
            prompts = batch.reqs[: len(work) - len(batch.decoding_reqs or ())]
        prefills = {
            call.rid: [*tokens, len(call.full_untruncated_fill_ids)]
            for call, tokens in zip(prompts, work, strict=False)
        }
        self.step = self.imaginary_gpu.launch(work, prefills, preempted[:])
        preempted.clear()
        tokens = torch.tensor([self.imaginary_gpu.token() for _ in work])
        return GenerationBatchResult(logits_output=LogitsProcessorOutput(None), next_token_ids=tokens)


def run_batch(self, *arguments, original=Scheduler.run_batch, **options):
    result = original(self, *arguments, **options)
    result.copy_done = self.tp_worker.step  # the scheduler waits for this before it reads the tokens
    return result


def reset_for_retract(self, original=Req.reset_for_retract):
    preempted.append(self.rid)
    original(self)


def serve():
    sys.modules[ModelRunner.__module__].ModelRunner, tp_worker.TpModelWorker = PacedRunner, PacedWorker
    Scheduler.run_batch, Req.reset_for_retract = run_batch, reset_for_retract
    multiprocessing.set_start_method("fork")  # import and hold SGLang only once, with the changes above
    multiprocessing.set_start_method = lambda *arguments, **options: None
    flags = [  # the last occurrence of a flag wins
        *("--model-path", str(installed("model")), "--served-model-name", MODEL, "--context-length", "32768"),
        *("--json-model-override-args", json.dumps(TINY_MODEL)),
        *("--device", "cpu", "--attention-backend", "torch_native", "--enable-cache-report", *H100_DEFAULTS),
        "--sleep-on-idle",  # or an idle scheduler spins on a core
        *sys.argv[1:],
        *("--host", HOST, "--nccl-port", "1"),  # never opened, and naming it saves probing for a free one
    ]
    with tempfile.TemporaryDirectory() as folder:  # a file, since torch's TCP store listens on every address
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        try:
            run_server(prepare_server_args(flags))
        finally:
            kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    serve()
