"""A call's spans, as read back from Jaeger's API."""

from dataclasses import dataclass, field

from tests.e2e.programs import wait_for

# Jaeger keeps whole microseconds, so a start and a duration can each lose one.
ROUNDING_S = 3e-6
FOUR_PHASES = ["network", "queue", "prefill", "decode"]


@dataclass
class Span:
    name: str
    trace_id: str
    start_us: int
    duration_s: float
    tags: dict
    events: list[str]
    children: list["Span"] = field(default_factory=list)

    def child(self, name):
        [found] = [child for child in self.children if child.name == name]
        return found


def _span(raw):
    tags = {tag["key"]: tag["value"] for tag in raw["tags"]}
    events = [pair["value"] for log in raw["logs"] for pair in log["fields"] if pair["key"] == "event"]
    return Span(raw["operationName"], raw["traceID"], raw["startTime"], raw["duration"] / 1e6, tags, events)


def _tree(trace):
    """The trace's root, or None while Jaeger has yet to store it or one of its children."""
    roots = [raw for raw in trace["spans"] if not raw["references"]]
    if not roots:
        return None
    [raw_root] = roots
    root = _span(raw_root)
    for raw in trace["spans"]:
        if raw is not raw_root:
            assert [reference["spanID"] for reference in raw["references"]] == [raw_root["spanID"]]
            root.children.append(_span(raw))
    root.children.sort(key=lambda child: (child.start_us, child.duration_s))
    phases = ("pool_wait", *FOUR_PHASES, "server")
    announced = {name for name in phases if f"prefilltap.{name}.duration" in root.tags}
    return root if announced <= {child.name for child in root.children} else None


def read_trees(jaeger, service, count):
    """The service's calls, oldest first, once at least `count` have arrived whole."""

    def arrived():
        traces = jaeger.traces(service)
        trees = [_tree(trace) for trace in traces]
        return len(trees) >= count and all(trees) and trees

    return sorted(wait_for(arrived, f"{count} whole traces of {service}"), key=lambda tree: tree.start_us)


def _announced(parent, child):
    if parent.tags["prefilltap.source"] == "unknown" and child.name in ("queue", "prefill"):
        return parent.tags["prefilltap.unsplit.duration"] if child.name == "prefill" else 0.0
    return parent.tags[f"prefilltap.{child.name}.duration"]


def assert_tiled(parent, names):
    """The children are these, in order, with no gap or overlap, and the parent's attributes agree."""
    children = [child for child in parent.children if child.name not in ("pool_wait", "client_lag")]
    assert [child.name for child in children] == names
    edge_s = 0.0
    for child in parent.children:
        start_s = (child.start_us - parent.start_us) / 1e6
        assert abs(start_s - edge_s) < ROUNDING_S, f"{child.name} starts at {start_s}, not {edge_s}"
        assert child.name == "client_lag" or abs(_announced(parent, child) - child.duration_s) < ROUNDING_S
        edge_s = start_s + child.duration_s
    assert abs(edge_s - parent.duration_s) < ROUNDING_S
