"""Give a call's spans their ids, which makes them ready for any sender."""

from ..tree import CallRecord, PlainSpan, build_span_tree

_CHILD_ID_STEP = 0x9E3779B97F4A7C15  # any large odd number gives distinct ids


def spans_of_call(record: CallRecord) -> list[PlainSpan]:
    context = record.span
    spans = build_span_tree(record.opening, record.call)
    spans[0].attributes = record.opening.attributes | spans[0].attributes
    state = context.trace_state.to_header() if context.trace_state else ""
    for number, span in enumerate(spans):
        span.trace_id = context.trace_id
        span.trace_state = state
        span.parent_id = context.span_id if number else record.opening.parent.span_id
        # Derived from the parent's, so that every destination, and every retry, gets the same tree.
        derived_id = (context.span_id + number * _CHILD_ID_STEP) % 2**64 or 1
        span.span_id = record.span_ids[number] if record.span_ids else derived_id
    return spans
