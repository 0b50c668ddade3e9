"""Counts, percentiles and shares for each group of calls."""

from typing import Any

import msgspec

from .result import SHARES, WAIT_PHASES, Group, Options
from .store import Store

SOURCES = ("server", "first_byte", "estimated", "unknown")
_EXAMPLE_TRACES = 3


# `likely` gives the values at the ranks between which a percentile of all such calls is likely to lie,
# whatever their distribution. Two such ranges fail to overlap by chance about one time in twenty.
_MACROS = """
    CREATE MACRO ranked(sorted, q, errors) AS
        sorted[least(greatest(round(len(sorted) * q + 0.5 + errors * sqrt(len(sorted) * q * (1 - q))), 1),
                     len(sorted))::BIGINT];
    CREATE MACRO likely(sorted, q) AS
        if(len(sorted) > 0, [ranked(sorted, q, -1.4), ranked(sorted, q, 1.4)], NULL);
    CREATE MACRO ordered(value) AS list_sort(list(value) FILTER (value IS NOT NULL));
    CREATE MACRO spread(value) AS {'quantiles': quantile_cont(value, [0.5, 0.95, 0.99]), 'n': count(value)}"""


def _sums(columns: tuple[str, ...]) -> str:
    return "{" + ", ".join(f"'{column}': sum({column})" for column in columns) + "}"


def _examples(value: str) -> str:
    return f"max_by(trace_id, {value}, {_EXAMPLE_TRACES})"


# A call that failed or gave up misses every target, or an overload that sheds calls would look better.
# One with nothing to measure, such as a reply that was not streamed, is not judged.
_ATTAINMENT = """{{
    'met': count(*) FILTER (NOT (failed OR gave_up) AND {within}),
    'judged': count(*) FILTER (failed OR gave_up OR ({within}) IS NOT NULL)}}"""
_TTFT_MET, _TPOT_MET = "ttft <= $ttft_slo::DOUBLE", "per_token <= $tpot_slo::DOUBLE"
_BOTH_MET = f"coalesce({_TTFT_MET} AND {_TPOT_MET}, {_TTFT_MET}, {_TPOT_MET})"

_GROUPS = f"""
    WITH grouped AS NOT MATERIALIZED (
        SELECT *, if($overall, 0, group_id) AS id, if(outcome = 'ok', total, NULL) AS completed_in
        FROM calls),
    figures AS (
        SELECT id, count(*) AS requests, count(*) FILTER (failed) AS errors,
            count(*) FILTER (outcome = 'cancelled') AS cancelled, count(*) FILTER (gave_up) AS gave_up,
            count(*) FILTER (failed OR gave_up) AS unanswered,
            mode(coalesce(error_type, outcome)) FILTER (failed) AS top_error,
            spread(ttft) AS ttft, spread(wait) AS wait, spread(per_token) AS tpot,
            spread(completed_in) AS total,
            {{'wait_p50': likely(ordered(wait), 0.5), 'wait_p95': likely(ordered(wait), 0.95),
              'tpot_p50': likely(ordered(per_token), 0.5), 'tpot_p95': likely(ordered(per_token), 0.95),
              'total_p95': likely(ordered(completed_in), 0.95)}} AS likely,
            count(*) FILTER (from_chunks) AS tpot_from_chunks,
            sum(output_tokens) AS output_tokens, count(output_tokens) AS calls_with_tokens,
            median(input_tokens) AS input_tokens_p50, median(queue) AS queue_p50,
            sum(cached_tokens) / nullif(sum(input_tokens) FILTER (cached_tokens IS NOT NULL), 0)
                AS cache_hit_rate,
            sum(stall_count) AS stalls, sum(stall_seconds) AS stall_seconds,
            sum(model_load) AS model_load_seconds, sum(if(gave_up, unsplit, 0)) AS gave_up_seconds,
            count(*) FILTER (buffered) AS buffered, {_sums(SHARES)} AS seconds, histogram(source) AS split,
            {{'ttft': {_ATTAINMENT.format(within=_TTFT_MET)}, 'tpot': {_ATTAINMENT.format(within=_TPOT_MET)},
              'all': {_ATTAINMENT.format(within=_BOTH_MET)}}} AS slo,
            {{'wait': {_examples("wait")}, 'total': {_examples("total")},
              'failed': {_examples("if(failed, total, NULL)")}}} AS trace_ids,
            max_by(server_id, total) AS longest_server_id
        FROM grouped GROUP BY id),
    tails AS (
        SELECT id, {_sums(WAIT_PHASES)} AS tail_share, mode(server_id) AS tail_server_id
        FROM grouped JOIN (SELECT id, wait.quantiles[2] AS p95 FROM figures) USING (id)
        WHERE wait >= p95 - 1e-9 GROUP BY id)
    SELECT figures.*, tail_share, server AS slowest_server, engine
    FROM figures LEFT JOIN tails USING (id)
    JOIN servers ON server_id = coalesce(tail_server_id, longest_server_id) ORDER BY id"""


