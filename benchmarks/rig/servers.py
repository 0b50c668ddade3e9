"""Start replicas on loopback. Each is fresh, so its prefix cache is empty.

with replica("8b") as fast, replica("8b-slow", "--max-num-seqs", "16") as slow:
    client = openai.OpenAI(base_url=f"{fast.url}/v1", api_key="unused")  # the model is workload.MODEL
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.e2e.programs import HOST, answers, free_ports, installed, running

GPU = "gpu"  # in place of a pace: the engine that really computes
ROOT = Path(__file__).resolve().parents[2]
START_TIMEOUT_S = 300
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # import and hold vLLM only once
    "VLLM_USE_V2_MODEL_RUNNER": "1",  # as on a GPU; the scheduler reads it
}


@dataclass
class RigReplica:
    port: int
    step_log: Path

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def steps(self):
        return [json.loads(line) for line in self.step_log.read_text().splitlines()]


@contextmanager
def replica(pace="8b", *flags):
    """`pace` is a key of paces.PACES, and `flags` go to vLLM. It takes about 15 s to start, and 1 GB."""
    [port] = free_ports(1)
    python, module = (
        (sys.executable, "gpu_engine") if pace == GPU else (installed("vllm") / "bin/python", "paced_vllm")
    )
    with tempfile.TemporaryDirectory() as folder:
        server = RigReplica(port, Path(folder, "steps.jsonl"))
        with running(
            [python, "-m", f"benchmarks.rig.{module}", "--port", port, *flags],
            env=VLLM_ENVIRONMENT | {"PACE": pace, "STEP_LOG": str(server.step_log)},
            ready=lambda: answers(f"{server.url}/health"),
            timeout_s=START_TIMEOUT_S,
            cwd=ROOT,
        ):
            yield server
