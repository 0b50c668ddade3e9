"""What `explain` says of a call. Times are in seconds, and None is not known."""

import msgspec


class TimedCall(msgspec.Struct, kw_only=True):
    """One attempt, with what it takes to draw it on a time axis."""

    tenant: str | None
    trace_id: str
    span_id: str
    start: float  # since 1970
    model: str | None
    server: str | None
    replica: str | None
    outcome: str
    error_type: str | None
    source: str
    streamed: bool
    gave_up: bool
    input_tokens: int | None
    output_tokens: int | None
    missed_tokens: int  # that should have come from the prefix cache
    miss_reason: str | None
    hidden_reasoning: float  # an estimate, of the wait for the first token
    ttft: float | None
    tpot: float | None
    total: float
    phases: dict[str, float]  # those that are known, and the client's lag; they add up to `total`
    lag_before_send: float
    lag_before_first_token: float
    retry_elapsed: float  # since the start of the first attempt
    stall_seconds: float
    stalls: list[tuple[float, float]]  # when each began, from `start`, and how long it was

    @property
    def end(self) -> float:
        return self.start + self.total


class CallInTheWay(TimedCall, kw_only=True):
    seconds: float  # by which it delayed the call that is being explained
    stalled: float  # the part of those that came after that call's first token


class Usual(msgspec.Struct):
    """Of the calls of the same tenant, model and kind that succeeded. Medians, but for the p95."""

    calls: int = 0
    wait: float | None = None  # for the first token, or for a reply that is not streamed
    wait_p95: float | None = None
    tpot: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None


class Explanation(TimedCall, kw_only=True):
    delayed_by: list[CallInTheWay] = []  # largest first
    other_calls: int  # that were in its way, and are not listed
    other_seconds: float
    unexplained: float  # time queued or stalled that no traced call accounts for
    usual: Usual
    sentences: tuple[str, ...] = ()  # why it was slow, and what is usual
    waited_for: bool = False  # by the user; not if it ran beside a longer call of the same trace
