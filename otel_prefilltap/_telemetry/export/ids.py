"""Ids and sampling for calls that no TracerProvider sees."""

from random import Random

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import SpanContext, SpanKind, TraceFlags

from ..._process import PerProcess
from ..tree import Opening

_RANDOM_TRACE_ID = 0x02  # W3C Trace Context's flag, on which a sampler downstream may rely


class IdSource:
    def __init__(self) -> None:
        # The SDK knows how to read OTEL_TRACES_SAMPLER.
        self._sampler = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
        # Not the global generator: the app may have seeded it, and may count on its sequence.
        self._random = PerProcess(Random)

    def new_span(self, opening: Opening) -> SpanContext:
        bits = self._random.get().getrandbits
        parent = opening.parent
        trace_id = parent.trace_id or bits(128) or 1
        flags = parent.trace_flags & _RANDOM_TRACE_ID if parent.is_valid else _RANDOM_TRACE_ID
        result = self._sampler.should_sample(
            None, trace_id, opening.name, SpanKind.CLIENT, opening.attributes
        )
        if result.decision is Decision.RECORD_AND_SAMPLE:
            flags |= TraceFlags.SAMPLED
        state = result.trace_state or parent.trace_state
        return SpanContext(trace_id, bits(64) or 1, False, TraceFlags(flags), state)
