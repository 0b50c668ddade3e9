"""What to change at each cliff: predicted by a model of the calls just sent, or else general advice."""

from collections.abc import Iterator

import numpy as np

from ... import _names as names
from ..._analysis.remedies import advise
from ..._engine.calls import EngineCalls
from ..._engine.fitting.fit import MAX_FIT_CALLS, MIN_CALLS, fit_engine
from ..._engine.fitting.judge import EngineFit
from ..._engine.fitting.stretches import sample_stretches
from ..._phases.breakdown import Breakdown
from ..figures.row import Row
from ..figures.tally import WAIT_PARTS
from ..figures.warnings import PHASE_REMEDIES
from .cliff import Cliff
from .closed_loop import ClosedLoop, rank_changes

_MAX_KEPT_CALLS = 100_000
_BUSY_SHARE = 0.5  # of the time spent in prefill, past which more slots only move the wait


class CallLog:
    """The calls of a sweep, as the engine saw them."""

    def __init__(self) -> None:
        self._calls: list[tuple[float, ...]] = []

    def add(self, call: Breakdown) -> None:
        phases = call.measured
        reply = call.reply
        if call.ttft and reply.input_tokens and reply.output_tokens and len(self._calls) < _MAX_KEPT_CALLS:
            wait = sum(phases.get(phase, 0.0) for phase in WAIT_PARTS)
            at = call.timeline.started_at + (call.lag_before_send or 0.0) + call.ttft - wait
            sizes = reply.input_tokens, reply.cached_tokens or 0, reply.output_tokens
            self._calls.append(
                (at, *sizes, wait, wait + phases.get(names.DECODE, 0.0), call.longest_gap or np.nan)
            )

    def fit(self) -> EngineFit | None:
        if (count := len(self._calls)) < MIN_CALLS:
            return None
        at, prompt, cached, output, ttft, total, longest_gap = np.array(sorted(self._calls)).T
        calls = EngineCalls(
            at=at - at[0],
            prompt=prompt,
            cached=cached,
            output=output,
            tenant=np.zeros(count, int),
            patience=np.full(count, np.inf),
            row=np.arange(count),
            size_guessed=np.zeros(count, bool),
            ttft=ttft,
            total=total,
            longest_gap=longest_gap,
        )
        return fit_engine(sample_stretches(calls, MAX_FIT_CALLS))


def changes_for(cliffs: list[Cliff], rows: list[Row], log: CallLog | None) -> list[str]:
    broken = [cliff for cliff in cliffs if cliff.phase]
    fit = log.fit() if log and broken else None
    return list(dict.fromkeys(change for cliff in broken for change in _changes(cliff, rows, fit)))


def _changes(cliff: Cliff, rows: list[Row], fit: EngineFit | None) -> Iterator[str]:
    bad = cliff.bad
    figure = cliff.breach
    assert bad and figure and cliff.phase
    predicted = None
    if fit and cliff.phase in (*WAIT_PARTS, names.DECODE) and (p95 := bad.seconds(figure, 95)):
        loop = ClosedLoop(bad.input_length, round(bad.output_tokens_mean or 1), bad.concurrency)
        predicted = rank_changes(fit, bad.engine, loop, figure, p95)
    if predicted:
        yield from predicted
        return
    remedies: list[str] = PHASE_REMEDIES[cliff.phase]
    if cliff.phase == names.QUEUE:  # a row's prompts are all as long, so there are no short ones to let past
        lightest = next(row for row in rows if row.input_length == bad.input_length)
        in_prefill = (bad.requests_per_second or 0) * (lightest.seconds(names.PREFILL, 50) or 0)
        remedies = ["replica", "prefill"] if in_prefill > _BUSY_SHARE or predicted is not None else ["slots"]
    elif cliff.phase == names.PREFILL and bad.concurrency > 1:
        # If a lighter load met the SLO, a prompt alone is quick enough.
        remedies = ["shared_steps"] if cliff.good else ["shared_steps", *remedies]
    yield from advise(remedies, bad.engine, accepted=bad.acceptance_rate_mean)
