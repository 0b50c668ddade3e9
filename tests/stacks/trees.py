"""Find our calls in traces as Jaeger returns them."""

from dataclasses import dataclass
from itertools import pairwise

from otel_prefilltap import _names
from tests.e2e.programs import wait_for

ON_A_BUSY_MACHINE = ("pool_wait", "client_lag")
ROUNDING_US = 2  # Jaeger cuts a span's start and its duration to whole microseconds


@dataclass
class Call:
    span: dict
    parent: dict | None
    children: list

    def __getitem__(self, attribute):
        return tags(self.span).get(attribute)

    @property
    def phases(self):
        return [
            child["operationName"]
            for child in self.children
            if child["operationName"] not in ON_A_BUSY_MACHINE
        ]

    def assert_whole(self):
        edges = [self.span["startTime"]]
        for child in self.children:
            assert tags(child)[_names.TENANT] == self[_names.TENANT]
            edges += [child["startTime"], child["startTime"] + child["duration"]]
        edges.append(self.span["startTime"] + self.span["duration"])
        seams = list(pairwise(edges))[::2]
        assert all(abs(after - before) <= ROUNDING_US for before, after in seams), seams


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def wait_for_calls(jaeger, service, count):
    """Jaeger stores spans a moment after taking them, so wait until two reads agree."""
    reads = [None]

    def settled():
        reads.append([call for trace in jaeger.traces(service) for call in _calls(trace["spans"])])
        sizes = [read and sum(len(call.children) + bool(call.parent) for call in read) for read in reads[-2:]]
        return len(reads[-1]) >= count and sizes[0] == sizes[1]

    wait_for(settled, f"{count} calls in Jaeger", timeout_s=60)
    return reads[-1]


def _calls(spans):
    by_id = {span["spanID"]: span for span in spans}
    for span in spans:
        if _names.OUTCOME in tags(span):
            children = [child for child in spans if _parent_id(child) == span["spanID"]]
            children.sort(key=_order)
            parent = by_id.get(_parent_id(span))
            if parent and parent["operationName"] == "POST":  # the requests instrumentor's
                parent = by_id.get(_parent_id(parent))
            yield Call(span, parent, children)


def _order(child):
    """By time. Phases that begin within one microsecond are in their own order, before any lag."""
    return child["startTime"], (*_names.PHASES, "client_lag").index(child["operationName"])


def _parent_id(span):
    return next((reference["spanID"] for reference in span["references"] or ()), None)
