"""Where one group's time goes, on what evidence, and which remedies fit."""

from dataclasses import dataclass, field

from ... import _names as names
from ..._text import counted, duration, listed, percent
from ..options import Options
from ..statistics.groups import UNREAD, WAIT_PHASES, Group, Waited
from .advice import Remedy

MIN_CALLS = 10
FAILING_SHARE = 0.05  # of a group's calls: what a p95 cannot hide
_MAJORITY = 0.5
_BAD_TAIL_RATIO = 3  # of p95 to the median
_BAD_TAIL_SECONDS, _BAD_TAIL_SHARE = 0.05, 0.1  # between the two; the share is of a usual call's duration
_NOTABLE_SHARE = 0.25  # for a kind of time to get a remedy
_MENTIONED_SHARE = 0.1
_SPOKEN = {
    names.POOL_WAIT: "waiting for a connection",
    names.NETWORK: "the network",
    names.QUEUE: "the queue",
    names.UNSPLIT: "time at the server, not divided into phases,",
    UNREAD: "waiting for the app to read the stream",
}


@dataclass
class Bound:
    kind: str
    evidence: list[str]
    remedies: list[Remedy] = field(default_factory=list)
    examples: str = "wait"  # which of a group's trace ids show it


def bound_of(group: Group, options: Options, *, lagged: bool = False) -> Bound:
    """`lagged`: the app's own lag is what makes this group slow."""
    if group.requests < MIN_CALLS:
        enough = (
            f"{counted(group.requests, 'call')}, and a diagnosis needs {MIN_CALLS}: collect more traffic."
        )
        return Bound("too_few", [enough])
    slo = group.slo.get("all")
    met = (
        [f"{percent(slo.share)} of {counted(slo.judged, 'call')} met the SLO."] if slo and slo.judged else []
    )
    if group.misses("all", options.slo_share) is False:
        return Bound("within_slo", met)
    bound = Bound("client_lag", [], ["event_loop"]) if lagged else _unanswered(group) or _slow(group, options)
    bound.evidence[:0] = met
    return bound


def _unanswered(group: Group) -> Bound | None:
    app = group.app
    assert app is not None  # absent only from reports that were read back
    if app.errors > _MAJORITY * app.calls > group.gave_up and group.ttft.n < _MAJORITY * app.calls:
        return Bound("failing", [f"{percent(app.errors / app.calls)} failed."], examples="failed")
    if group.retried >= FAILING_SHARE * app.calls:
        seen, own = (app.ttft, group.ttft) if app.ttft.n else (app.total, group.total)
        if (own.p95 or 0) < _MAJORITY * (seen.p95 or 0):
            evidence = (
                f"The app waited {duration(seen.p95)} at p95, though the attempts that were answered took "
                f"{duration(own.p95)}. The SDK made {group.requests:,} attempts for "
                f"{counted(app.calls, 'call')}."
            )
            return Bound("retries", [evidence], ["retries"], "failed")
    # A timeout has other causes if the client's side took as long.
    other_seconds = group.seconds[names.POOL_WAIT], group.seconds[names.NETWORK]
    if group.gave_up >= FAILING_SHARE * group.requests and group.gave_up_seconds > max(
        *other_seconds, FAILING_SHARE * sum(group.seconds.values())
    ):
        evidence = (
            f"{group.gave_up:,} of {counted(group.requests, 'call')} timed out or were cancelled after "
            f"{duration(group.gave_up_seconds / group.gave_up)} on average. The TTFT percentiles leave them "
            "out."
        )
        bound = _queueing("gave_up", group, evidence)
        bound.remedies.append("refuse_early")
        return bound
    return None


