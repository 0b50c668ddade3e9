"""Stand-ins for the read APIs of Jaeger and Tempo, with the limits and quirks that their sources document."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from otel_prefilltap import _names as names
from tests.support.traces import jaeger_ui, otlp, otlp_attributes


class _Backend:
    def __init__(self, calls, *, max_limit, silent_limit=None, required_headers=None):
        self.max_limit, self.required_headers = max_limit, required_headers or {}
        self.silent_limit = silent_limit  # applied without a word, as by a proxy or an older release
        self.traces, self.requests = {}, []
        for spans in calls:
            self.traces.setdefault(spans[0]["trace_id"], []).extend(spans)


class FakeJaeger(_Backend):
    """With `ui_api`, a release up to 2.20; without, a later one, which serves its UI at unknown paths."""

    def __init__(self, calls, *, ui_api, max_limit=100_000, **more):
        super().__init__(calls, max_limit=max_limit, **more)
        self.ui_api = ui_api

    def answer(self, path, query):
        services = sorted({span["service"] for spans in self.traces.values() for span in spans})
        if path == "/api/v3/services":
            return 200, {"services": services}
        if path == "/api/v3/traces":
            return self._v3(query)
        if self.ui_api and path == "/api/services":
            return 200, {"data": services, "total": len(services), "errors": None}
        if self.ui_api and path == "/api/traces":
            limit, window = int(query.get("limit", 100)), (int(query["start"]), int(query["end"]))
            if limit > self.max_limit:
                return 500, {"data": None, "errors": [{"code": 500, "msg": "search depth is too large"}]}
            return 200, jaeger_ui(self._find(query["service"], query.get("tags"), *window, limit))
        return 200, "<!doctype html><title>Jaeger UI</title>"

    def _v3(self, query):
        limit = int(query.get("query.num_traces", 100))
        if not 0 < limit <= self.max_limit:
            return 500, {"error": {"httpCode": 500, "message": "search depth is too large"}}
        window = [
            round(
                datetime.strptime(query[f"query.start_time_{end}"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
                * 1e6
            )
            for end in ("min", "max")
        ]
        spans = self._find(query["query.service_name"], query.get("query.attributes"), *window, limit)
        if not spans:
            return 404, {"error": {"httpCode": 404, "message": "No traces found"}}
        return 200, {"result": otlp(spans)}

    def _find(self, service, tags, first_us, last_us, limit):
        """Whole traces, newest first, in which one span meets every condition."""
        wanted = json.loads(tags or "{}").items()

        def matches(span):
            in_window = first_us <= span["start_ns"] // 1000 <= last_us
            return in_window and span["service"] == service and wanted <= span["attributes"].items()

        found = [spans for spans in self.traces.values() if any(map(matches, spans))]
        found.sort(key=lambda spans: -spans[0]["start_ns"])
        return [span for spans in found[:limit][: self.silent_limit] for span in spans]


class FakeTempo(_Backend):
    _QUERY = re.compile(
        r'\{ span\.(?P<present>[\w.]+) != nil( && resource\.service\.name = (?P<service>"([^"\\]|\\.)*"))? \}'
        r" \| select\((?P<selected>[\w., ]+)\)"
    )

    def __init__(self, calls, *, max_limit=262_144, partial=False, **more):
        super().__init__(calls, max_limit=max_limit, **more)
        self.partial = partial

    def answer(self, path, query):
        if path == "/api/search":
            return self._search(query)
        if path.startswith("/api/v2/traces/"):
            spans = self.traces[path.rpartition("/")[2].zfill(32)]
            trace = otlp(
                spans[:50] if self.partial else spans, lambda id: base64.b64encode(bytes.fromhex(id)).decode()
            )
            return 200, {"trace": trace, **({"status": "PARTIAL"} if self.partial else {})}
        return 404, "404 page not found"

    def _search(self, query):
        start, end, limit, per_set = (int(query[key]) for key in ("start", "end", "limit", "spss"))
        parsed = self._QUERY.fullmatch(query["q"])
        if limit > self.max_limit:
            return 400, f"limit {limit} exceeds max limit {self.max_limit}"
        if not parsed or per_set > 100 or not 0 < end - start <= 168 * 3600:
            return 400, "invalid search"
        service = parsed["service"] and json.loads(parsed["service"])
        selected = {name.partition(".")[2] for name in parsed["selected"].split(", ")}

        def summary(span):
            values = {**span["attributes"], "service.name": span["service"]}
            return {
                "spanID": span["span_id"],
                "startTimeUnixNano": str(span["start_ns"]),
                "attributes": otlp_attributes({key: values[key] for key in values.keys() & selected}),
            }

        traces = []
        # In no useful order, and a trace that only overlaps the window is found too.
        for trace_id, spans in sorted(self.traces.items(), key=lambda item: item[0][::-1]):
            overlaps = spans[0]["start_ns"] <= end * 10**9 and spans[-1]["end_ns"] >= start * 10**9
            matched = [
                s for s in spans if names.OUTCOME in s["attributes"] and service in (None, s["service"])
            ]
            if overlaps and matched and len(traces) < limit:
                span_set = {"matched": len(matched), "spans": [summary(span) for span in matched[:per_set]]}
                traces.append({"traceID": trace_id.lstrip("0"), "spanSets": [span_set]})
        return 200, {
            "metrics": {"completedJobs": 1, "totalJobs": 1},
            **({"traces": traces[: self.silent_limit]} if traces else {}),
        }


@contextmanager
def serving(backend):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            url = urlsplit(self.path)
            backend.requests.append(url.path)
            if all(self.headers[name] == value for name, value in backend.required_headers.items()):
                status, reply = backend.answer(url.path, dict(parse_qsl(url.query)))
            else:
                status, reply = 401, "no org id"
            body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response_only(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
