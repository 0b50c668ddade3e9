"""Calls that the app itself kept waiting, because its event loop was blocked or a thread held the GIL."""

from ..._text import counted, duration, percent
from ..blame.slow_calls import NEVER_NOTICED_SECONDS
from ..options import Options
from ..statistics.groups import Group, name_of
from ..store import Store
from .cause import Cause

_MIN_CALLS = 3
_SHARE_OF_WAIT, _SHARE_OF_TOTAL = 1 / 3, 0.25  # that the lag must take, for it to have made a call slow

_LAGGED = f"""
    WITH marked AS (
        SELECT *, lag_before_first_token > {_SHARE_OF_WAIT} * app_ttft AS before,
            client_lag > {_SHARE_OF_TOTAL} * total AS overall,
            coalesce((before AND NOT ttft_met) OR (overall AND NOT total_met), false) AS missed,
            missed OR coalesce((before OR overall) AND client_lag > {NEVER_NOTICED_SECONDS}, false) AS lagged
        FROM judged)
    SELECT service, count(*) AS calls, count(*) FILTER (lagged) AS lagged_calls,
        median(client_lag) FILTER (lagged) AS lag,
        histogram(group_id) FILTER (if($has_slo, missed, lagged)) AS by_group,
        max_by(row, client_lag, 3) AS rows, mode(engine_id) AS engine_id
    FROM marked GROUP BY service HAVING lagged_calls >= {_MIN_CALLS} ORDER BY service"""


def lag_causes(store: Store, overall: Group, groups: list[Group], options: Options) -> list[Cause]:
    causes: list[Cause] = []
    if not overall.client_lag_seconds:
        return causes
    for row in store.rows(_LAGGED, has_slo=bool(options.slo_targets)):
        by_group = row["by_group"] or {}
        slowed = {key for key, count in by_group.items() if _explains(count, groups[key], options)}
        is_common = row["lagged_calls"] > (1 - options.slo_share) * row["calls"]
        if not is_common and not any(by_group[key] >= _MIN_CALLS for key in slowed):
            continue
        service = name_of(row["service"], "service name")
        causes.append(
            Cause(
                kind="client_lag",
                about=[service, *(groups[key].name for key in sorted(slowed))],
                headline=f"The app delays its own calls: {service} is late to send and to read them.",
                evidence=f"{counted(row['lagged_calls'], 'call')} "
                f"({percent(row['lagged_calls'] / row['calls'])}) "
                f"typically had their first token or their end {duration(row['lag'])} late, because the "
                "process could not run. That time is not the server's.",
                remedies=["event_loop"],
                engine_id=row["engine_id"],
                slowed_calls=row["lagged_calls"],
                group_ids=slowed,
                rows=row["rows"],
            )
        )
    return causes


def _explains(lagged_calls: int, group: Group, options: Options) -> bool:
    """With an SLO, whether they are a good part of the misses of a group that misses it."""
    if "all" not in group.slo:
        return lagged_calls > (1 - options.slo_share) * group.requests
    missed = group.slo["all"].judged - group.slo["all"].met
    return bool(group.misses("all", options.slo_share)) and lagged_calls >= _SHARE_OF_WAIT * missed