def _slow(group: Group, options: Options) -> Bound:
    if group.buffered >= _MAJORITY * group.requests:
        evidence = f"{percent(group.buffered / group.requests)} of the streams came in one burst."
        return Bound("buffered", [evidence], ["buffering"], "total")

    phase, evidence = _slowest_phase(group, options)
    tail_share = group.tail_share if group.tail_share and _has_bad_tail(group, options) else {}
    for slow_phase, where in (names.QUEUE, "the queue"), (names.UNSPLIT, "queue or prefill"):
        if tail_share.get(slow_phase, 0) >= _MAJORITY:
            phase = "scheduling" if slow_phase == names.QUEUE else slow_phase
            evidence = (
                f"The first token takes {duration(group.wait.p50)} at the median but "
                f"{duration(group.wait.p95)} "
                f"at p95, of which {percent(tail_share[slow_phase])} is {where}."
            )

    if phase == names.QUEUE and not group.slo and (group.wait.p95 or 0) < _BAD_TAIL_SECONDS:
        phase = (
            names.UNSPLIT if group.split[names.FROM_SERVER] < _MAJORITY else phase
        )  # too brief to estimate
    if phase in (names.QUEUE, "scheduling"):
        return _queueing(phase, group, evidence)
    if phase == names.PREFILL:
        return _prefilling(group, evidence)
    if phase == names.DECODE:
        return _decoding(group, evidence)
    if phase == names.UNSPLIT:
        return _unsplit(group, evidence)
    if phase == UNREAD:
        return Bound("reader", [evidence], ["reader"], "total")
    if phase == names.POOL_WAIT:
        return Bound("pool", [evidence], ["pool"])
    return Bound(phase, [evidence], ["network"])


def _slowest_phase(group: Group, options: Options) -> tuple[str, str]:
    """Decode is the longest phase of most healthy calls, so a missed TTFT target looks past it."""
    ttft_missed, tpot_missed = (group.misses(target, options.slo_share) for target in ("ttft", "tpot"))
    wait_seconds = sum(group.seconds[phase] for phase in WAIT_PHASES)
    if ttft_missed and group.tail_share and _median_meets_ttft(group):
        phase = max(group.tail_share, key=group.tail_share.__getitem__)
        part = f"{percent(group.tail_share[phase])} of the TTFT of the slowest 5% of calls"
    elif ttft_missed and wait_seconds:
        phase = max(WAIT_PHASES, key=group.seconds.__getitem__)
        part = f"{percent(group.seconds[phase] / wait_seconds)} of the TTFT"
    else:
        phase = names.DECODE if tpot_missed else group.bottleneck
        part = f"{percent(group.share[phase])} of all time"
    ttft = f"; TTFT is {duration(group.ttft.p50)} at p50 and {duration(group.ttft.p95)} at p95"
    return phase, f"{_SPOKEN.get(phase, phase).capitalize()} takes {part}{ttft if group.ttft.n else ''}."


def _median_meets_ttft(group: Group) -> bool:
    return (group.slo["ttft"].share or 0) >= _MAJORITY


def _has_bad_tail(group: Group, options: Options) -> bool:
    p50, p95 = group.wait.p50, group.wait.p95
    if p50 is None or p95 is None:
        return False
    if (missed := group.misses("ttft", options.slo_share)) is not None:
        return missed and _median_meets_ttft(group)
    noticeable_seconds = max(_BAD_TAIL_SECONDS, _BAD_TAIL_SHARE * (group.total.p50 or 0))
    # A median that is itself mostly queue is not a good one.
    queue_is_usual = group.bottleneck == names.QUEUE and group.queue_p50 > _MAJORITY * p50
    return p95 >= _BAD_TAIL_RATIO * p50 and p95 - p50 >= noticeable_seconds and not queue_is_usual


