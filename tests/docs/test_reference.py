"""The reference lists exactly what we emit."""

import re
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_prefilltap
from otel_prefilltap import _names as names
from otel_prefilltap._options import TapOptions
from otel_prefilltap._phases.breakdown import Breakdown
from otel_prefilltap._phases.prefix_memory import Reuse
from otel_prefilltap._phases.timeline import Timeline
from otel_prefilltap._telemetry.telemetry import Telemetry
from otel_prefilltap._wire.dialects import dialects_for
from otel_prefilltap._wire.reply import Reply
from otel_prefilltap._wire.request import read_request
from tests.support.spans import Spans

from .pages import ROOT

BODY = b'{"model":"m","stream":true,"n":2,"max_tokens":9,"temperature":1,"top_p":1,"seed":1}'
FAMILIES = {names.REPORTED + "load": "prefilltap.reported.<figure>"} | {
    names.RESPONSE_HEADER + "server-timing": "http.response.header.<name>"
}


def listed(heading):
    """What the first column of a section's tables names."""
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return set(re.findall(r"`([^`(]+)[^`]*`", "".join(cells)))


def with_every_figure(struct):
    for field, kind in type(struct).__annotations__.items():
        if value := {"str | None": "a", "int | None": 1, "float | None": 1.0}.get(kind):
            setattr(struct, field, value)
    return struct


@pytest.fixture
def emitted():
    """No real call has every attribute at once, so this exports made-up ones that do."""
    spans, reader = Spans(), InMemoryMetricReader()
    telemetry = Telemetry(tracer_provider=spans.provider, meter_provider=MeterProvider([reader]))
    request, _ = read_request(dialects_for("/v1/chat/completions"), BODY)
    reply = with_every_figure(Reply(finish_reasons={0: "stop"}, timing_headers={"server-timing": ["a"]}))
    for resends, source in enumerate((names.UNKNOWN, names.FROM_SERVER)):
        trace = telemetry.begin(request, ("llm.test", 80), "acme", resends)
        timeline = with_every_figure(Timeline(trace.started_at, network_seen=bool(resends)))
        call = Breakdown(request, reply, timeline, "error", None, source, reported={"load": 1.0})
        with_every_figure(call).reuse = Reuse(1, 1, 1, 1, "history", 1, True)
        call.cuts = [(phase, trace.started_at + i) for i, phase in enumerate(names.PHASES)]
        call.buffered = call.slow_reader = reply.deferred = True
        call.stall_count, call.stall_seconds, call.stalls = 1, 1.0, [(1.0, trace.started_at)]
        trace.call = SimpleNamespace(snapshot=lambda call=call: call)
        if resends:  # the gauge has a value only once a call has been seen in flight
            reader.get_metrics_data()
        trace.finish(call)
    return spans.all(), reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics


def test_attributes(emitted):
    attributes = {FAMILIES.get(name, name) for span in emitted[0] for name in span.attributes}

    assert listed("Attributes of the parent span") == attributes


def test_events(emitted):
    assert listed("Events") == {event.name for span in emitted[0] for event in span.events}


def test_metrics(emitted):
    assert listed("Metrics") == {metric.name for metric in emitted[1]}


def test_no_name_escapes_those_checks():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    spelled = [value for key, value in vars(names).items() if key.isupper() and type(value) is str]

    assert [name for name in spelled if re.match(r"[a-z_]+\.", name) and f"`{name}" not in page] == []


def test_python_api():
    assert listed("Python API") == {*otel_prefilltap.__all__, *TapOptions.__annotations__}
