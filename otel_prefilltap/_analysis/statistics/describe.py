"""Counts, percentiles and shares for each group of calls."""

from functools import partial
from typing import Any

import msgspec

from ... import _names as names
from ..._types import Fields
from ..groups import EXAMPLES, SHARES, WAIT_PHASES, Group
from ..store import Store

LIKELY_ERRORS = 1.4  # standard errors on each side; saved reports hold ranges of this width

# The first that holds is a call's. Both scales go up fourfold. Bytes stand in where the server gave no count.
_PROMPT_LENGTHS = {
    "input_tokens < 256": "under 256 tokens",
    "input_tokens < 1024": "256-1k tokens",
    "input_tokens < 4096": "1k-4k tokens",
    "input_tokens < 16384": "4k-16k tokens",
    "input_tokens < 65536": "16k-64k tokens",
    "input_tokens >= 65536": "over 64k tokens",
    "request_bytes < 1024": "under 1 kB",
    "request_bytes < 4096": "1-4 kB",
    "request_bytes < 16384": "4-16 kB",
    "request_bytes < 65536": "16-64 kB",
    "request_bytes < 262144": "64-256 kB",
    "request_bytes >= 262144": "over 256 kB",
}
_KEYED = f"""
    SELECT *, list_position([{", ".join(_PROMPT_LENGTHS)}], true) AS length_rank,
        {list(_PROMPT_LENGTHS.values())}[length_rank] AS prompt_length,
        strftime(make_timestamp(start_us), '%Y-%m-%d %H:00') AS hour,
        strftime(make_timestamp(start_us), '%Y-%m-%d') AS day
    FROM served WHERE counted"""

# `likely` gives the values at the ranks between which a percentile of all such calls is likely to lie,
# whatever their distribution. Two such ranges fail to overlap by chance about one time in twenty.
_MACROS = f"""
    CREATE MACRO ranked(sorted, q, errors) AS
        sorted[least(greatest(round(len(sorted) * q + 0.5 + errors * sqrt(len(sorted) * q * (1 - q))), 1),
                     len(sorted))::BIGINT];
    CREATE MACRO likely(sorted, q) AS
        if(len(sorted) > 0, [ranked(sorted, q, -{LIKELY_ERRORS}), ranked(sorted, q, {LIKELY_ERRORS})], NULL);
    CREATE MACRO ordered(value) AS list_sort(list(value) FILTER (value IS NOT NULL));
    CREATE MACRO percentiles(value) AS quantile_cont(value, [0.5, 0.95, 0.99]);
    CREATE MACRO spread(value) AS {{'p50': percentiles(value)[1], 'p95': percentiles(value)[2],
        'p99': percentiles(value)[3], 'n': count(value)}};
    CREATE MACRO attainment(met) AS {{'met': count(*) FILTER (met), 'judged': count(met),
        'share': avg(met::INT)}}"""


def _each(aggregate: str, columns: tuple[str, ...]) -> str:
    return "{" + ", ".join(f"'{column}': {aggregate.format(column)}" for column in columns) + "}"


def _examples(value: str) -> str:
    return f"max_by(trace_id, {value}, {EXAMPLES})"


# A call that has a phase of no length, as when nothing was in its way, is one that was answered.
_COUNT_WITH_PHASE = "count(*) FILTER ({} > 0 OR NOT (failed OR running OR gave_up))"

