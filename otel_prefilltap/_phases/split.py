"""Decide where each phase ends, from the best evidence that there is.

The phases lie where they happened, so the client's lag is in none of them. Lag before the request was sent
comes first, and lag after the reply had arrived comes last. A pause in between that the stream made up
cost the app nothing, and is not lag.
"""

from msgspec.structs import replace

from .. import _names as names
from .._names import DECODE, LAG, NETWORK, POOL_WAIT, PREFILL, QUEUE, SERVER
from .._wire.reply import Reply
from .._wire.request import Request
from .arrivals import FirstToken, date_end, date_first_token
from .breakdown import Breakdown
from .estimator.estimator import Sender, Watch
from .figures import believe, fits, reported_decode, reported_prefill
from .lag import paused_seconds
from .outcome import judge
from .stream.cadence import Cadence
from .stream.rates import add_rates
from .timeline import Timeline

Cuts = list[tuple[str, float]]

# Other engines send their headers before queueing or with the first token, so those mark nothing.
_ENGINES_WHOSE_HEADERS_END_THE_QUEUE = (None, "llama.cpp")
_MIN_HEADER_DISTANCE = 0.025  # from the request and from the first token; less is parsing or jitter
_SMALL_SHARE = 0.1  # of the wait for the first token: an error below it hardly moves the split
_SMALL_SECONDS = 0.005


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
    result.reported = figures = believe(reply.timings, timeline)
    lag_before_send = timeline.lag_before_send
    first_token_lag = 0.0
    end_at = date_end(timeline, cadence, is_whole=result.outcome == names.OK)
    if cadence is None:
        cuts = _without_first_token(result, end_at)
    else:
        prefill = reported_prefill(figures)
        first = date_first_token(timeline, cadence, figures.get(QUEUE, 0) + (prefill or 0))
        end_at = max(end_at, first.at)
        if followed:
            add_rates(result, cadence, first, timeline.started_at + lag_before_send)
        cuts = _around_first_token(result, first, prefill, end_at, cadence, watch, hosted)
        first_token_lag = first.lag
        result.lag_before_first_token = lag_before_send + first.lag or None
    result.cuts = _tile(timeline, lag_before_send, cuts, end_at)
    result.lag_before_send = lag_before_send or None
    result.client_lag = lag_before_send + max(first_token_lag, timeline.ended_at - end_at) or None
    return result


def break_down_so_far(
    request: Request, reply: Reply, timeline: Timeline, now: float, waiting_for: float
) -> Breakdown:
    """Of a call under way. `waiting_for` is how long it has waited for a connection, if it still does."""
    timeline = replace(timeline, ended_at=now)
    result = Breakdown(request, reply, timeline, names.RUNNING, None)
    if waiting_for:
        result.cuts = [(POOL_WAIT, now)]
    elif first_at := timeline.first_token_at:
        result.ttft = first_at - timeline.started_at
        result.cuts = _tile(timeline, 0.0, [(PREFILL, first_at), (DECODE, now)], now)
    else:
        result.cuts = _tile(timeline, 0.0, [(SERVER, now)] if _reached_server(timeline) else [], now)
    return result


def _reached_server(timeline: Timeline) -> bool:
    return not timeline.network_seen or bool(timeline.sent_at or timeline.headers_at)


