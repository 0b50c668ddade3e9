"""Floods on real GPUs as spans. The timings are coconut-labs/kvwarden's (MIT), and are not kept here.

Set PREFILLTAP_FLOODS to a folder with a CSV for each run. Its rows have no tokens' times and no split.
"""

import csv
import gzip
import os
from pathlib import Path

import pytest

from otel_prefilltap import _names as names
from tests.support.traces import call, numbered

FLOODS = Path(os.environ.get("PREFILLTAP_FLOODS", Path(__file__).parents[3] / "shared/gpu/floods"))
_PROMPT_TOKENS = 14


def flood_rows(run):
    """In order of arrival."""
    with gzip.open(FLOODS / f"{run}.csv.gz", "rt") as lines:
        return sorted(csv.DictReader(lines), key=lambda row: float(row["submit_time"]))


def flood(run, *, limit=None):
    """With a `limit` in calls a second, the flooder's calls that it would refuse have the tenant `excess`."""
    if not FLOODS.is_dir():
        pytest.skip("PREFILLTAP_FLOODS does not hold the public runs")
    rows = flood_rows(run)
    origin = last_at = float(rows[0]["submit_time"])
    allowance = limit  # a token bucket that holds a second's calls: it admits about what the proxy did
    for row in (row for row in rows if limit and row["tenant"] == "flooder"):
        at = float(row["submit_time"])
        allowance, last_at = min(limit, allowance + (at - last_at) * limit), at
        if allowance < 1:
            row["tenant"] = "excess"
        else:
            allowance -= 1
    return numbered([_spans(row, origin, "sglang" if "sglang" in run else "vllm") for row in rows])


def _spans(row, origin, engine):
    at, tokens = float(row["submit_time"]) - origin, int(row["tokens_out"])
    ttft, total = float(row["ttft_ms"]) / 1000, float(row["total_latency_ms"]) / 1000
    attributes = {names.ENGINE: engine, names.REQUEST_STREAM: True}
    if row["error"] or not ttft:
        attributes[names.ERROR_TYPE] = row["error"].removeprefix("HTTP ") or "TimeoutError"
        return call(row["tenant"], at, network=0, server=total, outcome="error", attributes=attributes)
    attributes |= {
        names.INPUT_TOKENS: _PROMPT_TOKENS,
        names.OUTPUT_TOKENS: tokens,
        names.CHUNKS: tokens,
        names.TPOT: (total - ttft) / max(tokens - 1, 1),
    }
    phases = {"network": 0, "prefill": ttft, "decode": total - ttft}
    return call(row["tenant"], at, source="unknown", attributes=attributes, **phases)