def _queueing(kind: str, group: Group, evidence: str) -> Bound:
    queued_seconds = group.seconds[names.QUEUE] + group.gave_up_seconds
    if group.model_load_seconds > _MAJORITY * queued_seconds:
        loading = (
            f"The server reports {percent(group.model_load_seconds / queued_seconds)} of it as model loading."
        )
        return Bound("model_load", [evidence, loading], ["model_load"])
    waited = group.waited
    if waited is None or waited.queued <= _MAJORITY * queued_seconds:
        return Bound(kind, [evidence, *_split_evidence(group)], ["replica", "prefill_wait"])
    parts = {
        "for a free slot": waited.for_slot,
        "behind other calls' prompts": waited.behind_prefill,
        "behind calls that are not streamed": waited.behind_unsplit,
        "with no traced call in the way": waited.queued_unexplained,
    }
    shares = {what: seconds / waited.queued for what, seconds in parts.items()}
    said = listed(f"{percent(share)} {what}" for what, share in shares.items() if share >= _MENTIONED_SHARE)
    return Bound(
        kind,
        [evidence, f"Of the time in the queue, they waited {said}.", *_split_evidence(group)],
        _queue_remedies(waited),
    )


def _queue_remedies(waited: Waited) -> list[Remedy]:
    seconds: dict[Remedy, float] = {
        "slots": waited.for_slot + waited.behind_unsplit,
        "prefill_wait": waited.behind_prefill,
        "unseen": waited.queued_unexplained,
    }
    largest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return [remedy for remedy in largest_first if seconds[remedy] >= _NOTABLE_SHARE * waited.queued]


def _prefilling(group: Group, evidence: str) -> Bound:
    bound = Bound(names.PREFILL, [evidence], ["prefill"])
    if group.input_tokens_p50 is not None:
        rate = group.cache_hit_rate
        cache = "" if rate is None else f", and the cache hit rate is {percent(rate)}"
        bound.evidence.append(f"The median prompt has {group.input_tokens_p50:,.0f} tokens{cache}.")
    shared_seconds = (
        group.waited.queued - group.seconds[names.QUEUE] - group.gave_up_seconds if group.waited else 0
    )
    if shared_seconds > _MAJORITY * group.seconds[names.PREFILL] > 0 and not group.seconds[names.UNSPLIT]:
        bound.evidence[1:] = ["Most of that is because the server reads longer prompts at the same time."]
        bound.remedies = ["prefill_wait"]
    bound.evidence += _split_evidence(group)
    return bound


def _decoding(group: Group, evidence: str) -> Bound:
    stalled_share = group.stall_seconds / (group.seconds[names.DECODE] or float("inf"))
    if stalled_share >= _NOTABLE_SHARE:
        stalls = (
            f"Streams paused {counted(group.stalls, 'time')}, for {percent(min(stalled_share, 1))} of decode"
        )
        if group.waited and group.waited.stalled_by_calls < group.waited.stalled_unexplained:
            return Bound("stalls", [f"{stalls}, which no traced call explains."], ["lone_stalls"], "total")
        return Bound("stalls", [f"{stalls}."], ["stalls"], "total")
    bound = Bound(names.DECODE, [evidence], ["decode"], "total")
    if group.tpot.n:
        unit = "chunk" if group.tpot_from_chunks > _MAJORITY * group.tpot.n else "token"
        bound.evidence.append(f"A {unit} takes {duration(group.tpot.p50)} at p50.")
    if not group.slo:
        bound.evidence.append("That is normal for a healthy call: give --ttft-slo or --tpot-slo to judge it.")
    return bound


def _unsplit(group: Group, evidence: str) -> Bound:
    if not group.wait.n:
        return Bound("unknown", [evidence, "The calls are not streamed."], ["stream", "timings"], "total")
    remedies: list[Remedy] = ["usage"] if group.input_tokens_p50 is None else []
    return Bound("unknown", [evidence], [*remedies, "timings"])


def _split_evidence(group: Group) -> list[str]:
    """Said whenever the line between queue and prefill is not the server's own."""
    guessed = {
        names.ESTIMATED: "estimated",
        names.FROM_FIRST_BYTE: "taken from the first byte",
        names.UNKNOWN: "unknown",
    }
    parts = [
        f"{how} for {percent(group.split[source])}"
        for source, how in guessed.items()
        if group.split[source] >= _MENTIONED_SHARE
    ]
    return [f"The line between queue and prefill is {listed(parts)} of the calls."] if parts else []