def describe(store: Store, options: Options, window_seconds: float) -> tuple[Group, list[Group]]:
    """All calls as one group, and each group in the order of its `group_id`."""

    def groups(keys: list[dict[str, Any]], overall: bool) -> list[Group]:
        rows = store.rows(_GROUPS, overall=overall, ttft_slo=options.ttft_slo, tpot_slo=options.tpot_slo)
        return [_group(key, row, options, window_seconds) for key, row in zip(keys, rows, strict=True)]

    store.db.execute(_MACROS)
    keys = store.rows("SELECT * EXCLUDE (group_id) FROM groups ORDER BY group_id")
    return groups([{}], overall=True)[0], groups(keys, overall=False)


def _group(key: dict[str, Any], row: dict[str, Any], options: Options, window_seconds: float) -> Group:
    for name in ("ttft", "wait", "tpot", "total"):
        quantiles = row[name].pop("quantiles") or [None] * 3
        row[name].update(zip(("p50", "p95", "p99"), quantiles, strict=True))
    given = {"ttft": options.ttft_slo, "tpot": options.tpot_slo, "all": options.ttft_slo or options.tpot_slo}
    share, tokens = _shares(row["seconds"]), row["output_tokens"]
    row |= {
        "key": key,
        "share": share,
        "bottleneck": max(share, key=share.__getitem__),
        "tail_share": row["tail_share"] and _shares(row["tail_share"]),
        "split": _shares({source: row["split"].get(source, 0) for source in SOURCES}),
        "output_tokens_per_second": tokens / window_seconds
        if tokens is not None and window_seconds
        else None,
        "trace_ids": {name: list(dict.fromkeys(ids or ())) for name, ids in row["trace_ids"].items()},
        "slo": {
            target: {**counts, "share": counts["met"] / counts["judged"] if counts["judged"] else None}
            for target, counts in row["slo"].items()
            if given[target]
        },
    }
    return msgspec.convert(row, Group)


def _shares(amounts: dict[str, float]) -> dict[str, float]:
    whole = sum(amounts.values()) or 1
    return {name: amount / whole for name, amount in amounts.items()}


def seen_shares(store: Store) -> tuple[float | None, dict[int, float]]:
    """The share of calls that the traces hold, in all and by server, from gaps in their numbering."""
    rows = store.rows("""
        WITH sequences AS (
            SELECT sequence_id, (max(sequence_number) - min(sequence_number))
                / (count(DISTINCT sequence_number) - 1) AS calls_per_seen
            FROM calls GROUP BY sequence_id HAVING count(DISTINCT sequence_number) > 1)
        SELECT server_id, count(*) / sum(calls_per_seen) AS share
        FROM calls JOIN sequences USING (sequence_id) GROUP BY ROLLUP (server_id)""")
    shares = {row["server_id"]: row["share"] for row in rows}
    return shares.pop(None, None), shares
