"""What bounds one group's calls, on what evidence, and which remedies fit."""

from dataclasses import dataclass, field

from ... import _names as names
from ..._text import counted, duration, listed, percent
from ..result import UNREAD, WAIT_PHASES, Group, Options, Waited
from .advice import Remedy

MIN_CALLS = 10
FAILING_SHARE = 0.05
_BAD_TAIL_RATIO, _BAD_TAIL_SECONDS = 3, 0.05  # p95 against the median


@dataclass
class Bound:
    kind: str
    evidence: list[str]
    remedies: list[Remedy] = field(default_factory=list)
    examples: str = "wait"  # which of a group's trace ids show it


def bound_of(group: Group, options: Options) -> Bound:
    if group.requests < MIN_CALLS:
        return Bound("too_few", [f"{counted(group.requests, 'call')}, and a diagnosis needs {MIN_CALLS}."])
    evidence = _slo_evidence(group)
    if group.misses("all", options.slo_share) is False:
        return Bound("within_slo", [*evidence, f"Most time goes to {_spoken(group.bottleneck)}."])
    if group.errors > group.requests / 2 > group.gave_up and group.ttft.n < group.requests / 2:
        return Bound("failing", [f"{percent(group.errors / group.requests)} failed."], examples="failed")
    if group.gave_up >= FAILING_SHARE * group.requests and _mostly_gave_up(group):
        return _gave_up(group, evidence)
    if group.buffered >= group.requests / 2:
        evidence.append(f"{percent(group.buffered / group.requests)} of the streams came in one burst.")
        return Bound("buffered", evidence, ["buffering"], "total")
    tail_share = group.tail_share if group.tail_share and _has_bad_tail(group, options) else {}
    if tail_share.get(names.QUEUE, 0) >= 0.5:
        evidence.append(_tail_evidence(group, f"{percent(tail_share[names.QUEUE])} of it in the queue"))
        return _queueing("scheduling", group, evidence)

    phase, measure = _slowest_phase(group, options)
    if tail_share.get(names.UNSPLIT, 0) >= 0.5:
        phase = names.UNSPLIT
        measure = _tail_evidence(group, f"{percent(tail_share[phase])} of it in queue or prefill")
    evidence.append(measure)
    if phase == names.QUEUE:
        return _queueing(names.QUEUE, group, evidence)
    if phase == names.PREFILL:
        return Bound(phase, evidence + _prompt_evidence(group) + _split_evidence(group), ["prefill"])
    if phase == names.DECODE:
        return _decoding(group, evidence)
    if phase == names.UNSPLIT:
        evidence.append(f"{percent(group.split['unknown'])} of the calls have no split.")
        return Bound("unknown", evidence, ["timings"])
    if phase == UNREAD:
        return Bound("reader", evidence, ["reader"], "total")
    return (
        Bound("pool", evidence, ["pool"]) if phase == names.POOL_WAIT else Bound(phase, evidence, ["network"])
    )


def _spoken(phase: str) -> str:
    return {names.POOL_WAIT: "pool wait", names.UNSPLIT: "unsplit wait", UNREAD: "the app's reading"}.get(
        phase, phase
    )


def _slowest_phase(group: Group, options: Options) -> tuple[str, str]:
    """Decode is the longest phase of most healthy calls, so a missed TTFT target looks past it."""
    ttft_missed, tpot_missed = (group.misses(target, options.slo_share) for target in ("ttft", "tpot"))
    wait_seconds = sum(group.seconds[phase] for phase in WAIT_PHASES)
    wait_phase = max(WAIT_PHASES, key=group.seconds.__getitem__)
    if ttft_missed and group.tail_share and (group.wait.p50 or 0) <= (options.ttft_slo or 0):
        phase = max(group.tail_share, key=group.tail_share.__getitem__)
        part = f"{percent(group.tail_share[phase])} of the TTFT of the slowest 5% of calls"
    elif ttft_missed and wait_seconds:
        phase, part = wait_phase, f"{percent(group.seconds[wait_phase] / wait_seconds)} of the TTFT"
    else:
        phase = names.DECODE if tpot_missed else group.bottleneck
        part = f"{percent(group.share[phase])} of all time"
    ttft = f"; TTFT is {duration(group.ttft.p50)} at p50 and {duration(group.ttft.p95)} at p95"
    spoken = _spoken(phase)
    return phase, f"{spoken[0].upper()}{spoken[1:]} takes {part}{ttft if group.ttft.n else ''}."


def _has_bad_tail(group: Group, options: Options) -> bool:
    p50, p95 = group.wait.p50, group.wait.p95
    if p50 is None or p95 is None:
        return False
    if (missed := group.misses("ttft", options.slo_share)) is not None:
        return missed and p50 <= (options.ttft_slo or 0)
    noticeable_seconds = max(_BAD_TAIL_SECONDS, 0.1 * (group.total.p50 or 0))
    # A median that is itself mostly queue is not a good one.
    queue_is_usual = group.bottleneck == names.QUEUE and group.queue_p50 > p50 / 2
    return p95 >= _BAD_TAIL_RATIO * p50 and p95 - p50 >= noticeable_seconds and not queue_is_usual


