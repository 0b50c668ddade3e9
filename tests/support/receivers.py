"""OTLP receivers on loopback, and a reader of trace files. All give spans as OTLP's own messages."""

import base64
import gzip
import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.server import Received as Request
from tests.support.server import Script, serve

Traces = trace_service_pb2.ExportTraceServiceRequest
Metrics = metrics_service_pb2.ExportMetricsServiceRequest
LISTING = "calls in flight"
ACCEPT = Script([], headers={"content-type": "application/x-protobuf"})


class Received:
    def __init__(self, url=None, requests=()):
        self.url = url
        self._requests = requests

    def messages(self, kind=Traces):
        return [message for message, _, _ in self.requests() if isinstance(message, kind)]

    def requests(self):
        """Each is a message, a path and headers."""
        return list(self._requests)

    def resources(self):
        return [values(part.resource) for message in self.messages() for part in message.resource_spans]

    def spans(self):
        parts = [part for message in self.messages() for part in message.resource_spans]
        return [span for part in parts for scope in part.scope_spans for span in scope.spans]

    def calls(self):
        """The parents, having checked that no span came twice and that every tree is whole."""
        spans, children = [span for span in self.spans() if span.name != LISTING], defaultdict(list)
        assert len({span.span_id for span in spans}) == len(spans)
        parents = {span.span_id: span for span in spans if span.kind == span.SPAN_KIND_CLIENT}
        for span in spans:
            if span.span_id not in parents:
                assert span.trace_id == parents[span.parent_span_id].trace_id
                children[span.parent_span_id].append((span.start_time_unix_nano, span.end_time_unix_nano))
        for parent in parents.values():
            starts, ends = zip(*sorted(children[parent.span_id]), strict=True)
            assert (*starts, parent.end_time_unix_nano) == (parent.start_time_unix_nano, *ends)
        return list(parents.values())

    def listings(self):
        return [span for span in self.spans() if span.name == LISTING]

    def tenants(self):
        return sorted(values(call)["prefilltap.tenant"] for call in self.calls())


def values(message):
    return {pair.key: _value(pair.value) for pair in message.attributes}


def _value(any_value):
    value = getattr(any_value, any_value.WhichOneof("value"))
    if any_value.HasField("kvlist_value"):
        return {pair.key: _value(pair.value) for pair in value.values}
    return tuple(map(_value, value.values)) if any_value.HasField("array_value") else value


class _OverHttp(Received):
    def requests(self):
        result = []
        for request in list(self._requests):
            headers = dict(request.headers)
            body = (
                gzip.decompress(request.body) if headers.get("content-encoding") == "gzip" else request.body
            )
            kind = Metrics if "metrics" in request.path else Traces
            result.append((kind.FromString(body), request.path, headers))
        return result


@contextmanager
def http_receiver(*scripts, tls=None):
    with serve(*scripts or [ACCEPT], tls=tls) as server:
        yield _OverHttp(server.url, server.requests)


class Collector(_OverHttp):
    """Keeps what it accepts, and can be stopped and restarted. `refuse(body)` may give (status, headers)."""

    def __init__(self, delay=0.0, refuse=lambda body: None):
        super().__init__(requests=[])
        self.delay, self.refuse, self._port = delay, refuse, 0

    def __enter__(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                time.sleep(collector.delay)
                status, headers = collector.refuse(body) or (200, {})
                if status == 200:
                    collector._requests.append(Request(self.path, self.headers.items(), body))
                self.send_response_only(status)
                for name, value in {"content-length": "0", **headers}.items():
                    self.send_header(name, value)
                if self.close_connection:
                    self.send_header("connection", "close")
                self.end_headers()

        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), Handler)
        self._port = self._server.server_port
        self.url = f"http://127.0.0.1:{self._port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


@contextmanager
def grpc_receiver(silent=False, refuse=lambda request, context: None, socket=None):
    class Service:
        def __init__(self, reply):
            self.reply = reply

        def Export(self, request, context):
            refuse(request, context)
            requests.append((request, None, dict(context.invocation_metadata())))
            if silent:
                over.wait()
            return self.reply

    requests, over, server = [], threading.Event(), grpc.server(ThreadPoolExecutor(4))
    traces, metrics = trace_service_pb2, metrics_service_pb2
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(
        Service(traces.ExportTraceServiceResponse()), server
    )
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(
        Service(metrics.ExportMetricsServiceResponse()), server
    )
    port = server.add_insecure_port("127.0.0.1:0")
    if socket:
        server.add_insecure_port(f"unix://{socket}")
    server.start()
    try:
        yield Received(f"http://127.0.0.1:{port}", requests)
    finally:
        over.set()
        server.stop(0).wait()


def read_file(path):
    def with_base64_ids(fields):
        for key in {"traceId", "spanId", "parentSpanId"} & fields.keys():
            fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
        return fields

    lines = Path(path).read_bytes().splitlines()
    messages = [ParseDict(json.loads(line, object_hook=with_base64_ids), Traces()) for line in lines]
    return Received(requests=[(message, None, {}) for message in messages])
