"""The few thousand points that the HTML page draws, however many calls there are."""

from .result import SHARES, Charts, Group, worst_positions
from .store import Store

_GROUPS_DRAWN_APART = 7
_SLOWEST_CALLS, _SAMPLE_CALLS, _TIMELINE_STEPS = 24, 3000, 120
_SLOWNESS = "coalesce(wait, total) DESC, span_id"
_DRAWN_GROUP = "if(list_contains($groups, group_id), group_id, NULL) AS group_id"


def extract_charts(store: Store, groups: list[Group]) -> Charts:
    drawn = worst_positions(groups, _GROUPS_DRAWN_APART)
    extent = store.rows(
        "SELECT min(start_us) AS first_us, max(start_us) AS last_us, "
        "count(input_tokens) FILTER (ttft IS NOT NULL) >= count(ttft) / 2 AS has_tokens FROM calls"
    )[0]
    size = "input_tokens" if extent["has_tokens"] else "request_bytes"
    steps = min(max(store.distinct // 5, 20), _TIMELINE_STEPS)
    step_us = max((extent["last_us"] - extent["first_us"]) // steps + 1, 1000)
    return Charts(
        slowest=store.rows(
            f"SELECT group_id, trace_id, outcome, source, {', '.join(SHARES)} FROM calls "
            f"QUALIFY row_number() OVER (PARTITION BY group_id ORDER BY {_SLOWNESS}) "
            "<= least(greatest(count(*) OVER (PARTITION BY group_id) // 8, 3), $per_group) "
            f"ORDER BY {_SLOWNESS} LIMIT {_SLOWEST_CALLS}",
            per_group=_SLOWEST_CALLS // min(len(groups), 3),
        ),
        sample=store.rows(
            f"SELECT {_DRAWN_GROUP}, {size} AS size, ttft FROM calls WHERE ttft > 0 AND {size} > 0 "
            f"ORDER BY hash(trace_id, span_id) LIMIT {_SAMPLE_CALLS}",
            groups=drawn,
        ),
        sample_unit="tokens" if extent["has_tokens"] else "bytes of request",
        timeline=store.rows(
            f"SELECT {_DRAWN_GROUP}, start_us - (start_us - $first_us) % $step_us AS step_us, "
            "count(*) AS calls, count(*) FILTER (failed OR gave_up) AS failed, "
            "quantile_cont(wait, 0.95) AS p95 FROM calls GROUP BY 1, 2 ORDER BY 2",
            groups=drawn,
            first_us=extent["first_us"],
            step_us=step_us,
        ),
        step_seconds=step_us / 1e6,
        groups=drawn,
    )