def _tail_evidence(group: Group, spent: str) -> str:
    return (
        f"The wait for a first token is {duration(group.wait.p50)} at the median but "
        f"{duration(group.wait.p95)} at p95, and the slowest 5% of calls spend {spent}."
    )


def _mostly_gave_up(group: Group) -> bool:
    """Whether waits that were given up outweigh the client's side, where a timeout has other causes."""
    client_seconds = max(group.seconds[names.POOL_WAIT], group.seconds[names.NETWORK])
    return group.gave_up_seconds > max(client_seconds, 0.05 * sum(group.seconds.values()))


def _gave_up(group: Group, evidence: list[str]) -> Bound:
    evidence.append(
        f"{group.gave_up:,} of {counted(group.requests, 'call')} timed out or were cancelled before their "
        f"first token, after {duration(group.gave_up_seconds / group.gave_up)} at the server on average. "
        "They are in no TTFT percentile."
    )
    bound = _queueing("gave_up", group, evidence)
    bound.remedies.append("refuse_early")
    return bound


def _queueing(kind: str, group: Group, evidence: list[str]) -> Bound:
    queued_seconds = group.seconds[names.QUEUE] + group.gave_up_seconds
    if group.model_load_seconds > queued_seconds / 2:
        loading = percent(group.model_load_seconds / queued_seconds)
        return Bound(
            "model_load", [*evidence, f"The server reports {loading} of it as loading."], ["model_load"]
        )
    waited = group.waited
    if waited is None or waited.queued < queued_seconds / 2:
        evidence.append("What it waited for cannot be told without blame.")
        return Bound(kind, evidence + _split_evidence(group), ["slots", "prefill_wait"])
    parts = {
        "for a free slot": waited.for_slot,
        "behind other calls' prefill": waited.behind_prefill,
        "behind calls of unknown phase": waited.behind_unsplit,
        "with no visible call running": waited.queued_unexplained,
    }
    shares = {what: seconds / waited.queued for what, seconds in parts.items()}
    said = listed(f"{percent(share)} {what}" for what, share in shares.items() if share >= 0.05)
    evidence += [f"It waited {said}.", *_split_evidence(group)]
    if waited.queued_unexplained > waited.queued / 2:
        return Bound(kind, evidence, ["unseen", "slots"])
    return Bound(kind, evidence, queue_remedies(waited))


def queue_remedies(waited: Waited) -> list[Remedy]:
    seconds: dict[Remedy, float] = {"slots": waited.for_slot, "prefill_wait": waited.behind_prefill}
    largest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return [remedy for remedy in largest_first if seconds[remedy] >= waited.queued / 4] or largest_first


def _decoding(group: Group, evidence: list[str]) -> Bound:
    if group.tpot.n:
        unit = "chunk" if group.tpot_from_chunks > group.tpot.n / 2 else "token"
        evidence.append(
            f"A {unit} takes {duration(group.tpot.p50)} at p50 and {duration(group.tpot.p95)} at p95."
        )
    stalled_share = group.stall_seconds / (group.seconds[names.DECODE] or float("inf"))
    if stalled_share >= 0.3:
        evidence.append(f"{percent(min(stalled_share, 1))} of decode is {counted(group.stalls, 'stall')}.")
        if group.waited and group.waited.stalled_by_calls < group.waited.stalled_unexplained:
            evidence.append("No visible call's prefill explains most of them.")
            return Bound("stalls", evidence, ["unseen", "stalls"], "total")
        return Bound("stalls", evidence, ["stalls"], "total")
    return Bound(names.DECODE, evidence, ["decode"], "total")


def _slo_evidence(group: Group) -> list[str]:
    slo = group.slo.get("all")
    return (
        [f"{percent(slo.share)} of {counted(slo.judged, 'call')} met the SLO."] if slo and slo.judged else []
    )


def _prompt_evidence(group: Group) -> list[str]:
    if group.input_tokens_p50 is None:
        return []
    cache = (
        "" if group.cache_hit_rate is None else f", and the cache hit rate is {percent(group.cache_hit_rate)}"
    )
    return [f"The median prompt has {group.input_tokens_p50:,.0f} tokens{cache}."]


def _split_evidence(group: Group) -> list[str]:
    """Said whenever the line between queue and prefill is not the server's own."""
    guessed = {"estimated": "estimated", "first_byte": "taken from the first byte", "unknown": "unknown"}
    parts = [
        f"{how} for {percent(group.split[key])}" for key, how in guessed.items() if group.split[key] >= 0.1
    ]
    return [f"The split is {listed(parts)} of the calls."] if parts else []
