"""Send one made-up call through the real hook and exporters, and say whether it arrived, or why not."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from time import monotonic

import httpx
from opentelemetry import trace
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import Decision

from .._guard import log, warnings_so_far
from .._instrument import flush, instrument
from .._tap.clients import hook
from .._telemetry.exclusions import excluded_urls
from .._telemetry.export.losses import Loss
from .._telemetry.export.outbox import Outbox
from .._telemetry.export.senders import NO_ANSWER
from .._telemetry.tenants import tenant
from .libraries import Library, find_libraries, installed_versions

_NAME = "prefilltap-doctor"  # the service, tenant and model, so that no report mistakes it for real traffic
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
_REPLY = (
    b'data: {"choices":[{"index":0,"delta":{"content":"Hello"}}]}\n\n',
    b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n',
    b"data: [DONE]\n\n",
)
_POLL_SECONDS = 0.1


@dataclass
class Checkup:
    libraries: list[Library] = field(default_factory=list)
    destination: str | None = None
    service: str | None = None  # the name that the environment gives the app
    sampler: str | None = None
    trace_id: str | None = None
    delivered: bool = False
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def run_checks(endpoint: str | None, file: str | None, timeout: float) -> Checkup:
    with redirect_stdout(sys.stderr):  # for OTEL_TRACES_EXPORTER=console
        result = _send_test_trace(endpoint, file, timeout)
    result.libraries = find_libraries()
    for library in result.libraries:
        if result.destination and library.status == "not hooked":
            result.problems.append(
                f"{library.name} {library.version} cannot be hooked, so its calls are not traced."
            )
    return result


def _send_test_trace(endpoint: str | None, file: str | None, timeout: float) -> Checkup:
    log.disabled = True  # it would repeat the problems
    result = _read_variables(has_destination=endpoint is not None or file is not None)
    # opentelemetry-instrument sets a global provider, which would not tell us whether it delivered. Our own
    # exporter reads the same variables, with the defaults that it has put there.
    trace.get_tracer_provider = trace.ProxyTracerProvider
    try:
        if excluded_urls():
            result.notes.append(
                "Calls whose URL matches OTEL_PYTHON_[PREFILLTAP_]EXCLUDED_URLS are not traced."
            )
        # The sampler and the exclusions are already in the result. They must not drop the test trace.
        os.environ.update(OTEL_TRACES_SAMPLER="always_on", OTEL_PYTHON_PREFILLTAP_EXCLUDED_URLS="")
        instrument(
            endpoint=endpoint,
            file=file,
            service_name=_NAME,
            meter_provider=NoOpMeterProvider(),
            propagate=True,
        )
    except (OSError, ValueError) as error:
        result.problems.append(f"instrument() would raise: {error}")
        return result
    if hook.tap is None:
        result.problems += warnings_so_far() or ["OTEL_SDK_DISABLED turns tracing off."]
        return result

    outboxes = hook.tap.telemetry.outboxes.get()
    result.destination = " and ".join(each.destination.name for each in outboxes) or "nowhere"
    result.problems += [f"{warning}." for warning in warnings_so_far() if warning.startswith("OTEL_")]
    if not outboxes:
        result.problems = result.problems or ["OTEL_TRACES_EXPORTER turns exporting off."]
        return result

    result.trace_id = _make_call()
    if result.trace_id is None:
        result.problems.append("The test call was not traced.")
        return result
    losses = _wait_for_export(outboxes, timeout)
    result.problems += map(_explain, losses)
    result.delivered = not losses
    return result


def _read_variables(*, has_destination: bool) -> Checkup:
    resource = Resource.create()
    sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler
    result = Checkup(service=str(resource.attributes[SERVICE_NAME]))
    if name := os.environ.get("OTEL_TRACES_SAMPLER"):
        result.sampler = f"{name} {os.environ.get('OTEL_TRACES_SAMPLER_ARG', '')}".strip()
    # A ratio keeps the lowest ids, so this one is dropped only if all are.
    if sampler.should_sample(None, 1 << 64, _NAME).decision is Decision.DROP:
        result.problems.append("OTEL_TRACES_SAMPLER drops every trace that starts in your app.")
    if "prefilltap" in os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", ""):
        result.notes.append(
            "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS keeps opentelemetry-instrument from loading us."
        )
    uses_default_protocol = not has_destination and not any(map(os.environ.get, _PROTOCOLS))
    if uses_default_protocol and installed_versions("opentelemetry-distro"):
        result.notes.append(
            "This was sent as instrument() sends it. opentelemetry-instrument uses gRPC unless "
            "OTEL_EXPORTER_OTLP_PROTOCOL is set. To test that: opentelemetry-instrument prefilltap doctor"
        )
    return result


def _make_call() -> str | None:
    """The call's trace id, or None if the hook did not see it. It is answered in memory."""
    sent = httpx.Headers()

    def answer(request: httpx.Request) -> httpx.Response:
        sent.update(request.headers)
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=iter(_REPLY))

    body = {"model": _NAME, "messages": [{"role": "user", "content": "Hello"}], "stream": True}
    with httpx.Client(transport=httpx.MockTransport(answer)) as client, tenant(_NAME):
        client.post(f"http://{_NAME}.invalid/v1/chat/completions", json=body)
    return sent["traceparent"].split("-")[1] if "traceparent" in sent else None


def _wait_for_export(outboxes: list[Outbox], timeout: float) -> list[Loss]:
    """An export that fails is retried for as long as we wait, so stop at the first failure."""
    deadline = monotonic() + timeout
    while True:
        flush(_POLL_SECONDS)
        losses = [loss for outbox in outboxes if (loss := outbox.loss())]
        if not losses or monotonic() >= deadline or any(loss.cause != NO_ANSWER for loss in losses):
            return losses


def _explain(loss: Loss) -> str:
    problem = loss.describe("The test trace")
    if "UNAVAILABLE" in loss.cause:  # gRPC also says this of a receiver that speaks only HTTP
        problem += " If the receiver speaks HTTP, set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
    return problem
