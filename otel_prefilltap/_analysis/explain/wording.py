"""Two sentences about a call: why it was slow, and what is usual for it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ... import _names as names
from ..._text import capitalised, counted, duration, name_of
from ..causes import CAUSES, error_name
from ..engines.table import CLEARLY_MORE
from ..groups import UNREAD, WAIT_PHASES
from ..prompt_cache import REASONS
from .result import Explanation

_NOTABLE_SHARE = 0.1  # of a call's time; a smaller part is not why it was slow
_MIN_USUAL_CALLS = 5  # the median of fewer is mostly the slow call itself
_CAUSE_OF_PHASE = {names.POOL_WAIT: "pool", names.UNSPLIT: "unknown"}  # the others have a cause's name


class Obstacle(NamedTuple):
    """A call in the way, and the delay that it caused before and after the first token."""

    row: int
    tenant: str | None
    input_tokens: int
    before: float
    after: float

    @property
    def seconds(self) -> float:
        return self.before + self.after


def why_slow(call: Explanation, obstacles: Sequence[Obstacle], withheld: str | None) -> str:
    """Names the largest part of the wait for a first token, then whatever was notable after it."""
    # With no first token, the user waited for all of the call.
    awaited = WAIT_PHASES if call.ttft is not None else (*WAIT_PHASES, names.DECODE)
    lag = call.phases.get(names.LAG, 0) if call.ttft is None else call.lag_before_first_token
    parts = {it: call.phases.get(it, 0) for it in awaited} | {"retries": call.retry_elapsed, names.LAG: lag}
    main = max(parts, key=parts.__getitem__)
    wait = max(sum(parts.values()), call.retry_elapsed + lag + (call.ttft or 0))

    def behind(seconds: float, part: str) -> str:
        if withheld:
            return f" (the calls in its way are not named, because {withheld})"
        return _behind(call, seconds, [(it, delay) for it in obstacles if (delay := getattr(it, part))])

    if call.stall_seconds >= _NOTABLE_SHARE * call.total > 0:
        later = f"its stream stalled for {duration(call.stall_seconds)}{behind(call.stall_seconds, 'after')}"
    else:
        later = _slow_stream(call)
    if call.ttft is not None and call.outcome not in (names.OK, names.RUNNING):
        later += f"{' and ' * bool(later)}it {_ending(call)}"

    text = _opening(call, wait)
    was_late = _is_unusual(wait, call.usual.wait)
    if wait and (was_late or wait >= _NOTABLE_SHARE * call.total or not later):
        text += f", {duration(parts[main])} of it {CAUSES[_CAUSE_OF_PHASE.get(main, main)].where}"
        if main == names.QUEUE or (main == names.UNSPLIT and any(obstacle.before for obstacle in obstacles)):
            text += behind(parts[main], "before")
        elif main == names.PREFILL and call.input_tokens:
            text += f", for its own prompt of {counted(call.input_tokens, 'token')}"
    if later:
        text += f"; then {later}"
    elif call.outcome == names.OK and call.usual.calls >= _MIN_USUAL_CALLS and not was_late:
        text = f"It was no slower than usual: {text}"
    if call.miss_reason:
        text += (
            f". The prompt cache missed {call.missed_tokens:,} tokens: {REASONS[call.miss_reason].because}"
        )
    if 2 * call.hidden_reasoning > wait:
        text += ". Most of the wait was reasoning that is not shown"
    return f"{capitalised(text)}."


def what_is_usual(call: Explanation) -> str:
    usual = call.usual
    whose = f" of {name_of(call.tenant)}" if call.tenant else ""
    if usual.calls < _MIN_USUAL_CALLS:
        return f"Too few similar calls{whose} succeeded to say what is usual."
    tenant = name_of(call.tenant) if call.tenant else "calls with no tenant,"
    prompt = f", for a prompt of {usual.input_tokens:,.0f} tokens" if usual.input_tokens else ""
    pace = f" and each later token {duration(usual.tpot)}" if usual.tpot and call.streamed else ""
    awaited = "a first token" if call.streamed else "a reply"
    return (
        f"For {tenant} {awaited} usually takes {duration(usual.wait)} "
        f"(p95 {duration(usual.wait_p95)}, of {counted(usual.calls, 'call')}){pace}{prompt}."
    )


def _opening(call: Explanation, wait: float) -> str:
    if call.ttft is not None:
        return f"its first token took {duration(wait)}"
    if call.outcome == names.RUNNING:
        return f"it had waited {duration(wait)} when last seen"
    if call.outcome == names.OK:
        return f"its reply{'' if call.streamed else ', which was not streamed,'} took {duration(wait)}"
    return f"it {_ending(call)} after {duration(wait)}"


def _ending(call: Explanation) -> str:
    if call.outcome == names.CANCELLED:
        return "was cancelled"
    return (
        f"failed with {error_name(call.error_type)}"
        if call.error_type
        else f"ended as {name_of(call.outcome)}"
    )


def _behind(call: Explanation, seconds: float, delays: list[tuple[Obstacle, float]]) -> str:
    """A tenant is named only if its calls account for most of the time."""
    by_tenant: dict[str | None, float] = defaultdict(float)
    for obstacle, delay in delays:
        by_tenant[obstacle.tenant] += delay
    if sum(by_tenant.values()) < seconds / 2:
        return ", most of which no traced call explains"
    tenant = max(by_tenant, key=by_tenant.__getitem__)
    if by_tenant[tenant] < seconds / 2:
        return f", behind {counted(len(delays), 'call')} of {counted(len(by_tenant), 'tenant')}"
    sizes = [obstacle.input_tokens for obstacle, _ in delays if obstacle.tenant == tenant]
    prompts = "a prompt of" if len(sizes) == 1 else "prompts of up to"
    whose = f" of {name_of(tenant)}" if tenant or call.tenant else ""
    return (
        f", mostly behind {counted(len(sizes), 'other call' if tenant == call.tenant else 'call')}"
        f"{whose}{f' with {prompts} {max(sizes):,} tokens' if max(sizes) else ''}"
    )


def _slow_stream(call: Explanation) -> str:
    in_app = call.phases.get(UNREAD, 0) + call.phases.get(names.LAG, 0) - call.lag_before_first_token
    decode = call.phases.get(names.DECODE, 0)
    if call.ttft is not None and in_app >= _NOTABLE_SHARE * call.total > 0:
        return f"the app spent {duration(in_app)} not reading the stream"
    if decode >= _NOTABLE_SHARE * call.total:
        if _is_unusual(call.tpot, call.usual.tpot):
            return f"each token took {duration(call.tpot)}"
        if _is_unusual(call.output_tokens, call.usual.output_tokens):
            return f"its long reply of {call.output_tokens:,} tokens took {duration(decode)}"
    return ""


def _is_unusual(value: float | None, median: float | None) -> bool:
    return bool(value and median and value >= CLEARLY_MORE * median)
