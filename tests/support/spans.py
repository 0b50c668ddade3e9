"""Collect exported spans as trees, checking that each is sound."""

from dataclasses import dataclass

import pytest
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


@dataclass
class Tree:
    parent: ReadableSpan
    children: dict  # by name, in order
    lag: list  # the `client_lag` children, which are no phases

    def __getitem__(self, attribute):
        return self.parent.attributes[attribute]

    def __contains__(self, attribute):
        return attribute in self.parent.attributes

    def get(self, attribute):
        return self.parent.attributes.get(attribute)

    def seconds(self, phase=None):
        span = self.children[phase] if phase else self.parent
        return (span.end_time - span.start_time) / 1e9

    @property
    def phases(self):
        """Without `pool_wait`, which a busy machine can add to any call."""
        return [name for name in self.children if name != "pool_wait"]


class Spans:
    """`instrument(tracer_provider=spans.provider)`, then `spans.trees()` or `spans.tree()`."""

    def __init__(self, **provider_options):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **provider_options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def all(self):
        return self.exporter.get_finished_spans()

    def trees(self):
        ours, by_parent = (
            [span for span in self.all() if span.instrumentation_scope.name == "otel_prefilltap"],
            {},
        )
        for span in ours:
            by_parent.setdefault(span.parent and span.parent.span_id, []).append(span)
        parents = [span for span in ours if "prefilltap.outcome" in span.attributes]
        return [_checked_tree(parent, by_parent[parent.context.span_id]) for parent in parents]

    def tree(self):
        (only,) = self.trees()
        return only


def _checked_tree(parent, children):
    at = parent.start_time
    for child in children:
        assert at == child.start_time < child.end_time
        at = child.end_time
    assert at == parent.end_time

    lag = [child for child in children if child.name == "client_lag"]
    tree = Tree(parent, {child.name: child for child in children if child not in lag}, lag)
    expected = {name: tree.seconds(name) for name in tree.children}
    if tree["prefilltap.source"] == "unknown" and "prefill" in expected:
        expected["unsplit"] = expected.pop("queue") + expected.pop("prefill")
    for name in ("pool_wait", "network", "queue", "prefill", "unsplit", "decode", "server"):
        assert tree.get(f"prefilltap.{name}.duration") == pytest.approx(expected.get(name), abs=1e-8)
    return tree
