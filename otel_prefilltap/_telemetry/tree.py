"""A call as spans: their names, times, attributes and events, whoever exports them."""

from collections.abc import Sequence
from http import HTTPStatus
from operator import itemgetter

import msgspec
from opentelemetry.trace import SpanContext

from .. import _names as names
from .._phases.breakdown import Breakdown
from .._phases.prefix_memory import Reuse
from .._providers import hosted_provider
from .._types import Attributes, HostAndPort, known
from .._wire.request import Request

Event = tuple[str, int, Attributes]

INTERNAL, CLIENT = 1, 3  # OTLP's span kinds
_REUSE_NAMES = [names.CACHE + field for field in Reuse.__struct_fields__]
_OF_CHILDREN = (names.TENANT, names.REQUEST_MODEL)
# What a running call is listed without, since blame does not need it.
_NOT_LISTED = {
    names.OPERATION,
    names.PROVIDER,
    names.OUTCOME,
    names.SOURCE,
    names.STATUS_CODE,
    names.RTT,
    names.TIME_TO_FIRST_CHUNK,
    names.REQUEST_TEMPERATURE,
    names.REQUEST_TOP_P,
}
_NOTABLE_LOAD_SECONDS = 0.25  # Ollama reports about 0.08 s for a model that is loaded already


class Opening(msgspec.Struct, gc=False):
    """What is known as a call is sent."""

    name: str
    attributes: Attributes  # those that a sampler may want
    parent: SpanContext  # invalid, with ids of 0, if the call starts a trace
    started_ns: int  # the only reading of the wall clock, which can jump
    place: Attributes  # among the process's calls, and among the attempts of one request


class CallRecord(msgspec.Struct, gc=False):
    """A call as it waits for our own export. Making spans of it is left to the export thread."""

    opening: Opening
    span: SpanContext
    call: Breakdown
    span_ids: Sequence[int] = ()  # those that the app's provider gave


class PlainSpan(msgspec.Struct, gc=False):
    name: str
    started_ns: int
    ended_ns: int
    attributes: Attributes
    events: Sequence[Event] = ()
    kind: int = INTERNAL
    failed: bool = False
    # Only our own export needs the rest.
    trace_id: int = 0
    span_id: int = 0
    parent_id: int = 0  # 0 for a root
    trace_state: str = ""


def opening_attributes(request: Request, server: HostAndPort, tenant: str | None) -> Attributes:
    attributes = {
        names.OPERATION: request.dialect.operation,
        names.PROVIDER: hosted_provider(server[0]) or request.dialect.provider,
        names.SERVER_ADDRESS: server[0],
        names.SERVER_PORT: server[1],
        names.REQUEST_MODEL: request.model,
        names.TENANT: tenant,
    }
    return known(attributes)


def build_span_tree(opening: Opening, call: Breakdown) -> list[PlainSpan]:
    """The parent, with the attributes beyond its opening ones, and then its children."""
    shared = {key: value for key, value in opening.attributes.items() if key in _OF_CHILDREN}
    split = shared | {names.SOURCE: call.source}
    children = []
    started_ns = opening.started_ns
    for phase, ended_at in call.cuts:
        # Jaeger takes a span of no length for a negative one, and warns.
        ended_ns = max(
            opening.started_ns + round((ended_at - call.timeline.started_at) * 1e9), started_ns + 1
        )
        own = split if phase in (names.QUEUE, names.PREFILL) else shared
        children.append(PlainSpan(phase, started_ns, ended_ns, own))
        started_ns = ended_ns
    _add_events(children, call, opening.started_ns)
    attributes = _parent_attributes(opening, call)
    failed = call.error_type is not None
    return [
        PlainSpan(opening.name, opening.started_ns, started_ns, attributes, (), CLIENT, failed),
        *children,
    ]


def running_attributes(opening: Opening, call: Breakdown) -> Attributes:
    """What blame needs of a call under way: whose it is, where, how large, and how far it has come."""
    attributes = opening.attributes | _parent_attributes(opening, call)
    return {name: value for name, value in attributes.items() if name not in _NOT_LISTED}


