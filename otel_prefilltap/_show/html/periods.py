"""The calls summed up by group and step of time, so that the page can give figures for any run of steps.

Counts and sums of steps add up exactly. Percentiles do not, so the calls' own times come along too, unless
there are too many; each step's percentiles are always given. Tables are a list for each column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import _names as names
from ..._analysis.analysis import Analysis
from ..._analysis.findings.blame import OTHER_TENANTS, delays
from ..._analysis.groups import SHARES, Group
from ..._analysis.store import Store
from ..._engine.arrays import heaviest_run
from ..._text import name_of
from ..._types import Fields, Json

Columns = dict[str, list[Any]]

# Round lengths, in seconds. The last is long enough for any time that a span can have.
STEP_LENGTHS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200]
STEP_LENGTHS += [86_400 * 2**power for power in range(18)]
_MIN_STEPS, _MAX_STEPS, _CALLS_PER_STEP = 30, 120, 10  # what a chart can show, and a percentile needs
# Each of these takes a megabyte or two of the page.
_MAX_CELLS, _MAX_CALLS, _MAX_DELAYS = 60_000, 100_000, 240_000
_SAMPLE_CALLS = 5_000  # enough for a scatter plot
_WORST_SHARE = 0.25  # of the time lost in the worst step; a step that lost less is no part of its incident
_MAX_CAUSES = 20  # of each group; nobody reads further

# `position` is that of the call's group among those that the page lists. All calls are a group after those.
_STEPPED = """
    CREATE OR REPLACE VIEW stepped AS
    SELECT judged.*, position, (start_us // 1000000 - {start}) // {step_seconds} AS step
    FROM judged LEFT JOIN listed USING (group_id)"""

_CELLS = f"""
    SELECT if(grouping(position), $everyone, position) AS "group", step,
        count(*) FILTER (NOT retried) AS calls, count(*) FILTER (failed AND NOT retried) AS failed,
        count(*) FILTER (gave_up) AS gave_up, count(*) FILTER (running) AS running,
        count(all_met) AS judged, count(*) FILTER (all_met) AS met,
        round(quantile_cont(app_ttft, 0.5), 6) AS ttft_p50,
        round(quantile_cont(app_ttft, 0.95), 6) AS ttft_p95,
        round(quantile_cont(per_token, 0.95), 6) AS tpot_p95,
        round(quantile_cont(app_total, 0.95), 6) AS total_p95,
        round(quantile_cont(app_wait, 0.95) FILTER (wait NOT NULL AND NOT retried), 4) AS wait_p95,
        arg_max(start_us // 1000000, slowness) - $start AS slowest_at,
        {", ".join(f"round(sum({phase}), 4) AS {phase}" for phase in (*SHARES, names.LAG))}
    FROM stepped GROUP BY GROUPING SETS ((position, step), (step))
    HAVING "group" IS NOT NULL ORDER BY "group", step"""

_CALLS = """
    SELECT position AS "group", step, round(app_ttft, 6) AS ttft, round(per_token, 6) AS tpot,
        round(app_total, 6) AS total, if($in_tokens, input_tokens, request_bytes) AS size
    FROM stepped ORDER BY hash(trace_id, span_id) LIMIT $limit"""

# Of the calls that missed the SLO or, if none did, of the slowest 5%. One that failed counts as one of those.
_LOST_SECONDS = """
    SELECT step, sum(greatest(slowness, if(failed, p95, 0))) AS seconds
    FROM stepped,
        (SELECT quantile_cont(slowness, 0.95) AS p95 FROM stepped)
    WHERE if($by_slo, NOT all_met, failed OR slowness > p95) GROUP BY step"""

# None that met the SLO. First the slowest of each group and of each step, then more and more of each cell.
_SLOW_CALLS = """
    SELECT row, position AS "group", step, slowness FROM stepped
    WHERE position IS NOT NULL AND all_met IS NOT TRUE AND NOT retried
    ORDER BY least(
        row_number() OVER (PARTITION BY position ORDER BY slowness DESC, row),
        row_number() OVER (PARTITION BY step ORDER BY slowness DESC, row),
        row_number() OVER (PARTITION BY position, step ORDER BY slowness DESC, row) + 3), slowness DESC
    LIMIT $limit"""


def summarise_periods(analysis: Analysis, overall: Group, listed: Sequence[int]) -> Json:
    """`listed` has the positions in the report of the groups that are wanted, in the page's order."""
    store = analysis.store
    start, step_seconds, steps = _choose_steps(store, len(listed))
    store.add_table("listed", group_id=np.array(listed), position=np.arange(len(listed)))
    store.db.execute(_STEPPED.format(start=start, step_seconds=step_seconds))

    by_slo = bool(overall.slo) and overall.slo["all"].met < overall.slo["all"].judged
    in_tokens = store.value("SELECT count(input_tokens) >= count(*) / 2 FROM judged")
    has_every_call = store.counted <= _MAX_CALLS
    waited = _delays(analysis)
    return {
        "start": start,  # of the first step, in seconds since 1970
        "step_seconds": step_seconds,
        "steps": steps,
        "worst": _worst_period(store.arrays(_LOST_SECONDS, by_slo=by_slo), steps),  # its first and last step
        "worst_is_by_slo": by_slo,
        "cells": _columns(store, _CELLS, everyone=len(listed), start=start),  # each group and step with calls
        "delays": waited,  # a cause is a key of `tenants`, if it is not negative
        "tenants": {cause: name_of(store.tenants[cause]) for cause in set(waited["cause"]) if cause >= 0},
        "calls": _columns(
            store, _CALLS, in_tokens=in_tokens, limit=_MAX_CALLS if has_every_call else _SAMPLE_CALLS
        ),
        "has_every_call": has_every_call,
        "size_unit": "tokens" if in_tokens else "bytes of request",
    }


def slow_calls(store: Store, limit: int) -> list[Fields]:
    """The row, group, step and slowness of those most worth explaining. Call `summarise_periods` first."""
    return store.rows(_SLOW_CALLS, limit=limit)


def _columns(store: Store, sql: str, **parameters: Any) -> Columns:
    return {name: column.tolist() for name, column in store.arrays(sql, **parameters).items()}


def _choose_steps(store: Store, groups: int) -> tuple[int, int, int]:
    """The start of the first, the length and the number."""
    first, last = store.value("SELECT [min(start_us) // 1000000, max(start_us) // 1000000] FROM judged")
    max_steps = min(max(store.counted // _CALLS_PER_STEP, _MIN_STEPS), _MAX_STEPS)
    if store.counted > _MAX_CELLS:
        max_steps = min(max_steps, _MAX_CELLS // groups)
    length = next(length for length in STEP_LENGTHS if last // length - first // length < max_steps)
    return first - first % length, length, last // length - first // length + 1


def _worst_period(by_step: dict[str, Any], steps: int) -> tuple[int, int] | None:
    """The steps in a row that stand out most: each counts by how far it is above a share of the worst."""
    lost = np.bincount(by_step["step"], by_step["seconds"], steps)
    period = heaviest_run(lost - _WORST_SHARE * lost.max())
    return (int(period.start), int(period.stop) - 1) if lost.any() else None


def _delays(analysis: Analysis) -> Columns:
    """Each group's largest causes over the whole report, in every step. The rest are OTHER_TENANTS."""
    store = analysis.store
    calls = store.arrays("SELECT row, position, step FROM stepped WHERE position IS NOT NULL")
    cells, cell_of_call = np.unique(calls["position"] * _MAX_STEPS + calls["step"], return_inverse=True)
    cell_of_row = np.full(store.distinct, len(cells))  # one more for the rest
    cell_of_row[calls["row"]] = cell_of_call

    store.db.execute("CREATE OR REPLACE TABLE delays (cell INTEGER, cause INTEGER, seconds DOUBLE)")
    for rows, cause, seconds in delays(analysis.lost):
        by_cell = np.bincount(cell_of_row[rows], seconds.sum(0), len(cells) + 1)[:-1]
        store.add_table("of_cause", cell=cells[by_cell > 0], seconds=by_cell[by_cell > 0])
        store.db.execute(f"INSERT INTO delays SELECT cell, {cause}, seconds FROM of_cause")
    return _columns(
        store,
        f"""WITH keyed AS (
            SELECT cell // {_MAX_STEPS} AS "group", cell % {_MAX_STEPS} AS step, * FROM delays),
        ranked AS (
            SELECT "group", cause, row_number() OVER (PARTITION BY "group" ORDER BY sum(seconds) DESC) AS rank
            FROM keyed WHERE cause >= 0 GROUP BY "group", cause)
        SELECT "group", step, if(rank > $kept, {OTHER_TENANTS}, cause) AS cause,
            round(sum(seconds), 4) AS seconds
        FROM keyed LEFT JOIN ranked USING ("group", cause) GROUP BY 1, 2, 3 ORDER BY 1, 3, 2""",
        kept=min(_MAX_DELAYS // len(cells), _MAX_CAUSES),
    )
