"""An idle LLM server, in a process of its own, that keeps the true times of each call.

It prints its plain URL, its TLS URL and the path of its certificate authority. `GET /` gives the times.
"""

import asyncio
import json
import socket
import tempfile
from contextlib import suppress
from time import perf_counter as clock  # the same clock in every process

import hypercorn.asyncio
import trustme

from benchmarks.cost import replies

_truths = {}


async def _app(scope, receive, send):
    async def write(text, more=True):
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    if scope["type"] != "http":
        return
    start, body = {"type": "http.response.start", "status": 200}, b""
    while (message := await receive()).get("more_body"):
        body += message["body"]
    if scope["method"] == "GET":
        await send(start)
        await write(json.dumps(_truths), more=False)
        return

    job, received_at = json.loads(body + message["body"]), clock()
    if not job["stream"]:
        await asyncio.sleep(job["wait"] + job["pace"] * job["tokens"])
        await send(start)
        await write(replies.whole(job["tokens"])[0], more=False)
        _truths[job["model"]] = received_at, clock(), clock()
        return
    await send(start)
    role, *tokens, finish, usage, done = replies.chat(job["tokens"])
    times = []
    for index, token in enumerate([role + tokens[0], *tokens[1:]]):
        await asyncio.sleep(received_at + job["wait"] + index * job["pace"] - clock())
        times.append(clock())
        await write(token)
    await write(finish + usage + done, more=False)
    _truths[job["model"]] = received_at, times[0], times[-1]


def _main(folder):
    authority, config = trustme.CA(), hypercorn.Config()
    config.certfile = config.keyfile = f"{folder}/server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(config.certfile)
    authority.cert_pem.write_to_path(f"{folder}/authority.pem")
    plain, tls = listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    ports = [listener.getsockname()[1] for listener in listeners]
    config.insecure_bind, config.bind = [f"fd://{plain.detach()}"], [f"fd://{tls.detach()}"]
    config.errorlog = None
    print(f"http://127.0.0.1:{ports[0]} https://127.0.0.1:{ports[1]} {folder}/authority.pem", flush=True)
    asyncio.run(hypercorn.asyncio.serve(_app, config))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as certificates, suppress(KeyboardInterrupt):
        _main(certificates)
