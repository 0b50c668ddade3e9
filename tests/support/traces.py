"""Hand-made calls as the spans that the library would write for them."""

import itertools
import json

from otel_prefilltap import _names as names

EPOCH_S = 1_780_000_000
_ids = itertools.count(1)


def call(tenant="acme", at=0.0, *, stalls=(), service="chat", trace_id=None, attributes=None, **given):
    """One call's spans, parent first. Phases are keywords in seconds; a stall is (at, seconds)."""
    source, outcome = given.pop("source", "server"), given.pop("outcome", "ok")
    usual = (
        {"network": 0.01}
        if "server" in given
        else {"network": 0.01, "queue": 0, "prefill": 0.05, "decode": 0.2}
    )
    phases = {phase: float((usual | given)[phase]) for phase in names.PHASES if phase in usual | given}
    total = sum(phases.values())
    values = {
        names.OUTCOME: outcome,
        names.TENANT: tenant,
        names.REQUEST_MODEL: "small",
        names.SERVER_ADDRESS: "gpu-1",
        names.SERVER_PORT: 8000,
        **{names.DURATION[phase]: seconds for phase, seconds in phases.items()},
    }
    if "server" not in phases:
        values |= {
            names.SOURCE: source,
            names.TTFT: total - phases["decode"],
            names.TPOT: phases["decode"] / 10,
        }
    if stalls:
        values |= {names.STALL_COUNT: len(stalls), names.STALL_DURATION: float(sum(s for _, s in stalls))}
    values = {key: value for key, value in (values | (attributes or {})).items() if value is not None}

    # Leading zeros and letters, which backends drop and re-case.
    trace_id = trace_id or f"00ab{next(_ids):028x}"

    def span(name, start_s, seconds, values, parent_id=""):
        start_ns = EPOCH_S * 10**9 + round(start_s * 1e6) * 1000
        return {
            "service": service, "trace_id": trace_id, "span_id": f"0c{next(_ids):014x}",
            "name": name, "start_ns": start_ns, "end_ns": start_ns + round(seconds * 1e9),
            "parent_id": parent_id, "attributes": values, "stalls": [], "running": [],
        }  # fmt: skip

    spans = [span("chat small", at, total, values)]
    for phase, seconds in phases.items():
        spans.append(span(phase, at, seconds, {names.TENANT: tenant or ""}, spans[0]["span_id"]))
        at += seconds
    spans[-1]["stalls"] = [
        (EPOCH_S * 10**9 + round(start * 1e9), float(seconds)) for start, seconds in stalls
    ]
    return spans


def timed_out(tenant="acme", at=0.0, waited=5.0, **given):
    return call(
        tenant,
        at,
        server=waited,
        outcome="error",
        attributes={names.ERROR_TYPE: "httpx.ReadTimeout"},
        **given,
    )


def in_flight(calls, at, service="chat"):
    """The span that lists these calls as running. Give each the phases that it has had by then."""
    [listing] = call(None, at, service=service)[:1]
    running = [
        (
            parent["start_ns"],
            parent["attributes"]
            | {
                names.OUTCOME: names.RUNNING,
                names.CALL_TRACE_ID: parent["trace_id"],
                names.CALL_SPAN_ID: parent["span_id"],
            },
        )
        for parent, *_ in calls
    ]
    attributes = {names.IN_FLIGHT_COUNT: len(calls)}
    own = {"name": names.IN_FLIGHT_SPAN, "end_ns": listing["start_ns"], "attributes": attributes}
    return [listing | own | {"running": running}]


def spaced(count, tenant="acme", *, at=0.0, every=100.0, **given):
    """Calls alike that do not overlap."""
    return [call(tenant, at + every * number, **given) for number in range(count)]


def numbered(calls, sequence="process-1"):
    calls = sorted(calls, key=lambda spans: spans[0]["start_ns"])
    for number, spans in enumerate(calls, start=1):
        spans[0]["attributes"] |= {names.SEQUENCE_ID: sequence, names.SEQUENCE_NUMBER: number}
    return calls


