"""The figures of a group of calls. Times are in seconds, and None is not known."""

import msgspec

from .. import _names as names
from .._text import name_of
from .slo import Attainment, is_missed

EXAMPLES = 3  # how many traces, shares, changes or notes of one kind are listed
UNREAD = "unread"  # the part of a stream that the app spent not reading it
WAIT_PHASES = (names.POOL_WAIT, names.NETWORK, names.QUEUE, names.PREFILL, names.UNSPLIT)
SHARES = (*WAIT_PHASES, names.DECODE, UNREAD)


class Spread(msgspec.Struct):
    p50: float | None
    p95: float | None
    p99: float | None
    n: int


class AppView(msgspec.Struct):
    """Calls as the app made them: an SDK's retries are one call, and the times include the client's lag."""

    calls: int
    errors: int
    ttft: Spread
    total: Spread


class Group(msgspec.Struct, kw_only=True):
    """Counts and times are of HTTP attempts, less the client's lag. `app` and `slo` are as the app saw it."""

    key: dict[str, str | None]
    requests: int
    errors: int
    cancelled: int
    gave_up: int  # timed out or cancelled before the first token; also among the two above
    unanswered: int  # failed or gave up
    top_error: str | None
    engine: str | None  # the commonest, where the replies show it
    ttft: Spread
    wait: Spread  # TTFT, with the time that each call waited before it gave up, or has waited so far
    tpot: Spread
    tpot_from_chunks: int
    total: Spread
    likely: dict[str, tuple[float, float] | None]  # where chance alone could have put a percentile
    output_tokens: int | None
    output_tokens_per_second: float | None
    calls_with_tokens: int
    input_tokens_p50: float | None
    cache_hit_rate: float | None
    stalls: int
    stall_seconds: float
    buffered: int
    seconds: dict[str, float]
    share: dict[str, float]
    bottleneck: str
    tail_share: dict[str, float] | None
    split: dict[str, float]
    slo: dict[str, Attainment]  # by "ttft", "tpot", "total" and "all", for the targets that were given
    trace_ids: dict[str, list[str]]  # of the longest "wait", the longest "total", and "failed" calls
    bound_by: str = ""
    diagnosis: str = ""
    # These have defaults since reports that earlier releases saved lack them.
    running: int = 0  # among `requests`
    retried: int = 0  # attempts that the SDK followed with another
    client_lag_seconds: float = 0.0  # in no phase, so in neither `seconds` nor `share`
    app: AppView | None = None
    per_trace: Spread | None = None  # time with any call under way, if some traces have several calls
    calls_by_phase: dict[str, int] = {}  # how many calls each of `seconds` is the sum of

    @property
    def name(self) -> str:
        return " / ".join(name_of(value, dimension) for dimension, value in self.key.items()) or "all calls"

    def misses(self, target: str, slo_share: float) -> bool | None:
        """Whether too few calls met this target; None if it was not given or no call could be judged."""
        slo = self.slo.get(target)
        return bool(is_missed(slo.met, slo.judged, slo_share)) if slo and slo.judged else None
