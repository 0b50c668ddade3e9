"""What a change would do to one of a sweep's rows, where each call starts as another ends."""

from typing import NamedTuple

import numpy as np

from ..._analysis.slo import USUAL_SHARE
from ..._analysis.whatif.change import FLAGS, Change, likely_software
from ..._engine.fitting.judge import EngineFit
from ..._engine.scheduler import Scheduler
from ..._engine.waiting import Job
from ..._text import FIGURE_NAMES, duration

_MAX_STREAMS = 512  # a run's time grows with their square
_TURNS = 3  # calls of each stream
_STEP = 4  # between the budgets that are tried
_WORTHWHILE_SHARE = 0.8  # a change must cut the p95 that missed its target to this share
_MAX_MISMATCH = 1.25  # between the row as measured and as replayed, either way


class ClosedLoop(NamedTuple):
    input_tokens: int
    output_tokens: int
    streams: int


def rank_changes(
    fit: EngineFit, software: str | None, loop: ClosedLoop, figure: str, measured_p95: float
) -> list[str] | None:
    """A sentence for each change that would lower the p95 of `figure`, the best first. None if in doubt."""
    if not fit.trusted or loop.streams > _MAX_STREAMS:
        return None
    now = _p95s(fit, loop, Change())
    if not 1 / _MAX_MISMATCH < now[figure] / measured_p95 < _MAX_MISMATCH:
        return None
    found = fit.settings
    kinds = [[Change(replicas=2)]]
    if found.slots and found.slots < loop.streams:
        kinds.append([Change(slots=loop.streams)])
    if likely_software(software, found) in FLAGS["token_budget"]:
        budget = found.token_budget or 2 ** round(np.log2(loop.input_tokens * loop.streams))
        sizes = (budget * _STEP, budget // _STEP, budget // _STEP**2)
        kinds.append([Change(token_budget=size) for size in sizes if size > 2 * loop.streams])
    results = [[(_p95s(fit, loop, change), change) for change in kind] for kind in kinds if kind]
    best = sorted(
        (min(kind, key=lambda each: each[0][figure]) for kind in results), key=lambda e: e[0][figure]
    )
    return [
        f"{change.describe(software, found)}. "
        f"Predicted at {loop.input_tokens:,} tokens and {loop.streams:,} at once"
        f"{', if the KV cache holds them' if change.slots else ''}: "
        + "; ".join(
            f"{FIGURE_NAMES[name]} p95 from {duration(now[name])} to {duration(then[name])}" for name in now
        )
        + "."
        for then, change in best
        if then[figure] < _WORTHWHILE_SHARE * now[figure]
    ]


def _p95s(fit: EngineFit, loop: ClosedLoop, change: Change) -> dict[str, float]:
    scheduler = Scheduler(fit.cost, change.applied_to(fit.settings))
    streams = -(-loop.streams // (change.replicas or 1))
    sent_at: dict[Job, float] = {}
    under_way: list[Job] = []
    now = 0.0
    while under_way or len(sent_at) < _TURNS * streams:
        for _ in range(min(streams - len(under_way), _TURNS * streams - len(sent_at))):
            under_way.append(job := Job(loop.input_tokens, loop.output_tokens))
            sent_at[job] = now
            scheduler.submit(job, now)
        now = scheduler.step(now, jump=True)
        under_way = [job for job in under_way if job.ended_at > now]
    ttft = [job.first_token_at - at for job, at in sent_at.items()]
    tpot = [(job.ended_at - job.first_token_at) / max(loop.output_tokens - 1, 1) for job in sent_at]
    return {"ttft": float(np.quantile(ttft, USUAL_SHARE)), "tpot": float(np.quantile(tpot, USUAL_SHARE))}
