"""What is asked of a report, and what it answers. Times are in seconds, and None is not known."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from .. import _names as names
from .._text import inert, listed, shorten

UNREAD = "unread"  # the part of a stream that the app spent not reading it
WAIT_PHASES = (names.POOL_WAIT, names.NETWORK, names.QUEUE, names.PREFILL, names.UNSPLIT)
SHARES = (*WAIT_PHASES, names.DECODE, UNREAD)
DIMENSIONS = ("tenant", "model", "server", "service", "prompt_length")


@dataclass(frozen=True, kw_only=True)
class Options:
    by: tuple[str, ...] = ("tenant",)
    ttft_slo: float | None = None
    tpot_slo: float | None = None
    slo_share: float = 0.95  # of a group's calls, for it to count as meeting the SLO
    service: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    charts: bool = False  # also gather what the HTML page draws


def name_of(value: str | None, dimension: str = "tenant") -> str:
    """A tenant, model or other name as it is written in a sentence or a table."""
    return shorten(inert(value), 60) if value else f"(no {dimension.replace('_', ' ')})"


class Spread(msgspec.Struct):
    p50: float | None
    p95: float | None
    p99: float | None
    n: int


class Attainment(msgspec.Struct):
    met: int
    judged: int
    share: float | None


class Waited(msgspec.Struct):
    """Time queued, by what the calls that occupied the server were doing; and time stalled."""

    behind_prefill: float = 0.0
    for_slot: float = 0.0
    behind_unsplit: float = 0.0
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
    key: dict[str, str | None]
    requests: int
    errors: int
    cancelled: int
    gave_up: int  # timed out or cancelled before the first token; also among the two above
    unanswered: int  # failed or gave up
    top_error: str | None
    ttft: Spread
    wait: Spread  # TTFT, with the time that each call waited before it gave up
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
    slo: dict[str, Attainment]  # by "ttft", "tpot" and "all", for the targets that were given
    slowest_server: str | None
    engine: str | None
    trace_ids: dict[str, list[str]]  # of the longest "wait", the longest "total", and "failed" calls
    waited: Waited | None = None
    bound_by: str = ""
    diagnosis: str = ""

    @property
    def name(self) -> str:
        return " / ".join(name_of(value, dimension) for dimension, value in self.key.items()) or "all calls"

    def misses(self, target: str, slo_share: float) -> bool | None:
        """Whether too few calls met this target; None if it was not given or no call could be judged."""
        share = self.slo[target].share if target in self.slo else None
        return None if share is None else share < slo_share - 1e-12


class Blame(msgspec.Struct):
    victim: str | None
    cause: str | None
    seconds: float = 0.0
    queued: float = 0.0
    stalled: float = 0.0
    servers: dict[str, float] = msgspec.field(default_factory=dict)


class Remainder(msgspec.Struct):
    victim: str | None
    seconds: float


class Finding(msgspec.Struct, kw_only=True):
    kind: str
    about: list[str]
    headline: str
    evidence: str
    changes: list[str] = []
    trace_ids: list[str] = []

    def __str__(self) -> str:
        return " ".join([self.headline, self.evidence, *self.changes])


class Charts(msgspec.Struct):
    """A bounded extract of the calls. A `group_id` is a position in `Report.groups`."""

    slowest: list[dict[str, Any]]
    sample: list[dict[str, Any]]
    sample_unit: str
    timeline: list[dict[str, Any]]
    step_seconds: float
    groups: list[int]  # those drawn apart; the calls of the rest have no `group_id`


class Report(msgspec.Struct, kw_only=True):
    requests: int
    diagnosis: str
    findings: list[Finding]
    warnings: list[str]
    notes: list[str]
    source: str
    start: datetime
    end: datetime
    complete: bool
    seen_share: float | None
    skipped_lines: int
    skipped_spans: int
    duplicates: int
    options: Options
    overall: Group
    groups: list[Group]
    blame: list[Blame]
    blame_other_causes: list[Remainder]
    unexplained: list[Remainder]
    blame_withheld: dict[str, str]  # the reason, by server
    charts: Charts | None = None

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        plain: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(self, charts=None))
        del plain["charts"], plain["options"]["charts"], plain["overall"]["key"]
        plain["groups"] = [{**group.pop("key"), **group} for group in plain["groups"]]
        return plain

    def slo_failure(self) -> str | None:
        """Why the SLO is not met, or cannot be confirmed. None if every group meets it."""
        if not self.complete:
            return "The SLO cannot be confirmed, because the traces are cut off."
        if not self.overall.slo["all"].judged:
            return "The SLO cannot be confirmed, because no call has the figures that it is about."
        share = self.options.slo_share
        missed = [
            f"{group.name} ({group.slo['all'].met:,} of {group.slo['all'].judged:,})"
            for group in self.groups
            if group.misses("all", share)
        ]
        return f"Under {share * 100:g}% of calls met the SLO for {listed(missed)}." if missed else None

    def worst_groups(self, most: int) -> list[Group]:
        """Those that miss the SLO and waited longest for first tokens, in the report's own order."""
        return [self.groups[position] for position in worst_positions(self.groups, most)]


def worst_positions(groups: list[Group], most: int) -> list[int]:
    def badness(position: int) -> tuple[bool, float]:
        group = groups[position]
        return group.bound_by != "within_slo", sum(group.seconds[phase] for phase in WAIT_PHASES)

    return sorted(sorted(range(len(groups)), key=badness, reverse=True)[:most])
