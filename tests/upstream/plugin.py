"""A pytest plugin for another project's tests: it turns us on, records results, and keeps to loopback."""

import ipaddress
import json
import os
import socket
import sys
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from otel_prefilltap import _guard, flush, instrument
from otel_prefilltap._wire.dialects import dialects_for
from otel_prefilltap._wire.request import read_request

MODE = os.environ["PREFILLTAP_MODE"]
LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")

results = {"outcomes": {}, "calls": 0, "warnings": []}
own_addresses = set()  # the ports and paths that this process has bound
blocked = []


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")


def port_or_path(address):
    return address[1] if isinstance(address, tuple) else os.fsdecode(address)


def bind(sock, address, bind=socket.socket.bind):
    bind(sock, address)
    own_addresses.add(port_or_path(sock.getsockname()))


def keep_to_own_servers(event, arguments):
    """Stop a test before it looks up another host, or connects to anything that it did not start."""
    if event in LOOKUPS:
        is_allowed = is_loopback(arguments[0])
    elif event in ("socket.connect", "socket.sendto"):
        address = arguments[1]
        is_local = not isinstance(address, tuple) or is_loopback(address[0])
        is_allowed = is_local and port_or_path(address) in own_addresses
    else:
        return
    if not is_allowed:
        blocked.append(event)
        raise ConnectionRefusedError("not a server of these tests")


class CallCounter(SpanProcessor):
    def on_end(self, span):
        results["calls"] += "prefilltap.outcome" in span.attributes


def take_every_post_for_a_call():
    chat = dialects_for("/chat/completions")
    for name, module in list(sys.modules.items()):
        if name.startswith("otel_prefilltap._tap"):
            if vars(module).get("dialects_for") is dialects_for:
                module.dialects_for = lambda path: chat
            if vars(module).get("read_request") is read_request:
                module.read_request = lambda candidates, body: read_request(chat, b'{"stream": true}')


socket.socket.bind = bind
sys.addaudithook(keep_to_own_servers)
if MODE != "off":
    provider = TracerProvider()
    provider.add_span_processor(CallCounter())
    instrument(tracer_provider=provider)
if MODE == "every-post":
    take_every_post_for_a_call()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    outcomes = results["outcomes"]
    if blocked:
        blocked.clear()
        outcomes[item.nodeid] = "left out for reaching elsewhere"
    elif outcomes.get(item.nodeid, "passed") == "passed":
        outcomes[item.nodeid] = report.outcome
    return report


def pytest_sessionfinish():
    flush()
    results["warnings"] = sorted(_guard._warned)
    Path(f"{MODE}.json").write_text(json.dumps(results))