def _add_events(children: list[PlainSpan], call: Breakdown, origin_ns: int) -> None:
    for span in children:
        if span.name == names.DECODE and call.stalls:
            span.events = [
                (
                    names.STALL_EVENT,
                    origin_ns + round((at - call.timeline.started_at) * 1e9),
                    {names.STALL_DURATION: seconds},
                )
                for seconds, at in sorted(call.stalls, key=itemgetter(1))
            ]
        elif span.name == names.PREFILL and call.source == names.UNKNOWN:
            span.events = [(names.UNSPLIT_EVENT, span.started_ns, {})]
        elif span.name == names.NETWORK and not call.timeline.network_seen:
            span.events = [(names.UNMEASURED_EVENT, span.started_ns, {})]
        elif span.name == names.QUEUE and (load := call.reported.get("load", 0.0)) > _NOTABLE_LOAD_SECONDS:
            span.events = [(names.MODEL_LOAD_EVENT, span.started_ns, {names.REPORTED + "load": load})]


def _parent_attributes(opening: Opening, call: Breakdown) -> Attributes:
    request, reply, timeline = call.request, call.reply, call.timeline
    candidates = {
        names.OUTCOME: call.outcome,
        names.SOURCE: call.source,
        names.ERROR_TYPE: call.error_type,
        names.STATUS_CODE: timeline.status,
        names.REQUEST_BYTES: request.size_bytes,
        names.REQUEST_STREAM: request.stream or None,
        names.REQUEST_MAX_TOKENS: request.max_tokens,
        names.REQUEST_TEMPERATURE: request.temperature,
        names.REQUEST_TOP_P: request.top_p,
        names.REQUEST_SEED: request.seed,
        names.REQUEST_CHOICES: request.choices if request.choices != 1 else None,
        names.RESPONSE_ID: reply.id,
        names.RESPONSE_MODEL: reply.model,
        names.FINISH_REASONS: _finish_reasons(call),
        names.INPUT_TOKENS: reply.input_tokens,
        names.OUTPUT_TOKENS: reply.output_tokens,
        names.CACHED_TOKENS: reply.cached_tokens,
        names.CACHE_WRITE_TOKENS: reply.cache_write_tokens or None,
        names.REASONING_TOKENS: reply.reasoning_tokens or None,
        names.ENGINE: reply.engine,
        names.REPLICA: reply.replica,
        names.REQUEST_ID: reply.request_id,
        names.REUSABLE_TOKENS: call.reusable_tokens,
        names.PROVIDER_MISS_REASON: reply.cache_miss_reason,
        names.CLIENT_LAG: call.client_lag,
        names.LAG_BEFORE_SEND: call.lag_before_send,
        names.LAG_BEFORE_FIRST_TOKEN: call.lag_before_first_token,
        names.RTT: timeline.rtt if timeline.network_seen else None,
        names.TTFT: call.ttft,
        # The convention counts from before the first attempt, which a resend cannot know.
        names.TIME_TO_FIRST_CHUNK: None if names.RESEND_COUNT in opening.place else call.app_ttft,
        names.TIME_TO_FIRST_ANSWER: call.time_to_first_answer,
        names.TPOT: call.tpot,
        names.CHUNK_INTERVAL: call.chunk_interval,
        names.CHUNKS: call.chunks,
        names.LONGEST_GAP: call.longest_gap,
        names.STALL_COUNT: call.stall_count or None,
        names.STALL_DURATION: call.stall_seconds or None,
        names.DEFERRED: reply.deferred or timeline.status == HTTPStatus.ACCEPTED or None,
        names.BUFFERED: call.buffered or None,
        names.SLOW_READER: call.slow_reader or None,
        names.UNREAD: call.unread,
        names.DRAFTED_TOKENS: reply.drafted_tokens,
        names.ACCEPTED_TOKENS: reply.accepted_tokens,
        names.ACCEPTANCE_RATE: reply.acceptance_rate,
        **opening.place,
    }
    if call.reuse:
        candidates.update(zip(_REUSE_NAMES, msgspec.structs.astuple(call.reuse), strict=True))
    attributes = known(candidates)
    for phase, seconds in call.measured.items():
        attributes[names.DURATION[phase]] = seconds
    for figure, seconds in call.reported.items():
        attributes[names.REPORTED + figure] = seconds
    for header, values in reply.timing_headers.items():
        attributes[names.RESPONSE_HEADER + header] = tuple(values)
    return attributes


def _finish_reasons(call: Breakdown) -> tuple[str, ...] | None:
    reasons = list(dict(sorted(call.reply.finish_reasons.items())).values())
    if call.outcome != names.OK and call.chunks and len(reasons) < call.request.choices:
        reasons.append("error")  # the convention's word for one that never came
    return tuple(reasons) or None
