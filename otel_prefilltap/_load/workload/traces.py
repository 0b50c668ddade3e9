"""The shape of the traffic in one of our trace files. Traces hold no text, so neither does a replay."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median, median_low

import numpy as np

from ..._names import CANCELLED, OK
from ..._text import counted, percent
from ..._traces.calls import Reading, SourceError, TracedCall
from ..._traces.files import Files
from .arrivals import Arrival, Window, Workload

_BYTES_PER_TOKEN = 4.0  # of English, for a file in which no call has a count
_OUTPUT_TOKENS = 128  # for a file in which no reply has a length or a limit
_NOTABLE_CACHE_SHARE, _NOTABLE_SEEN_SHARE = 0.05, 0.9


def read_traces(path: Path, window: Window) -> Workload:
    reading = Reading()
    try:
        records = Files([path]).read(reading, lambda _: None)
        distinct = {(call.trace_id, call.span_id): call for call in records if isinstance(call, TracedCall)}
    except SourceError as error:
        raise ValueError(error) from error
    every = sorted(distinct.values(), key=lambda call: call.start_us)
    calls = [call for call in every if not _was_invalid(call)]
    sizes = _Sizes(calls)
    sized = [(call, tokens) for call in calls if (tokens := sizes.input_tokens(call))]
    if not sized:
        raise ValueError(
            f"Its {counted(len(every), 'call')} were all refused as invalid, or have no size."
            if every
            else "It holds no call that prefilltap traced."
        )
    positions, times = window.select(np.array([call.start_us - calls[0].start_us for call, _ in sized]) / 1e6)
    arrivals = [
        Arrival(at, tokens, sizes.output_tokens(call), call.tenant)
        for at, (call, tokens) in zip(times, map(sized.__getitem__, positions), strict=True)
    ]
    notes = reading.cut_off + _notes(every, calls, len(calls) - len(sized))
    if reading.skipped_lines or reading.skipped_spans:
        lines, spans = counted(reading.skipped_lines, "damaged line"), counted(reading.skipped_spans, "span")
        notes.append(f"Left out the calls of {lines}, and {spans} with impossible values.")
    return Workload(arrivals, notes)


def _was_invalid(call: TracedCall) -> bool:
    """Such a call was never work for the engine. One that timed out or was throttled was real demand."""
    status = call.error_type or ""
    return len(status) == 3 and status.startswith("4") and status not in ("408", "429", "499")


def _seen_output_tokens(call: TracedCall) -> int | None:
    """How long the reply was. One that failed would have been longer than what came."""
    if call.outcome not in (OK, CANCELLED):
        return None
    if call.output_tokens:
        return call.output_tokens
    if call.chunk_interval and not call.buffered:
        return round(call.decode / call.chunk_interval) + 1
    return None


class _Sizes:
    """A call's own counts, or else what the file's other calls suggest."""

    def __init__(self, calls: Sequence[TracedCall]) -> None:
        ratios, inputs, outputs = [], defaultdict(list), defaultdict(list)
        for call in calls:
            if call.input_tokens:
                inputs[call.tenant].append(call.input_tokens)
                if call.request_bytes:
                    ratios.append(call.request_bytes / call.input_tokens)
            if tokens := _seen_output_tokens(call):
                outputs[call.tenant].append(tokens)
        self._bytes_per_token = median(ratios or [_BYTES_PER_TOKEN])
        self._inputs = {tenant: median_low(counts) for tenant, counts in inputs.items()}
        self._outputs = {tenant: median_low(counts) for tenant, counts in outputs.items()}
        self._any_output = median_low(self._outputs.values()) if outputs else None

    def input_tokens(self, call: TracedCall) -> int | None:
        if call.input_tokens:
            return call.input_tokens
        if call.request_bytes:
            return max(round(call.request_bytes / self._bytes_per_token), 1)
        return self._inputs.get(call.tenant)

    def output_tokens(self, call: TracedCall) -> int:
        if tokens := _seen_output_tokens(call):
            return tokens
        usual = self._outputs.get(call.tenant) or self._any_output or call.max_tokens or _OUTPUT_TOKENS
        return min(usual, call.max_tokens or usual)


def _seen_share(calls: Sequence[TracedCall]) -> float:
    """Each process numbers all its calls, sampled or not."""
    numbers = defaultdict(list)
    for call in calls:
        if call.sequence_id and call.sequence_number:
            numbers[call.sequence_id].append(call.sequence_number)
    made = sum(max(seen) - min(seen) + 1 for seen in numbers.values())
    return sum(map(len, numbers.values())) / made if made else 1.0


def _notes(every: Sequence[TracedCall], calls: Sequence[TracedCall], sizeless: int) -> list[str]:
    counts = {
        "Left out {} that the server refused as invalid (4xx).": len(every) - len(calls),
        "Left out {} with neither a token count nor a request size.": sizeless,
        "Estimated the prompt length of {} with no token count.": (
            sum(not call.input_tokens for call in calls) - sizeless
        ),
        "Estimated the reply length of {} that failed or had no token count.": sum(
            not call.output_tokens or not _seen_output_tokens(call) for call in calls
        ),
    }
    notes = [sentence.format(counted(count, "call")) for sentence, count in counts.items() if count]
    if (seen := _seen_share(every)) < _NOTABLE_SEEN_SHARE:
        notes.append(
            f"The traces hold about {percent(seen)} of the calls made, as after sampling. "
            f"--speed {1 / seen:.2g} gives about the full rate."
        )
    if (targets := len({(call.address, call.port, call.model) for call in calls})) > 1:
        notes.append(f"The calls went to {targets:,} different servers or models, and now all go to one.")
    cached = sum(call.cached_tokens or 0 for call in calls)
    share = cached / (sum(call.input_tokens or 0 for call in calls) or float("inf"))
    if share >= _NOTABLE_CACHE_SHARE:
        notes.append(
            f"{percent(share)} of the recorded prompt tokens came from the prefix cache. Replayed prompts do "
            f"not, so they take more prefill; --input-scale {max(1 - share, 0.01):.2f} gives about the same."
        )
    return notes
