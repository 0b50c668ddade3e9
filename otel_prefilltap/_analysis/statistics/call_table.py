"""Each call with the report's best figures, for `--calls`. Times are seconds, and None is not known."""

from collections.abc import Iterator
from typing import Any

from ..engines.fleet import find_engines
from ..store import Store

_BATCH_ROWS = 10_000  # a few megabytes

# The store has a zero for a phase that a call lacks. A queue of zero is real only beside a known prefill.
_CALLS = """
    SELECT trace_id, span_id, start, tenant, model, server, replica, outcome, source,
        round(ttft, 6) AS ttft, round(nullif(network, 0), 6) AS network,
        round(if(queue + prefill > 0, queue, NULL), 6) AS queue,
        round(if(queue + prefill > 0, prefill, NULL), 6) AS prefill,
        round(if(decode > 0 OR ttft IS NOT NULL, decode, NULL), 6) AS decode,
        round(nullif(unsplit, 0), 6) AS unsplit, round(pool_wait, 6) AS pool_wait,
        round(client_lag, 6) AS client_lag, round(total, 6) AS total, round(per_token, 6) AS tpot,
        round(stall_seconds, 6) AS stalled, input_tokens, output_tokens, error_type, retried,
        all_met AS slo_met, response_id,
        strftime(make_timestamp(start_us), '%Y-%m-%dT%H:%M:%S.%gZ') AS start_utc,
        cached_tokens, reasoning_tokens, streamed, service, host, retry_of, request_id, missed_tokens
    FROM served WHERE counted ORDER BY start_us, span_id"""


def call_table(store: Store) -> Iterator[tuple[Any, ...]]:
    """The header, then a row for each attempt in order of start.

    This asks about every engine, since a model improves the split of a healthy engine's calls too. That
    replaces `served`, so it comes after all else that is asked of the store.
    """
    find_engines(store, lambda route: route["slow_calls"] * store.distinct + route["call_count"])
    cursor = store.db.execute(_CALLS)
    yield tuple(column[0] for column in cursor.description)
    while rows := cursor.fetchmany(_BATCH_ROWS):
        yield from rows
