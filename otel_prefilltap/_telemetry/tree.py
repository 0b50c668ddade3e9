"""A call as spans: their names, times, attributes and events, whoever exports them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from opentelemetry.trace import SpanContext

from .. import _names as names
from .._phases.breakdown import Breakdown
from .._providers import hosted_provider
from .._wire import Request

Attributes = dict[str, Any]
Event = tuple[str, int, Attributes]

_DURATION_NAMES = names.DURATION | {names.UNSPLIT: names.UNSPLIT_DURATION}
_NOTABLE_LOAD_SECONDS = 0.25  # Ollama reports about 0.08 s for a model that is loaded already


class Retry(msgspec.Struct, gc=False):
    first_span_id: str
    elapsed: float  # since the first attempt began


class Opening(msgspec.Struct, gc=False):
    """What is known as a call is sent."""

    name: str
    attributes: Attributes  # those that a sampler may want
    parent: SpanContext  # invalid, with ids of 0, if the call starts a trace
    started_ns: int  # the only reading of the wall clock, which can jump
    resends: int
    sequence_id: str
    sequence_number: int
    retry: Retry | None = None


class CallRecord(msgspec.Struct, gc=False):
    """A call as it waits for our own export. Making spans of it is left to the export thread."""

    opening: Opening
    span: SpanContext
    call: Breakdown
    child_ids: Sequence[int] = ()  # those that the app's provider gave


class Child(msgspec.Struct, gc=False):
    name: str
    started_ns: int
    ended_ns: int
    attributes: Attributes
    events: list[Event]


class Tree(msgspec.Struct, gc=False):
    attributes: Attributes  # the parent's, beyond its opening ones
    failed: bool
    children: list[Child]


def opening_attributes(request: Request, server: tuple[str, int], tenant: str | None) -> Attributes:
    attributes: Attributes = {
        names.OPERATION: request.dialect.operation,
        names.PROVIDER: hosted_provider(server[0]) or request.dialect.provider,
        names.SERVER_ADDRESS: server[0],
        names.SERVER_PORT: server[1],
    }
    if request.model is not None:
        attributes[names.REQUEST_MODEL] = request.model
    if tenant is not None:
        attributes[names.TENANT] = tenant
    return attributes


def build_span_tree(opening: Opening, call: Breakdown) -> Tree:
    attributes = _parent_attributes(opening, call)
    shared: Attributes = {
        key: opening.attributes[key]
        for key in (names.TENANT, names.REQUEST_MODEL)
        if key in opening.attributes
    }
    split = shared | {names.SOURCE: call.source}
    origin_ns, origin = opening.started_ns, call.timeline.started_at
    children = []
    started_ns = origin_ns
    for phase, ended_at in call.cuts:
        # Jaeger takes a span of no length for a negative one, and warns.
        ended_ns = max(origin_ns + round((ended_at - origin) * 1e9), started_ns + 1)
        own = split if phase in (names.QUEUE, names.PREFILL) else shared
        children.append(Child(phase, started_ns, ended_ns, own, _events(phase, call, started_ns, origin_ns)))
        started_ns = ended_ns
    return Tree(attributes, call.error_type is not None, children)


def _events(phase: str, call: Breakdown, started_ns: int, origin_ns: int) -> list[Event]:
    if phase == names.DECODE and call.stalls:
        origin = call.timeline.started_at
        dated = sorted((origin_ns + round((at - origin) * 1e9), seconds) for seconds, at in call.stalls)
        return [(names.STALL_EVENT, at_ns, {names.STALL_DURATION: seconds}) for at_ns, seconds in dated]
    if phase == names.PREFILL and call.source == names.UNKNOWN:
        return [(names.UNSPLIT_EVENT, started_ns, {})]
    if phase == names.NETWORK and not call.timeline.network_seen:
        return [(names.UNMEASURED_EVENT, started_ns, {})]
    if phase == names.QUEUE and call.reported.get("load", 0.0) > _NOTABLE_LOAD_SECONDS:
        return [(names.MODEL_LOAD_EVENT, started_ns, {names.REPORTED + "load": call.reported["load"]})]
    return []


def _parent_attributes(opening: Opening, call: Breakdown) -> Attributes:
    request, reply, timeline = call.request, call.reply, call.timeline
    acceptance_rate = reply.acceptance_rate
    if reply.drafted_tokens and reply.accepted_tokens is not None:
        acceptance_rate = reply.accepted_tokens / reply.drafted_tokens
    candidates = (
        (names.OUTCOME, call.outcome),
        (names.SOURCE, call.source),
        (names.ERROR_TYPE, call.error_type),
        (names.STATUS_CODE, timeline.status),
        (names.RESEND_COUNT, opening.resends or None),
        (names.REQUEST_BYTES, request.size_bytes),
        (names.REQUEST_STREAM, request.stream or None),
        (names.REQUEST_MAX_TOKENS, request.max_tokens),
        (names.REQUEST_TEMPERATURE, request.temperature),
        (names.REQUEST_TOP_P, request.top_p),
        (names.REQUEST_SEED, request.seed),
        (names.REQUEST_CHOICES, request.choices if request.choices != 1 else None),
        (names.RESPONSE_ID, reply.id),
        (names.RESPONSE_MODEL, reply.model),
        (names.FINISH_REASONS, _finish_reasons(call)),
        (names.INPUT_TOKENS, reply.input_tokens),
        (names.OUTPUT_TOKENS, reply.output_tokens),
        (names.CACHED_TOKENS, reply.cached_tokens),
        (names.CACHE_WRITE_TOKENS, reply.cache_write_tokens or None),
        (names.REASONING_TOKENS, reply.reasoning_tokens or None),
        (names.ENGINE, reply.engine),
        (names.REPLICA, reply.replica),
        (names.CLIENT_LAG, call.client_lag),
        (names.LAG_BEFORE_SEND, call.lag_before_send),
        (names.LAG_BEFORE_FIRST_TOKEN, call.lag_before_first_token),
        (names.RTT, timeline.rtt if timeline.network_seen else None),
        (names.TTFT, call.ttft),
        # The convention counts from before the first attempt, which a resend cannot know.
        (names.TIME_TO_FIRST_CHUNK, None if opening.resends else call.ttft),
        (names.TIME_TO_FIRST_ANSWER, call.time_to_first_answer),
        (names.TPOT, call.tpot),
        (names.CHUNK_INTERVAL, call.chunk_interval),
        (names.CHUNKS, call.chunks),
        (names.LONGEST_GAP, call.longest_gap),
        (names.STALL_COUNT, call.stall_count or None),
        (names.STALL_DURATION, call.stall_seconds or None),
        (names.BUFFERED, call.buffered or None),
        (names.SLOW_READER, call.slow_reader or None),
        (names.UNREAD, call.unread),
        (names.DRAFTED_TOKENS, reply.drafted_tokens),
        (names.ACCEPTED_TOKENS, reply.accepted_tokens),
        (names.ACCEPTANCE_RATE, acceptance_rate),
        (names.SEQUENCE_ID, opening.sequence_id),
        (names.SEQUENCE_NUMBER, opening.sequence_number),
    )
    attributes: Attributes = {name: value for name, value in candidates if value is not None}
    for phase, seconds in call.measured.items():
        attributes[_DURATION_NAMES[phase]] = seconds
    if opening.retry:
        attributes[names.RETRY_OF] = opening.retry.first_span_id
        attributes[names.RETRY_ELAPSED] = opening.retry.elapsed
    for figure, seconds in call.reported.items():
        attributes[names.REPORTED + figure] = seconds
    for header, values in reply.timing_headers.items():
        attributes[names.RESPONSE_HEADER + header] = tuple(values)
    return attributes


def _finish_reasons(call: Breakdown) -> tuple[str, ...] | None:
    reasons = [reason for _, reason in sorted(call.reply.finish_reasons.items())]
    if call.outcome not in (names.OK, names.RUNNING) and call.chunks and len(reasons) < call.request.choices:
        reasons.append("error")  # the convention's word for one that never came
    return tuple(reasons) or None