_GROUPS = f"""
    WITH grouped AS NOT MATERIALIZED (
        SELECT *, if($overall, 0, group_id) AS id,
            if(outcome = '{names.OK}' AND NOT deferred, total, NULL) AS completed_in
        FROM judged),
    figures AS (
        SELECT id, any_value(key) AS key, count(*) AS requests, count(*) FILTER (failed) AS errors,
            count(*) FILTER (outcome = '{names.CANCELLED}') AS cancelled,
            count(*) FILTER (gave_up) AS gave_up, count(*) FILTER (failed OR gave_up) AS unanswered,
            count(*) FILTER (running) AS running, count(*) FILTER (retried) AS retried,
            mode(coalesce(error_type, outcome)) FILTER (failed) AS top_error, mode(software) AS engine,
            spread(ttft) AS ttft, spread(wait) AS wait, spread(per_token) AS tpot,
            spread(completed_in) AS total,
            {{'calls': count(*) FILTER (NOT retried), 'errors': count(*) FILTER (failed AND NOT retried),
              'ttft': spread(app_ttft), 'total': spread(app_total)}} AS app,
            {{'wait_p50': likely(ordered(wait), 0.5), 'wait_p95': likely(ordered(wait), 0.95),
              'tpot_p50': likely(ordered(per_token), 0.5), 'tpot_p95': likely(ordered(per_token), 0.95),
              'total_p50': likely(ordered(completed_in), 0.5),
              'total_p95': likely(ordered(completed_in), 0.95)}} AS likely,
            count(*) FILTER (from_chunks) AS tpot_from_chunks,
            sum(output_tokens) AS output_tokens, count(output_tokens) AS calls_with_tokens,
            sum(output_tokens) / nullif($seconds, 0) AS output_tokens_per_second,
            median(input_tokens) AS input_tokens_p50,
            sum(cached_tokens) / nullif(sum(input_tokens) FILTER (cached_tokens IS NOT NULL), 0)
                AS cache_hit_rate,
            sum(stall_count) AS stalls, sum(stall_seconds) AS stall_seconds,
            sum(client_lag) AS client_lag_seconds,
            count(*) FILTER (buffered) AS buffered, {_each("sum({})", SHARES)} AS seconds,
            {_each(_COUNT_WITH_PHASE, SHARES)} AS calls_by_phase,
            histogram(if(source = '{names.FROM_MODEL}', '{names.ESTIMATED}', source)) AS split,
            {{'ttft': attainment(ttft_met), 'tpot': attainment(tpot_met), 'total': attainment(total_met),
              'all': attainment(all_met)}} AS slo,
            {{'wait': {_examples("wait")}, 'total': {_examples("total")},
              'failed': {_examples("if(failed, total, NULL)")}}} AS trace_ids
        FROM grouped GROUP BY id),
    tails AS (
        SELECT id, {_each("sum({})", WAIT_PHASES)} AS tail_share
        FROM grouped JOIN (SELECT id, wait.p95 AS p95 FROM figures) USING (id)
        WHERE wait >= p95 - 1e-9 GROUP BY id),
    -- A call adds to its trace's time only what the calls that began before it have not covered.
    added AS (
        SELECT id, trace_id, start + total AS ended, ended - greatest(start - retry_elapsed,
            max(ended) OVER (PARTITION BY id, trace_id ORDER BY start - retry_elapsed
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)) AS seconds
        FROM grouped WHERE $has_traces AND NOT retried),
    traces AS (
        SELECT id, spread(waited) AS per_trace FROM (
            SELECT id, sum(greatest(seconds, 0)) AS waited, count(*) AS calls
            FROM added GROUP BY id, trace_id)
        GROUP BY id HAVING max(calls) > 1)
    FROM figures LEFT JOIN tails USING (id) LEFT JOIN traces USING (id) ORDER BY id"""


def period_of(store: Store) -> Any:
    """When the first counted call began and the last ended, in seconds since 1970."""
    return store.value("SELECT [min(start), max(start + total)] FROM served WHERE counted")


def describe(store: Store) -> tuple[Group, list[Group]]:
    """All counted calls as one group, and each group in the order of its `group_id`."""

    start, end = period_of(store)
    targets = store.options.slo_targets and [*store.options.slo_targets, "all"]
    has_traces = store.value("SELECT count(DISTINCT hash(trace_id)) < count(*) FROM calls WHERE NOT retried")
    store.db.execute(_MACROS)
    query = partial(store.rows, _GROUPS, has_traces=has_traces, seconds=end - start)
    [overall] = query(overall=True)
    return _group(overall | {"key": {}}, targets), [_group(row, targets) for row in query(overall=False)]


def group_calls(store: Store) -> None:
    """Make the view `judged`: the counted calls, with their group's `key` and `group_id`."""
    keys = ", ".join(store.options.by)
    store.db.execute(
        f"""CREATE TABLE groups AS
        SELECT row, struct_pack({keys}) AS key,
            dense_rank() OVER (ORDER BY {keys.replace("prompt_length", "length_rank")}) - 1 AS group_id
        FROM ({_KEYED});
        CREATE VIEW judged AS FROM served JOIN groups USING (row)"""
    )


def _group(row: Fields, targets: list[str]) -> Group:
    share = _shares(row["seconds"])
    row |= {
        "share": share,
        "bottleneck": max(share, key=share.__getitem__),
        "tail_share": row["tail_share"] and _shares(row["tail_share"]),
        "split": _shares({source: row["split"].get(source, 0) for source in names.SOURCES}),
        "trace_ids": {name: list(dict.fromkeys(ids or ())) for name, ids in row["trace_ids"].items()},
        "slo": {target: row["slo"][target] for target in targets},
    }
    return msgspec.convert(row, Group)


def _shares(amounts: dict[str, float]) -> dict[str, float]:
    whole = sum(amounts.values()) or 1
    return {name: amount / whole for name, amount in amounts.items()}
