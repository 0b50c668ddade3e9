"""The metrics themselves: what each records, and in which buckets."""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any

from opentelemetry import context, metrics, trace

from .. import _names as names
from .._phases.breakdown import Breakdown
from .._types import Attributes
from .labels import Labels
from .running import running_traces

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 40, 80, 160)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5)
_BUCKETS_PARAMETER = "explicit_bucket_boundaries_advisory"  # since SDK 1.30


class Instruments:
    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(names.SCOPE, names.VERSION)
        takes_buckets = _BUCKETS_PARAMETER in inspect.signature(meter.create_histogram).parameters

        def histogram(name: str, description: str, bounds: tuple[float, ...]) -> metrics.Histogram:
            buckets: dict[str, Any] = {_BUCKETS_PARAMETER: bounds} if takes_buckets else {}
            return meter.create_histogram(name, "s", description, **buckets)

        self.labels = Labels()
        self._phases = histogram(names.PHASE_DURATION, "Time that LLM calls spent in each phase", _WAITS)
        self._ttft = histogram(names.TTFT, "Time to first token", _WAITS)
        self._tpot = histogram(names.TPOT, "Time per output token, by the server's count", _GAPS)
        self._interval = histogram(names.CHUNK_INTERVAL, "A call's mean gap between output chunks", _GAPS)
        self._lag = histogram(names.CLIENT_LAG, "Time that the app's own process delayed a call", _WAITS)
        self._requests = meter.create_counter(names.REQUESTS, "{request}", "LLM calls that ended")
        self._tokens = meter.create_counter(names.PROMPT_TOKENS, "{token}", "Prompt tokens, by cache result")
        self._in_flight: Counter[tuple[tuple[str, Any], ...]] = Counter()
        # With no unit, which Prometheus would add to a gauge's name.
        meter.create_observable_gauge(names.IN_FLIGHT, [self._count_in_flight], "", "LLM calls under way")

    def record(self, labels: Attributes, span: trace.SpanContext, call: Breakdown) -> None:
        phases = call.measured
        if not call.timeline.network_seen:
            phases.pop(names.NETWORK, None)
        if call.slow_reader:
            phases.pop(names.DECODE, None)

        token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(span)))  # for exemplars
        try:
            self._requests.add(1, {**labels, names.OUTCOME: call.outcome})
            if (total := call.reply.input_tokens) and (cached := call.reply.cached_tokens) is not None:
                reusable = call.reusable_tokens or cached
                for result, tokens in (
                    ("cached", cached),
                    ("missed", reusable - cached),
                    ("new", total - reusable),
                ):
                    self._tokens.add(tokens, {**labels, names.CACHE_RESULT: result})
            for phase, seconds in phases.items():
                self._phases.record(seconds, {**labels, names.PHASE: phase})
            for histogram, value in (
                (self._ttft, call.ttft),
                (self._tpot, call.tpot),
                (self._interval, call.chunk_interval),
                (self._lag, call.client_lag),
            ):
                if value is not None:
                    histogram.record(value, labels)
        finally:
            context.detach(token)

    def _count_in_flight(self, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        # A series that has emptied is reported as 0, or a backend would go on showing its last value.
        counts = Counter(dict.fromkeys(self._in_flight, 0))
        for each in running_traces():
            if each.instruments is self and (record := each.record_so_far()):
                counts[(*each.labels.items(), (names.PHASE, _current_phase(record.call)))] += 1
        self._in_flight = counts
        return [metrics.Observation(count, dict(labels)) for labels, count in counts.items()]


def _current_phase(call: Breakdown) -> str:
    """Until its first token has come, a call's queue cannot be told from its prefill."""
    phase = call.cuts[-1][0]
    return names.UNSPLIT if phase == names.SERVER and call.request.stream else phase
