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
from urllib.request import Request

from tests.e2e.programs import CACHE, HOST, answers, free_ports, installed, running

from .workload import MODEL

GPU = "gpu"  # in place of a pace: the engine that really computes
ROOT = Path(__file__).resolve().parents[2]
START_TIMEOUT_S = 300
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # import and hold vLLM only once
    "VLLM_USE_V2_MODEL_RUNNER": "1",  # as on a GPU; the scheduler reads it
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": HOST,
    "SGLANG_CACHE_DIR": str(CACHE / "sglang/cache"),
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass
class RigReplica:
    port: int
    step_log: Path

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def steps(self):
        lines = self.step_log.read_text().splitlines() if self.step_log.exists() else []
        return list(map(json.loads, lines))

    def is_ready(self):
        """Dynamo's frontend is healthy before its workers are, so only a reply shows it."""
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Ready?"}], "max_tokens": 2}
        headers = {"content-type": "application/json"}
        return answers(Request(f"{self.url}/v1/chat/completions", json.dumps(body).encode(), headers))


@contextmanager
def replica(pace="8b", *flags, engine="vllm"):
    """`pace` is a key of paces.PACES. `engine` is vllm, sglang or dynamo, and takes about 15 s to start."""
    [port] = free_ports(1)
    python, module = (
        (sys.executable, "gpu_engine")
        if pace == GPU
        else (installed(engine) / "bin/python", f"paced_{engine}")
    )
    with tempfile.TemporaryDirectory() as folder:
        server = RigReplica(port, Path(folder, "steps.jsonl"))
        with running(
            [python, "-m", f"benchmarks.rig.{module}", "--port", port, *flags],
            env=ENVIRONMENT | {"PACE": pace, "STEP_LOG": str(server.step_log)},
            ready=(lambda: answers(f"{server.url}/health")) if pace == GPU else server.is_ready,
            timeout_s=START_TIMEOUT_S,
            cwd=ROOT,
        ):
            yield server
