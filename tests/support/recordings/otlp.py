"""Write the SDK's spans as a Collector's file exporter would: OTLP JSON Lines."""

import json

_SPANS_PER_LINE = 500
_VALUE_KEYS = {str: "stringValue", float: "doubleValue", bool: "boolValue"}


def write_spans(spans, path):
    with open(path, "w") as file:
        for resource in {id(span.resource): span.resource for span in spans}.values():
            own = [span for span in spans if span.resource is resource]
            for start in range(0, len(own), _SPANS_PER_LINE):
                batch = own[start : start + _SPANS_PER_LINE]
                scope = {
                    "scope": {"name": batch[0].instrumentation_scope.name},
                    "spans": list(map(_span, batch)),
                }
                line = {"resource": {"attributes": _attributes(resource.attributes)}, "scopeSpans": [scope]}
                print(json.dumps({"resourceSpans": [line]}), file=file)


def _span(span):
    return {
        "traceId": f"{span.context.trace_id:032x}",
        "spanId": f"{span.context.span_id:016x}",
        "parentSpanId": f"{span.parent.span_id:016x}" if span.parent else "",
        "name": span.name,
        "kind": span.kind.value + 1,
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": _attributes(span.attributes),
        "status": {"code": span.status.status_code.value},
        "events": [
            {
                "timeUnixNano": str(each.timestamp),
                "name": each.name,
                "attributes": _attributes(each.attributes),
            }
            for each in span.events
        ],
    }


def _attributes(attributes):
    return [{"key": key, "value": _value(value)} for key, value in (attributes or {}).items()]


def _value(value):
    if isinstance(value, tuple | list):
        return {"arrayValue": {"values": list(map(_value, value))}}
    return {_VALUE_KEYS[type(value)]: value} if type(value) in _VALUE_KEYS else {"intValue": str(value)}
