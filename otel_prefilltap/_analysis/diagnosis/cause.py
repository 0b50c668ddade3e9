"""A cause that was found, before it becomes a finding with advice."""

from dataclasses import dataclass, field

from .advice import Remedy


@dataclass(kw_only=True)
class Cause:
    kind: str
    about: list[str]  # the cause itself, then whom it slows
    headline: str
    evidence: str
    remedies: list[Remedy]
    engine_id: int  # whose settings the advice names
    slowed_calls: int
    group_ids: set[int] = field(default_factory=set)  # the groups whose slowness it explains
    rows: list[int] = field(default_factory=list)  # calls to look at
    tenant_id: int | None = None  # of a noisy tenant
