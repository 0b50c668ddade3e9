"""What a report answers. Times are in seconds, and None is not known."""

from datetime import datetime

import msgspec

from .._types import Json
from .groups import Group
from .options import Options


class Delay(msgspec.Struct):
    victim: str | None
    seconds: float


class Blame(Delay):
    cause: str | None
    queued: float
    stalled: float


class Finding(msgspec.Struct, kw_only=True):
    kind: str
    about: list[str]
    headline: str
    evidence: str
    changes: list[str] = []
    predictions: list[Json] = []  # for each of `changes` that was predicted, as `whatif` gives it
    trace_ids: list[str] = []
    seconds: float = 0.0  # the slow calls' time that it accounts for
    since: datetime | None = None  # if the trouble began within the traces
    until: datetime | None = None
    reason: str | None = None  # of a cache miss, which also has its figures in `cache`
    cache: dict[str, float] | None = None

    def __str__(self) -> str:
        return " ".join([self.headline, self.evidence, *self.changes])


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
    blame_other_causes: list[Delay]
    unexplained: list[Delay]
    blame_withheld: dict[str, str]  # the reason, by server

    def to_dict(self) -> Json:
        """What `--json` prints."""
        plain: Json = msgspec.to_builtins(self)
        del plain["overall"]["key"]
        plain["groups"] = [{**group.pop("key"), **group} for group in plain["groups"]]
        return plain
