"""What a workload will ask of a server, in figures and in words."""

from collections import Counter

import numpy as np

from ..._engine.arrays import Array
from ..._text import counted, escape_controls, length_of_time, listed, shorten
from ..._types import Json
from .arrivals import Workload

_MAX_TENANTS = 100


def summarise(workload: Workload) -> tuple[Json, list[str]]:
    """For `--json`, and as lines of text."""
    calls = workload.calls
    seconds = float(calls.at[-1])
    tenants = Counter(filter(None, calls.tenant))
    rate = (len(calls) - 1) / seconds if seconds else None
    busiest = int(np.max(np.searchsorted(calls.at, calls.at + 1 - 1e-7) - np.arange(len(calls))))
    summary = {
        "calls": len(calls),
        "seconds": seconds,
        "rate": rate,
        "busiest_second": busiest,
        "input_tokens": (inputs := _lengths(calls.input_tokens)),
        "output_tokens": (outputs := _lengths(calls.output_tokens)),
        "tenant_count": len(tenants),
        "tenants": dict(tenants.most_common(_MAX_TENANTS)),
        "notes": workload.notes,
    }
    length = length_of_time(seconds)
    pace = (
        f"over {length}, {rate:.3g} a second on average and {busiest:,} in the busiest second" if rate else ""
    )
    spread = "{p50:,} at p50, {p95:,} at p95, {max:,} at most, {total:,} in all"
    lines = [
        f"Workload: {counted(len(calls), 'call')} {pace or 'at once'}",
        f"  Input tokens:  {spread.format_map(inputs)}",
        f"  Output tokens: {spread.format_map(outputs)}",
    ]
    if tenants:
        names = (f"{shorten(escape_controls(name), 30)} ({count:,})" for name, count in tenants.most_common())
        lines.append(f"  Tenants:       {listed(names)}")
    return summary, lines


def _lengths(counts: Array) -> dict[str, int]:
    p50, p95 = np.percentile(counts, [50, 95]).tolist()
    return {"p50": round(p50), "p95": round(p95), "max": int(counts.max()), "total": int(counts.sum())}