def _around_first_token(
    result: Breakdown,
    first: FirstToken,
    prefill: float | None,
    end_at: float,
    cadence: Cadence,
    watch: Watch | None,
    hosted: bool,
) -> Cuts:
    """`prefill` is the server's figure."""
    timeline = result.timeline
    reply = result.reply
    reached_at = timeline.network_ended_at
    queue = result.reported.get(QUEUE)
    small = max(_SMALL_SECONDS, _SMALL_SHARE * (first.at - reached_at))
    # Hidden reasoning, server-side tools and proxy buffering also delay the first token, so such a wait
    # cannot be split.
    is_queue_and_prefill = not (
        reply.reasoned_unseen or reply.worked_unseen or (result.buffered and cadence.held_back > small)
    )
    can_split = is_queue_and_prefill and first.is_known
    estimate = None
    if watch is not None:
        # The estimator was given the earliest time, and takes a pause of all streams for a long step.
        error = abs(first.at - timeline.first_token_since)
        error += paused_seconds(timeline.pauses, reached_at, cadence.first_at)
        estimate = watch.finish(
            ended_at=timeline.ended_at,
            pace=0.0 if result.slow_reader or result.buffered else cadence.pace,
            stalls=cadence.stalls,
            input_tokens=reply.input_tokens,
            cached_tokens=reply.cached_tokens,
            known_prefill=prefill,
            sender=Sender.HOSTED if hosted else Sender.ENGINE if reply.engine else Sender.UNNAMED,
            usable=can_split and error <= small and not timeline.first_token_lagged,
        )

    if result.buffered and result.reported and (cuts := _from_figures(result, end_at, end_at)):
        return cuts
    if prefill is not None and is_queue_and_prefill:
        result.source = names.FROM_SERVER
        queue_ended_at = first.at - prefill
    elif queue is not None and can_split:
        result.source = names.FROM_SERVER
        queue_ended_at = min(reached_at + queue, first.at)
    elif can_split and not hosted and (headers_at := _headers_that_end_the_queue(result, first.at, small)):
        result.source = names.FROM_FIRST_BYTE
        queue_ended_at = headers_at
    elif estimate is not None:
        result.source = names.ESTIMATED
        queue_ended_at = max(reached_at, first.at - estimate)
    else:
        queue_ended_at = min(reached_at, first.at)
    return [(QUEUE, queue_ended_at), (PREFILL, first.at), (DECODE, end_at)]


def _headers_that_end_the_queue(result: Breakdown, first_token_at: float, small: float) -> float | None:
    timeline = result.timeline
    headers_at = timeline.headers_at
    if headers_at is None or timeline.headers_lagged:
        return None
    if result.reply.engine not in _ENGINES_WHOSE_HEADERS_END_THE_QUEUE:
        return None
    # An event loop that is busy with other tasks sees prompt headers late, even if it never pauses for long.
    waited = headers_at - timeline.network_ended_at - timeline.headers_cpu
    is_apart = (
        waited > max(_MIN_HEADER_DISTANCE, small) and first_token_at - headers_at > _MIN_HEADER_DISTANCE
    )
    return headers_at if is_apart else None


def _without_first_token(result: Breakdown, end_at: float) -> Cuts:
    timeline = result.timeline
    if not _reached_server(timeline):
        return []
    generated_at = min(timeline.body_at or end_at, end_at)
    if result.outcome == names.OK and (cuts := _from_figures(result, generated_at, end_at)):
        return cuts
    if QUEUE in result.reported:
        result.source = names.FROM_SERVER
        return [(QUEUE, timeline.network_ended_at + result.reported[QUEUE]), (SERVER, end_at)]
    return [(SERVER, end_at)]


def _from_figures(result: Breakdown, generated_at: float, end_at: float) -> Cuts | None:
    """Place the phases of a reply that came all at once, working back from when it was complete."""
    timeline = result.timeline
    if (prefill := reported_prefill(result.reported)) is None:
        return None
    decode = reported_decode(result.reported, prefill, generated_at - timeline.network_ended_at)
    seen_at = max(generated_at, timeline.body_at or generated_at)
    if decode is None or decode < 0 or not fits(prefill + decode, seen_at - timeline.earliest_at_server):
        return None
    result.source = names.FROM_SERVER
    first_token_at = generated_at - decode
    return [(QUEUE, first_token_at - prefill), (PREFILL, first_token_at), (DECODE, end_at)]


def _tile(timeline: Timeline, lag_before_send: float, at_server: Cuts, end_at: float) -> Cuts:
    """Put the client's time around the server's, and make every cut fall in order inside the call."""
    at = timeline.started_at
    cuts = []
    for phase, seconds in ((LAG, lag_before_send), (POOL_WAIT, timeline.pool_wait)):
        if seconds:
            at = min(at + seconds, end_at)
            cuts.append((phase, at))
    network_ended_at = min(timeline.network_ended_at, at_server[0][1]) if at_server else end_at
    for phase, cut in ((NETWORK, network_ended_at), *at_server):
        at = min(max(at, cut), end_at)
        cuts.append((phase, at))
    if end_at < timeline.ended_at:
        cuts.append((LAG, timeline.ended_at))
    return cuts
