"""The figures of a group of calls. Times are in seconds, and None is not known."""

import msgspec

from ... import _names as names
from ..._text import escape_controls, shorten
from .slo import Attainment

UNREAD = "unread"  # the part of a stream that the app spent not reading it
WAIT_PHASES = (names.POOL_WAIT, names.NETWORK, names.QUEUE, names.PREFILL, names.UNSPLIT)
SHARES = (*WAIT_PHASES, names.DECODE, UNREAD)
_MAX_NAME_CHARS = 256  # as long as the library records, so that no two names are cut to the same


def name_of(value: str | None, dimension: str = "tenant") -> str:
    """A tenant, model or other name as it is written in a sentence or a table."""
    if not value:
        return f"(no {dimension.replace('_', ' ')})"
    return shorten(escape_controls(f'"{value}"' if value.isspace() else value), _MAX_NAME_CHARS)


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


class Waited(msgspec.Struct):
    """Time queued, by what the calls that occupied the server were doing; and time stalled."""

    behind_prefill: float = 0.0  # also what a prefill lost by sharing its steps with longer prompts
    for_slot: float = 0.0
    behind_unsplit: float = 0.0  # behind calls of unknown phase, such as those that are not streamed
    queued_unexplained: float = 0.0
    stalled_by_calls: float = 0.0
    stalled_unexplained: float = 0.0

    @property
    def queued(self) -> float:
        return self.queued_behind_calls + self.queued_unexplained

    @property
    def queued_behind_calls(self) -> float:
        return self.behind_prefill + self.for_slot + self.behind_unsplit


class Group(msgspec.Struct, kw_only=True):
    """Counts and times are of HTTP attempts, less the client's lag. `app` and `slo` are as the app saw it."""

    key: dict[str, str | None]
    requests: int
    errors: int
    cancelled: int
    gave_up: int  # timed out or cancelled before the first token; also among the two above
    unanswered: int  # failed or gave up
    top_error: str | None
    ttft: Spread
    wait: Spread  # TTFT, with the time that each call waited before it gave up, or has waited so far
    tpot: Spread
    tpot_from_chunks: int
    total: Spread
    likely: dict[str, tuple[float, float] | None]  # where chance alone could have put a percentile
    output_tokens: int | None
    output_tokens_per_second: float | None
    calls_with_tokens: int
    queue_p50: float
    input_tokens_p50: float | None
    cache_hit_rate: float | None
    stalls: int
    stall_seconds: float
    model_load_seconds: float
    gave_up_seconds: float
    buffered: int
    seconds: dict[str, float]
    share: dict[str, float]
    bottleneck: str
    tail_share: dict[str, float] | None
    split: dict[str, float]
    slo: dict[str, Attainment]  # by "ttft", "tpot", "total" and "all", for the targets that were given
    slowest_server: str | None
    engine: str | None
    trace_ids: dict[str, list[str]]  # of the longest "wait", the longest "total", and "failed" calls
    waited: Waited | None = None
    bound_by: str = ""
    diagnosis: str = ""
    # These have defaults since reports that release 0.1.0 saved lack them.
    running: int = 0  # among `requests`
    retried: int = 0  # attempts that the SDK followed with another
    client_lag_seconds: float = 0.0  # in no phase, so in neither `seconds` nor `share`
    app: AppView | None = None

    @property
    def name(self) -> str:
        return " / ".join(name_of(value, dimension) for dimension, value in self.key.items()) or "all calls"

    def misses(self, target: str, slo_share: float) -> bool | None:
        """Whether too few calls met this target; None if it was not given or no call could be judged."""
        return self.slo[target].misses(slo_share) if target in self.slo else None
