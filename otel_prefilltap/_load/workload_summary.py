"""What a workload will ask of a server, in figures and in words."""

from collections import Counter

import msgspec
import numpy as np

from .._text import counted, duration, inert, listed, shorten
from .workload import Workload

_MOST_TENANTS = 100


class Lengths(msgspec.Struct):
    p50: int
    p95: int
    max: int
    total: int

    def __str__(self) -> str:
        return f"{self.p50:,} at p50, {self.p95:,} at p95, {self.max:,} at most, {self.total:,} in all"


class Summary(msgspec.Struct, kw_only=True):
    calls: int
    seconds: float
    rate: float | None  # calls a second
    busiest_second: int  # the most calls in any one second
    input_tokens: Lengths
    output_tokens: Lengths
    tenant_count: int
    tenants: dict[str, int]  # the calls of the busiest
    notes: list[str]

    def describe(self) -> str:
        minutes = self.seconds / 60
        length = f"{minutes / 60:,.1f} h" if minutes > 120 else f"{minutes:.0f} min"
        pace = " at once"
        if self.rate:
            pace = (
                f" over {length if minutes > 10 else duration(self.seconds)}, "
                f"{self.rate:,.{2 if self.rate > 0.1 else 4}f} a second on average "
                f"and {self.busiest_second:,} in the busiest second"
            )
        lines = [
            f"Workload: {counted(self.calls, 'call')}{pace}",
            f"  Input tokens:  {self.input_tokens}",
            f"  Output tokens: {self.output_tokens}",
        ]
        if self.tenants:
            names = [f"{shorten(inert(name), 30)} ({calls:,})" for name, calls in self.tenants.items()]
            names += [""] * (self.tenant_count - len(names))
            lines.append(f"  Tenants:       {listed(names)}")
        return "\n".join(lines)


def summarise(workload: Workload) -> Summary:
    arrivals = workload.arrivals
    times = np.array([arrival.at for arrival in arrivals])
    tenants = Counter(arrival.tenant for arrival in arrivals if arrival.tenant)
    return Summary(
        calls=len(arrivals),
        seconds=workload.seconds,
        rate=(len(arrivals) - 1) / workload.seconds if workload.seconds else None,
        busiest_second=int(np.max(np.searchsorted(times, times + 1 - 1e-7) - np.arange(len(times)))),
        input_tokens=_lengths([arrival.input_tokens for arrival in arrivals]),
        output_tokens=_lengths([arrival.output_tokens for arrival in arrivals]),
        tenant_count=len(tenants),
        tenants=dict(tenants.most_common(_MOST_TENANTS)),
        notes=workload.notes,
    )


def _lengths(counts: list[int]) -> Lengths:
    p50, p95, most = np.quantile(counts, [0.5, 0.95, 1], method="inverted_cdf").tolist()
    return Lengths(p50, p95, most, sum(counts))
