"""NVIDIA Dynamo 1.6.1's own frontend and router, before its mock prefill and decode workers.

    PACE=8b .cache/dynamo/bin/python -m benchmarks.rig.paced_dynamo --port 8000 [--prefill-workers 2] [flags]

The workers are NVIDIA's imitation of vLLM's scheduler, and take the other flags. Their steps have no noise
and no log, so there is no true split. A prefill step costs by its new tokens alone.
"""

import argparse
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.rig.imaginary_gpu import PACE
from benchmarks.rig.workload import MODEL
from tests.e2e.programs import HOST, free_ports, installed, running

BLOCK_TOKENS, MAX_BATCH = 16, 256
KV_TRANSFER = ("--kv-bytes-per-token", 131072, "--kv-transfer-bandwidth", 25)  # an 8B model, over 200 Gb/s


def write_paces(path):
    """The tables in which the workers look up their steps' times."""
    tokens, held = np.linspace(0, 16384, 257), np.linspace(0, PACE.cache_tokens, 65)
    contexts = np.geomspace(1, 32768, 16)
    decode = [
        [PACE.usual_seconds([(each, 1)] * round(np.clip(total / each, 1, MAX_BATCH))) for each in contexts]
        for total in held
    ]
    np.savez(
        path,
        prefill_isl=tokens,
        prefill_ttft_ms=[PACE.usual_seconds([(0, each or 1)]) * 1e3 for each in tokens],
        decode_active_kv_tokens=held,
        decode_context_length=contexts,
        decode_itl=np.array(decode) * 1e3,
    )


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def serve():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", required=True)
    for mode in "prefill", "decode":
        parser.add_argument(f"--{mode}-workers", type=int, default=1)
    options, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as stack:
        folder, [nats_port] = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_ports(1)
        environment = {
            **dict.fromkeys(("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_SYSTEM_HOST"), HOST),
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(folder / "discovery"),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "nats",  # its ZMQ plane would listen on every address
            "NATS_SERVER": f"nats://{HOST}:{nats_port}",
        }

        def start(*command, ready=lambda: True):
            process = stack.enter_context(
                running(command, env=environment, ready=ready, stdout=None, stderr=None)
            )
            stack.callback(process.kill)  # they would drain for half a minute
            return process

        write_paces(folder / "paces.npz")
        start("nats-server", "--addr", HOST, "--port", nats_port, ready=lambda: is_listening(nats_port))
        for mode in ["prefill"] * options.prefill_workers + ["decode"] * options.decode_workers:
            start(
                *(sys.executable, "-m", "dynamo.mocker", "--disaggregation-mode", mode),
                *("--model-path", installed("model"), "--model-name", MODEL),
                *("--discovery-backend", "file", "--event-plane", "nats", "--block-size", BLOCK_TOKENS),
                *("--num-gpu-blocks-override", PACE.cache_tokens // BLOCK_TOKENS),
                *("--planner-profile-data", folder / "paces.npz", *KV_TRANSFER, *flags),
            )
        start(
            sys.executable, "-m", "dynamo.frontend", "--http-host", HOST, "--http-port", options.port
        ).wait()


if __name__ == "__main__":
    serve()