def served(arrivals, slots):
    """Calls through a first-come-first-served queue, from (tenant, at, prefill, decode)."""
    free_at, calls = [0.0] * slots, []
    for tenant, at, prefill, decode in sorted(arrivals, key=lambda arrival: arrival[1]):
        admitted = max(at + 0.01, min(free_at))
        free_at[free_at.index(min(free_at))] = admitted + prefill + decode
        attributes = {
            names.INPUT_TOKENS: round(prefill * 2000),
            names.OUTPUT_TOKENS: 11,
            names.ENGINE: "vllm",
        }
        calls.append(
            call(
                tenant,
                at,
                queue=admitted - (at + 0.01),
                prefill=prefill,
                decode=decode,
                attributes=attributes,
            )
        )
    return numbered(calls)


def bursts(small=("acme", "initech"), heavy="globex"):
    """Short calls every half second, and four long prompts every ten, on two slots."""
    arrivals = [(small[number % len(small)], number * 0.5, 0.05, 0.2) for number in range(120)]
    arrivals += [
        (heavy, 3 + 10 * burst + 0.01 * n, 1.0 + 0.1 * n, 0.5) for burst in range(6) for n in range(4)
    ]
    return served(arrivals, slots=2)


def otlp_attributes(values):
    kinds = {str: "stringValue", float: "doubleValue", bool: "boolValue", int: "intValue"}
    return [
        {"key": key, "value": {kinds[type(value)]: str(value) if type(value) is int else value}}
        for key, value in values.items()
    ]


def _events(span):
    stalls = [
        (names.STALL_EVENT, at_ns, {names.STALL_DURATION: seconds}) for at_ns, seconds in span["stalls"]
    ]
    return stalls + [(names.RUNNING_EVENT, *running) for running in span["running"]]


def otlp(spans, spell_id=str):
    by_service = {}
    for span in spans:
        events = [
            {"name": name, "timeUnixNano": str(at_ns), "attributes": otlp_attributes(values)}
            for name, at_ns, values in _events(span)
        ]
        by_service.setdefault(span["service"], []).append(
            {
                "traceId": spell_id(span["trace_id"]),
                "spanId": spell_id(span["span_id"]),
                "parentSpanId": spell_id(span["parent_id"]),
                "name": span["name"],
                "startTimeUnixNano": str(span["start_ns"]),
                "endTimeUnixNano": str(span["end_ns"]),
                "attributes": otlp_attributes(span["attributes"]),
                "events": events,
            }
        )
    return {
        "resourceSpans": [
            {
                "resource": {"attributes": otlp_attributes({"service.name": service})},
                "scopeSpans": [{"spans": own}],
            }
            for service, own in by_service.items()
        ]
    }


def jaeger_ui(spans):
    """As Jaeger's UI downloads them, and its older API answers."""

    def tags(values):
        return [{"key": key, "type": type(value).__name__, "value": value} for key, value in values.items()]

    traces = {}
    for span in spans:
        trace_id = span["trace_id"].lstrip("0")
        trace = traces.setdefault(
            trace_id, {"traceID": trace_id, "spans": [], "processes": {}, "warnings": None}
        )
        trace["processes"][span["service"]] = {"serviceName": span["service"], "tags": []}
        logs = [
            {"timestamp": at_ns // 1000, "fields": tags({"event": name, **values})}
            for name, at_ns, values in _events(span)
        ]
        trace["spans"].append(
            {
                "traceID": trace_id,
                "spanID": span["span_id"],
                "operationName": span["name"],
                "references": [{"refType": "CHILD_OF", "spanID": span["parent_id"]}]
                if span["parent_id"]
                else [],
                "startTime": span["start_ns"] // 1000,
                "duration": (span["end_ns"] - span["start_ns"]) // 1000,
                "tags": tags(span["attributes"]),
                "logs": logs,
                "processID": span["service"],
            }
        )
    return {"data": list(traces.values()), "total": 0, "errors": None}


def lines(calls):
    return "".join(json.dumps(otlp(spans)) + "\n" for spans in calls)


def figures(report):
    """What must not depend on where the traces came from."""
    rounded = json.loads(json.dumps(report), parse_float=lambda text: round(float(text), 6))
    for group in rounded["groups"]:
        del group["trace_ids"]  # Calls that tie may come in any order.
    return {key: rounded[key] for key in ("requests", "groups", "blame", "unexplained", "seen_share")}


def mixed():
    """Bursts, and a stall, a timeout, a cancellation and a second service."""
    return [
        *bursts(),
        call("acme", 100, decode=3, stalls=[(101, 1)]),
        call("globex", 100.99, prefill=1, service="batch"),
        timed_out("initech", 101, 2),
        call("acme", 110, outcome="cancelled"),
    ]
