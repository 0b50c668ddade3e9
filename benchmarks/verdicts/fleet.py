"""Plant a noisy tenant, then a slow replica, in a fleet of real programs, and check the report's verdicts.

    client -> gunicorn (4 workers, 10% sampled to Jaeger, every_call to a file) -> nginx -> 2 rig replicas

python -m benchmarks.verdicts.fleet [--seconds 60] [--keep FOLDER]

It needs `tests/e2e/install.sh vllm jaeger`, and nginx on the PATH.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp

from benchmarks.rig.servers import ROOT, replica
from benchmarks.rig.workload import arrivals
from otel_prefilltap._traces.files import Files
from tests.e2e.backends import jaeger
from tests.e2e.programs import HOST, answers, free_ports, running

NGINX_CONFIG = """
daemon off; master_process off; user {user} {group}; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream replicas {{ {servers} }}
    server {{
        listen {address};
        location / {{
            proxy_pass http://replicas; proxy_http_version 1.1; proxy_buffering off;
            add_header X-Upstream-Addr $upstream_addr;
        }}
    }}
}}"""


@contextmanager
def nginx(replicas):
    address = f"{HOST}:{free_ports(1)[0]}"
    servers = " ".join(f"server {HOST}:{each.port};" for each in replicas)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "nginx.conf")
        owner = {"user": config.parent.owner(), "group": config.parent.group()}
        config.write_text(NGINX_CONFIG.format(servers=servers, address=address, **owner))
        command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with running(command, ready=lambda: answers(f"http://{address}/health")):
            yield f"http://{address}"


@contextmanager
def service(name, llm_url, otlp_endpoint, every_call):
    address = f"{HOST}:{free_ports(1)[0]}"
    command = [sys.executable, "-m", "gunicorn", "benchmarks.verdicts.service:app", "--bind", address]
    environment = {
        "OTEL_SERVICE_NAME": name,
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": otlp_endpoint,
        "EVERY_CALL": str(every_call),
        "LLM_URL": llm_url,
    }
    with running(
        [*command, "--workers", 4, "--worker-class", "uvicorn_worker.UvicornWorker"],
        env=environment,
        ready=lambda: answers(f"http://{address}/health"),
        cwd=ROOT,
    ):
        yield f"http://{address}"


async def send(calls, url):
    async with aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(force_close=True, limit=0)
    ) as session:

        async def send_one(call):
            await asyncio.sleep(call.at)
            async with session.post(
                "/chat", json=call.request, headers={"x-tenant-id": call.tenant}
            ) as reply:
                await reply.read()

        await asyncio.gather(*map(send_one, calls))


def report(*source):
    command = [sys.executable, "-m", "otel_prefilltap", "report", *map(str, source), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def causes(read):
    kinds = ("noisy_tenant", "slow_replica")
    return {
        (finding["kind"], finding["about"][0]) for finding in read["findings"] if finding["kind"] in kinds
    }


def is_right(name, replicas, calls, cause, tracing, folder):
    """Every call must name the cause. The sample may say that it cannot tell, but must name nothing else."""
    path = Path(folder, f"{name}.jsonl")
    path.unlink(missing_ok=True)
    with nginx(replicas) as llm_url, service(name, llm_url, tracing.otlp_endpoint, path) as url:
        asyncio.run(send(calls, url))
    whole, sample = report(path), report("--jaeger", tracing.url, "--service", name)
    for title, read in ("every_call", whole), ("Jaeger", sample):
        first = read["findings"][0]
        print(
            f"{name}, {title}: {read['requests']} of {len(calls)} calls. {first['headline']} "
            f"{first['evidence']}"
        )
    in_jaeger = {int(each["traceID"], 16) for each in tracing.traces(name, operation="decode")}
    same_ids = in_jaeger <= {int(call.trace_id, 16) for call in Files([path]).calls()}
    return causes(whole) == {cause} >= causes(sample) and whole["requests"] == len(calls) and same_ids


def main(seconds, folder):
    with ExitStack() as stack:
        tracing, first = stack.enter_context(jaeger()), stack.enter_context(replica("8b"))
        with replica("8b") as second:
            calls = arrivals("mixed", seed=41, seconds=seconds)
            right = [is_right("bursts", [first, second], calls, ("noisy_tenant", "globex"), tracing, folder)]
        with replica("8b-slow") as slow:
            calls = arrivals("mixed", seed=42, seconds=seconds, without=["globex"])
            cause = "slow_replica", f"{HOST}:{slow.port}"
            right.append(is_right("slow-replica", [first, slow], calls, cause, tracing, folder))
    print(f"{sum(right)} of {len(right)} verdicts are right.")
    sys.exit(not all(right))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--keep", metavar="FOLDER", help="leave the trace files in this folder")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(given.seconds, given.keep or temporary)
