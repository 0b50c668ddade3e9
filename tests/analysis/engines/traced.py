"""Recordings as a report's records, to be edited into other deployments and fitted."""

import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from otel_prefilltap._analysis.engines.fleet import Fleet, find_engines
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._analysis.store import Store
from otel_prefilltap._traces.calls import ReadSummary, Stall, TracedCall
from otel_prefilltap._traces.database import temporary
from otel_prefilltap._traces.files import Files
from tests.support import recordings


class Fitted(NamedTuple):
    fleet: Fleet
    rows: list
    truths: dict
    seconds: float

    def errors(self):
        """Of the report's split: over all TTFT, and over the true prefill."""
        prefills = {row["span_id"]: row["prefill"] + row["unsplit"] for row in self.rows}
        return recordings.split_error(self.truths, prefills)

    def error(self):
        return self.errors()[0]

    def misplaced_share(self):
        """Of the pairs of calls sent within a second, those wrongly put together or wrongly put apart."""
        truths = [self.truths[row["span_id"]] for row in self.rows]
        found, true, sent = np.array(
            [[r["engine_id"], t.replica, t.sent] for r, t in zip(self.rows, truths, strict=True)]
        ).T
        wrong = (found[:, None] == found) != (true[:, None] == true)
        return wrong[abs(sent[:, None] - sent) < 1].mean()

    def sources(self):
        return {row["source"] for row in self.rows}


class Traced(NamedTuple):
    calls: list
    stalls: list
    truths: dict

    def edit(self, change):
        """`change(call, truth)` gives the fields to replace, or None to drop the call."""
        calls, moved_us = [], {}
        for call in self.calls:
            if (fields := change(call, self.truths[call.span_id])) is not None:
                calls.append(replace(call, **fields))
                moved_us[call.span_id] = calls[-1].start_us - call.start_us
        stalls = [
            replace(stall, start_us=stall.start_us + moved_us[stall.span_id])
            for stall in self.stalls
            if stall.span_id in moved_us
        ]
        return Traced(calls, stalls, self.truths)

    def beside(self, other):
        return Traced(self.calls + other.calls, self.stalls + other.stalls, self.truths | other.truths)

    def fit(self):
        with temporary(Store) as store:
            store.fill(self.calls + self.stalls, Options())
            started = time.process_time()
            fleet = find_engines(store, lambda route: route["call_count"])
            seconds = time.process_time() - started
            return Fitted(
                fleet, store.rows("SELECT * EXCLUDE (row) FROM served ORDER BY span_id"), self.truths, seconds
            )


@cache
def traced(recording, **options):
    """Takes the arguments of `recordings.trace`."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "traces.jsonl")
        truths = recordings.trace(recording, path, **options)
        records = list(Files([path]).read(ReadSummary(), lambda _: None))
    calls, stalls = ([each for each in records if type(each) is kind] for kind in (TracedCall, Stall))
    return Traced(calls, stalls, truths)
