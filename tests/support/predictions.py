"""Hold an answer of `whatif` against a recording of the real rerun."""

from collections import defaultdict

import numpy as np

from tests.support import recordings


def measured(calls):
    """For each call of a recording: its tenant, its TTFT with any wait at a limit, and its time per token."""
    for call in calls:
        first, last = recordings.first_token_at(call), call["chunks"][-1][0]
        yield (
            call["tenant"],
            first + call.get("held", 0),
            (last - first) / (call["truth"]["output_tokens"] - 1),
        )


def percentiles(answer, calls):
    """Each tenant's, as measured: its group in the answer, the figure, the percentile and the seconds."""
    by_tenant, groups = defaultdict(list), {group["tenant"]: group for group in answer["groups"]}
    for tenant, *times in calls:
        by_tenant[tenant].append(times)
    return [
        (groups[tenant], name, f"p{percentile}", np.percentile(values, percentile))
        for tenant, times in by_tenant.items()
        for name, values in zip(("ttft", "tpot"), zip(*times, strict=True), strict=True)
        for percentile in (50, 95)
    ]


def error(answer, calls):
    figures = percentiles(answer, calls)
    return np.mean([abs(group["predicted"][name][at] / true - 1) for group, name, at, true in figures])
