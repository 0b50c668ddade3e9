import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PathDistribution
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.server import Script, serve

BY_CHANCE = ("pool_wait", "client_lag")  # on a busy machine
APP = Path(__file__).with_name("app.py")
ACCEPT = Script([], headers={"content-type": "application/x-protobuf"})


def declared(wheel, extra):
    [metadata] = [path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info")]
    requirements = map(Requirement, PathDistribution(metadata).requires)
    return {r.name: r for r in requirements if not r.marker or r.marker.evaluate({"extra": extra or ""})}


def assert_three_trees(documents):
    names = {}
    for resource in (resource for document in documents for resource in document["resourceSpans"]):
        for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
            attributes = {pair["key"]: pair["value"] for pair in span["attributes"]}
            if span["name"] not in BY_CHANCE:
                names.setdefault(attributes["prefilltap.tenant"]["stringValue"], []).append(span["name"])
    tree = {"chat simulated", "network", "queue", "prefill", "decode"}
    assert {tenant: sorted(found) for tenant, found in names.items()} == dict.fromkeys(
        ["sync", "async", "httpx"], sorted(tree)
    )


def test_the_wheel_holds_the_package_and_its_types_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()

    assert "otel_prefilltap/py.typed" in names
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"otel_prefilltap"}


@pytest.mark.recipe(python="3.10", dependencies="oldest")
def test_the_oldest_versions_are_those_that_we_declare(install, wheel):
    versions, requirements = install.versions(), declared(wheel, install.recipe.extra)

    assert {name: Version(versions[name]) for name in requirements} == {
        name: next(Version(bound.version) for bound in requirement.specifier if bound.operator == ">=")
        for name, requirement in requirements.items()
    }


def test_an_app_exports_to_a_file_and_over_http_and_imports_nothing_of_the_extra(install, wheel, base_url):
    with serve(ACCEPT) as receiver:
        options = json.dumps({"file": "app.jsonl", "endpoint": receiver.url})
        imported = install.output("python", APP, base_url, options, OTEL_METRICS_EXPORTER="otlp").split()

    assert_three_trees(map(json.loads, (install.folder / "app.jsonl").read_text().splitlines()))
    traces = [request.body for request in receiver.requests if request.path == "/v1/traces"]
    assert_three_trees(MessageToDict(messages.ExportTraceServiceRequest.FromString(body)) for body in traces)
    *_, metrics = (request.body for request in receiver.requests if request.path == "/v1/metrics")
    [resource] = ExportMetricsServiceRequest.FromString(metrics).resource_metrics
    by_name = {metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics}
    assert sum(point.as_int for point in by_name["prefilltap.requests"].sum.data_points) == 3
    assert by_name["prefilltap.ttft"].histogram.data_points
    # httpx itself brings anyio.
    assert not set(imported) & (declared(wheel, "cli").keys() - declared(wheel, None).keys() - {"anyio"})


def test_an_app_exports_over_grpc(install, base_url):
    documents = []

    class Receiver(service.TraceServiceServicer):
        def Export(self, request, context):
            documents.append(MessageToDict(request))
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Receiver(), server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": endpoint}
        install.output("python", APP, base_url, "{}", **variables)
    finally:
        server.stop(None)

    assert_three_trees(documents)
