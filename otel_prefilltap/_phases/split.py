"""Decide where each phase ends, from the best evidence that there is."""

from __future__ import annotations

from .._names import DECODE, NETWORK, POOL_WAIT, PREFILL, QUEUE, SERVER
from .._wire import Reply, Request
from .breakdown import Breakdown
from .estimator.estimator import Sender, Watch
from .outcome import judge
from .stream.cadence import Cadence
from .stream.rates import add_rates
from .timeline import Timeline

# Where headers are known to leave before queueing or with the first token, they mark nothing.
_ENGINES_WITH_TELLING_HEADERS = (None, "llama.cpp")
_WELL_APART = 0.025


def break_down(
    request: Request,
    reply: Reply,
    timeline: Timeline,
    cadence: Cadence | None,
    watch: Watch | None,
    *,
    hosted: bool = False,
    followed: bool = True,
) -> Breakdown:
    """`hosted`: a provider's API, behind front ends. `followed`: we could read the body."""
    result = Breakdown(request, reply, timeline, *judge(request, reply, timeline, followed))
    observed = timeline.ended_at - _earliest_at_server(timeline)
    result.reported = {name: value for name, value in reply.timings.items() if _fits(value, observed)}
    if cadence is not None and followed:
        add_rates(result, cadence)

    first_token_at = timeline.first_token_arrived_at
    if first_token_at is None:
        cuts = _without_first_token(result)
    else:
        cuts = _around_first_token(result, first_token_at, cadence, watch, hosted)
    result.cuts = _tile(timeline, cuts)
    return result


def _earliest_at_server(timeline: Timeline) -> float:
    # The server can start before we get to note that the upload is done.
    return timeline.sending_at or timeline.started_at


def _fits(reported: float, observed: float) -> bool:
    return reported <= observed * 1.01 + 0.002  # two clocks, and whole milliseconds


def _reported_prefill(reported: dict[str, float]) -> float | None:
    if "prefill" not in reported and reported.get("ttft", -1.0) >= reported.get("queue", float("inf")):
        return reported["ttft"] - reported["queue"]
    return reported.get("prefill")


def _around_first_token(
    result: Breakdown, first_token_at: float, cadence: Cadence | None, watch: Watch | None, hosted: bool
) -> list[tuple[str, float]]:
    timeline, reply, reported = result.timeline, result.reply, result.reported
    reached_at = timeline.network_ended_at
    seen_at = timeline.first_token_at or first_token_at
    for name in (QUEUE, PREFILL):
        if name in reported and not _fits(reported[name], seen_at - _earliest_at_server(timeline)):
            del reported[name]
    queue, prefill = reported.get(QUEUE), _reported_prefill(reported)
    if prefill is not None and not _fits(prefill, seen_at - _earliest_at_server(timeline)):
        prefill = None
    if first_token_at < seen_at:  # the server's figures tell how early it cannot have been
        first_token_at = min(seen_at, max(first_token_at, reached_at + (queue or 0.0) + (prefill or 0.0)))
        if result.ttft is not None:
            result.ttft = first_token_at - timeline.started_at

    # A brief pause, of our own event loop say, also makes a lump, but hardly adds to a long wait.
    held_back = result.buffered and cadence and cadence.held_back > 0.1 * (first_token_at - reached_at)
    # Else the wait holds more than queue and prefill.
    only_waited = not (reply.reasoned_unseen or reply.worked_unseen or held_back)
    on_time = only_waited and not timeline.first_token_read_late
    estimate = None
    if watch is not None:
        estimate = watch.finish(
            ended_at=timeline.ended_at,
            pace=cadence.pace if cadence and not (result.slow_reader or result.buffered) else 0.0,
            input_tokens=reply.input_tokens,
            cached_tokens=reply.cached_tokens,
            known_prefill=prefill,
            sender=Sender.HOSTED if hosted else Sender.ENGINE if reply.engine else Sender.UNNAMED,
            usable=on_time,
        )

    if result.buffered and prefill is not None and (cuts := _from_figures(result, timeline.ended_at)):
        return cuts
    if prefill is not None and only_waited:
        result.source, queue_ended_at = "server", first_token_at - prefill
    elif queue is not None and on_time:
        result.source, queue_ended_at = "server", min(reached_at + queue, first_token_at)
    elif on_time and not hosted and (headers_at := _telling_headers(result, first_token_at)):
        result.source, queue_ended_at = "first_byte", headers_at
    elif estimate is not None:
        result.source, queue_ended_at = "estimated", max(reached_at, first_token_at - estimate)
    else:
        queue_ended_at = reached_at
    return [(QUEUE, queue_ended_at), (PREFILL, first_token_at), (DECODE, timeline.ended_at)]


def _telling_headers(result: Breakdown, first_token_at: float) -> float | None:
    headers_at, reached_at = result.timeline.headers_at, result.timeline.network_ended_at
    if headers_at is None or result.reply.engine not in _ENGINES_WITH_TELLING_HEADERS:
        return None
    # An event loop that is busy with other tasks sees prompt headers late.
    waited = headers_at - reached_at - result.timeline.headers_cpu
    # Tokenizing takes a while too, but only a small part of the wait.
    well_after = waited > max(_WELL_APART, 0.1 * (first_token_at - reached_at))
    return headers_at if well_after and first_token_at - headers_at > _WELL_APART else None


def _without_first_token(result: Breakdown) -> list[tuple[str, float]]:
    timeline = result.timeline
    if timeline.network_seen and timeline.sent_at is None and timeline.headers_at is None:
        return []  # it never reached the server
    if result.outcome == "ok" and (cuts := _from_figures(result, timeline.body_at or timeline.ended_at)):
        return cuts
    if QUEUE in result.reported:
        result.source = "server"
        queue_ended_at = min(timeline.network_ended_at + result.reported[QUEUE], timeline.ended_at)
        return [(QUEUE, queue_ended_at), (SERVER, timeline.ended_at)]
    return [(SERVER, timeline.ended_at)]


def _from_figures(result: Breakdown, generated_at: float) -> list[tuple[str, float]] | None:
    """Place the phases of a reply that came all at once, working back from when it was complete."""
    timeline, reported = result.timeline, result.reported
    prefill, decode = _reported_prefill(reported), reported.get(DECODE)
    if prefill is None:
        return None
    if decode is None and "total" in reported and "ttft" in reported:
        decode = reported["total"] - reported["ttft"]
    elif decode is None and "inference" in reported:
        decode = reported["inference"] - prefill
    elif decode is None and QUEUE in reported:
        decode = generated_at - timeline.network_ended_at - reported[QUEUE] - prefill
    if (
        decode is None
        or decode < 0
        or not _fits(prefill + decode, generated_at - _earliest_at_server(timeline))
    ):
        return None
    result.source = "server"
    first_token_at = generated_at - decode
    return [(QUEUE, first_token_at - prefill), (PREFILL, first_token_at), (DECODE, timeline.ended_at)]


def _tile(timeline: Timeline, at_server: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Put the client's phases first, and make every cut fall in order inside the call."""
    at, ended_at = timeline.started_at, timeline.ended_at
    cuts = []
    if pool_wait := timeline.pool_wait:
        at = min(at + pool_wait, ended_at)
        cuts.append((POOL_WAIT, at))
    network_ended_at = min(timeline.network_ended_at, at_server[0][1]) if at_server else ended_at
    for phase, cut in ((NETWORK, network_ended_at), *at_server):
        at = min(max(at, cut), ended_at)
        cuts.append((phase, at))
    return cuts
