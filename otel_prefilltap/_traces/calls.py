"""What the report keeps of a span, whichever source it came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any

import msgspec

from .. import _names as names
from .._errors import BadValue
from .._text import counted
from .._types import Fields

# The bounds also keep out NaN, infinity and whatever would overflow a sum.
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e7)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]

# Calls this near to a time window are read too: they shape the queue that the calls in it meet.
MARGIN_SECONDS = 30
MICROSECONDS = 10**6  # in a second
DURATION_FIELDS = (*names.DURATION, names.LAG)  # these add up to the whole call


def microseconds(moment: datetime) -> int:
    return round(moment.timestamp() * MICROSECONDS)


class SourceError(BadValue):
    """A source cannot be read, or holds no calls."""


class TracedCall(msgspec.Struct, omit_defaults=True, tag=True, gc=False):
    """One HTTP attempt, or what is known of it so far if its outcome is `running`.

    Its phases follow one another from `start_us` and `lag_before_send`; one that it lacks is zero.
    """

    trace_id: str
    span_id: str
    start_us: Count
    outcome: str
    service: str | None = None
    host: str | None = None
    tenant: str | None = None
    model: str | None = None
    address: str | None = None
    port: Count | None = None
    replica: str | None = None
    engine: str | None = None
    operation: str | None = None
    response_id: str | None = None
    request_id: str | None = None
    source: str | None = None
    error_type: str | None = None
    duration: Seconds | None = None  # of its span
    pool_wait: Seconds = 0.0
    network: Seconds = 0.0
    queue: Seconds = 0.0
    prefill: Seconds = 0.0
    unsplit: Seconds = 0.0  # queue and prefill, where nothing tells them apart
    decode: Seconds = 0.0
    server: Seconds = 0.0
    ttft: Seconds | None = None
    first_answer: Seconds | None = None
    tpot: Seconds | None = None
    chunk_interval: Seconds | None = None
    chunks: Count | None = None
    longest_gap: Seconds | None = None
    client_lag: Seconds = 0.0
    lag_before_send: Seconds = 0.0
    lag_before_first_token: Seconds = 0.0
    retry_of: str | None = None
    retry_elapsed: Seconds = 0.0
    reported_queue: Seconds | None = None
    reported_prefill: Seconds | None = None
    model_load: Seconds = 0.0
    unread: Seconds = 0.0
    stall_count: Count = 0
    stall_seconds: Seconds = 0.0
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    max_tokens: Count | None = None
    request_bytes: Count | None = None
    acceptance_rate: Annotated[float, msgspec.Meta(ge=0, le=2**53)] | None = None  # of draft tokens
    prompt_bytes: Count = 0  # this and the next five are explained in `_phases/prefix_memory.py`
    earlier_bytes: Count = 0
    repeated_bytes: Count = 0
    reusable_bytes: Count = 0
    changed: str | None = None
    unmarked: bool = False
    provider_reason: str | None = None
    streamed: bool = False
    deferred: bool = False
    buffered: bool = False
    slow_reader: bool = False
    sequence_id: str | None = None
    sequence_number: Count | None = None

    @property
    def seconds(self) -> float:
        return float(sum(getattr(self, name) for name in DURATION_FIELDS))


class Stall(msgspec.Struct, tag=True, gc=False):
    """A long gap between two tokens of the call with these ids."""

    trace_id: str
    span_id: str
    start_us: Count
    seconds: Seconds


_OF_THE_CACHE = (
    "prompt_bytes",
    "earlier_bytes",
    "repeated_bytes",
    "reusable_bytes",
    "changed",
    "unmarked",
    "provider_reason",
)
FIELD_OF_ATTRIBUTE = {
    names.SERVICE_NAME: "service",
    names.HOST_NAME: "host",
    names.OUTCOME: "outcome",
    names.TENANT: "tenant",
    names.REQUEST_MODEL: "model",
    names.SERVER_ADDRESS: "address",
    names.SERVER_PORT: "port",
    names.REPLICA: "replica",
    names.ENGINE: "engine",
    names.OPERATION: "operation",
    names.RESPONSE_ID: "response_id",
    names.REQUEST_ID: "request_id",
    names.TIME_TO_FIRST_ANSWER: "first_answer",
    **{names.CACHE + name: name for name in _OF_THE_CACHE},
    names.SOURCE: "source",
    names.ERROR_TYPE: "error_type",
    **{attribute: phase for phase, attribute in names.DURATION.items()},
    names.TTFT: "ttft",
    names.TPOT: "tpot",
    names.CHUNK_INTERVAL: "chunk_interval",
    names.CHUNKS: "chunks",
    names.LONGEST_GAP: "longest_gap",
    names.CLIENT_LAG: "client_lag",
    names.LAG_BEFORE_SEND: "lag_before_send",
    names.LAG_BEFORE_FIRST_TOKEN: "lag_before_first_token",
    names.RETRY_OF: "retry_of",
    names.RETRY_ELAPSED: "retry_elapsed",
    names.REPORTED + "queue": "reported_queue",
    names.REPORTED + "prefill": "reported_prefill",
    names.REPORTED + "load": "model_load",
    names.UNREAD: "unread",
    names.STALL_COUNT: "stall_count",
    names.STALL_DURATION: "stall_seconds",
    names.INPUT_TOKENS: "input_tokens",
    names.OUTPUT_TOKENS: "output_tokens",
    names.CACHED_TOKENS: "cached_tokens",
    names.REASONING_TOKENS: "reasoning_tokens",
    names.REQUEST_MAX_TOKENS: "max_tokens",
    names.REQUEST_BYTES: "request_bytes",
    names.ACCEPTANCE_RATE: "acceptance_rate",
    names.REQUEST_STREAM: "streamed",
    names.DEFERRED: "deferred",
    names.BUFFERED: "buffered",
    names.SLOW_READER: "slow_reader",
    names.SEQUENCE_ID: "sequence_id",
    names.SEQUENCE_NUMBER: "sequence_number",
    names.CALL_TRACE_ID: "trace_id",
    names.CALL_SPAN_ID: "span_id",
}
# A pipeline may retype these, as when a tenant is called 42.
_TEXT_FIELDS = ("tenant", "model", "error_type", "sequence_id", "replica", "response_id", "request_id")
_UNUSABLE = "impossible values, or no prefilltap.<phase>.duration"


def is_timed(fields: Fields) -> bool:
    """Whether a call has any phase. A pipeline or a backend may have dropped the attributes that say."""
    return not fields.keys().isdisjoint(DURATION_FIELDS)


@dataclass
class ReadSummary:
    """What a source held besides calls, filled in as it is read."""

    other_spans: int = 0
    skipped_lines: int = 0
    skipped_spans: int = 0
    cut_off: list[str] = field(default_factory=list)  # why the result is not whole
    notes: list[str] = field(default_factory=list)

    @property
    def skipped(self) -> list[str]:
        """A sentence if lines were skipped, and one if spans were."""
        counts = {
            f"Skipped {counted(self.skipped_lines, 'incomplete or unreadable line')}.": self.skipped_lines,
            f"Skipped {counted(self.skipped_spans, 'span')} with {_UNUSABLE}.": self.skipped_spans,
        }
        return [sentence for sentence, count in counts.items() if count]

    def add(self, other: "ReadSummary") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def call(self, fields: Fields) -> Iterable[TracedCall]:
        """The call with these fields, or nothing if it has no phase or one of them makes no sense."""
        if not is_timed(fields):
            self.skipped_spans += 1
            return ()
        for name in _TEXT_FIELDS:
            if type(fields.get(name)) is int:
                fields[name] = str(fields[name])
        if fields.get("source") not in names.SOURCES:
            fields["source"] = names.UNKNOWN
        if fields["source"] == names.UNKNOWN and names.PREFILL in fields:  # as release 0.1.0 wrote it
            fields[names.UNSPLIT] = fields.pop(names.PREFILL)
        return self.checked(fields, TracedCall)

    def checked(self, fields: Fields, kind: type[Any]) -> Iterable[Any]:
        try:
            # Not strict: OTLP JSON spells integers as text, and Zipkin spells everything so.
            return (msgspec.convert(fields, kind, strict=False),)
        except msgspec.ValidationError:
            self.skipped_spans += 1
            return ()
