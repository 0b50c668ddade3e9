"""What is asked of a report. Times are in seconds."""

from dataclasses import dataclass, field
from datetime import datetime

from .slo import USUAL_SHARE, Slo


@dataclass(frozen=True, kw_only=True)
class Options:
    by: tuple[str, ...] = ("tenant",)  # they become SQL, so the command takes only the keys that it lists
    ttft_slo: float | None = None
    tpot_slo: float | None = None
    total_slo: float | None = None
    tenant_slos: dict[str, Slo] = field(default_factory=dict)  # a tenant's own targets replace the above
    slo_share: float = USUAL_SHARE  # of a group's calls, for it to count as meeting the SLO
    service: str | None = None
    tenant: str | None = None  # count only this tenant's calls; the others' still occupy the servers
    hosted: tuple[str, ...] = ()  # hosts that lead to a hosted API, such as a company's gateway
    since: datetime | None = None
    until: datetime | None = None

    def slo_for(self, tenant: str | None) -> Slo:
        own = self.tenant_slos.get(tenant or "", Slo())
        return Slo(own.ttft or self.ttft_slo, own.tpot or self.tpot_slo, own.total or self.total_slo)

    @property
    def slo_targets(self) -> list[str]:
        """Which of "ttft", "tpot" and "total" any tenant has a target for."""
        slos = [self.slo_for(tenant) for tenant in (None, *self.tenant_slos)]
        return [name for name in Slo.__struct_fields__ if any(name in slo.targets for slo in slos)]
