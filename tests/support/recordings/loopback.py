"""Play a recording again over real sockets, in real time."""

import asyncio
import json
import socket
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from .evidence import faster

CALL_HEADER = "x-recorded-call"
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "keep-alive")


class _Replayer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        arrived_at = time.monotonic()
        body = self.rfile.read(int(self.headers["content-length"]))
        call = self._find_call(body)
        if call is None:
            self.send_error(404, f"No such recorded call: name one with the {CALL_HEADER} header")
            return

        def sleep_until(offset_s):
            time.sleep(max(0.0, arrived_at + offset_s - time.monotonic()))

        chunks = [(at, text.encode()) for at, text in call["chunks"]]
        chunked = "content-length" not in dict(call["headers"])
        self.send_response_only(call["status"])
        for name, value in call["headers"]:
            if name not in _FRAMING_HEADERS:
                self.send_header(name, value)
        if chunked:
            self.send_header("transfer-encoding", "chunked")
        else:
            self.send_header("content-length", str(sum(len(data) for _, data in chunks)))
        sleep_until(call["headers_at"])
        self.end_headers()
        for at, data in chunks:
            sleep_until(at)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
        if chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _find_call(self, body):
        if CALL_HEADER in self.headers:
            return self.server.calls.get(self.headers[CALL_HEADER])
        wanted = (self.path, json.loads(body))
        return next((c for c in self.server.calls.values() if (c["path"], c["request"]) == wanted), None)

    def handle(self):
        with suppress(ConnectionError):  # the openai SDK hangs up at [DONE]
            super().handle()

    def log_message(self, format, *args):
        pass


class _ReplayServer(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN  # the default of 5 would delay a burst by a second


@contextmanager
def replay_server(calls, *, speed=1.0):
    """Answer each call as it was answered, timed from when its request arrives. Gives the root URL.

    A request names its call with CALL_HEADER, or else has the same path and JSON body. Timing fields
    in the replies are scaled with `speed`; `faster(call, speed)["truth"]` is what they then say.
    """
    with _ReplayServer(("127.0.0.1", 0), _Replayer) as server:
        server.calls = {call["id"]: faster(call, speed) for call in calls}
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def send_all(calls, url, *, speed=1.0, around=None):
    """Send the calls through httpx at their recorded times, and return each one's response, read in full.

    `around(call)` may give a context manager that is held during the call, such as a span that names it.
    """

    async def send(client, call, started_at):
        await asyncio.sleep(started_at + call["sent"] / speed - time.monotonic())
        headers = {"x-tenant-id": call["tenant"], CALL_HEADER: call["id"]}
        with around(call) if around else nullcontext():
            return await client.post(call["path"], json=call["request"], headers=headers)

    async def send_concurrently():
        # The server speaks plain HTTP, and loading certificates takes a while.
        transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None), verify=False)
        async with httpx.AsyncClient(base_url=url, transport=transport, timeout=300) as client:
            started_at = time.monotonic()
            return await asyncio.gather(*(send(client, call, started_at) for call in calls))

    return asyncio.run(send_concurrently())
