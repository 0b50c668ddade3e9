"""When each of an engine's calls arrived, left the queue, got its first token and ended."""

from dataclasses import dataclass

import numpy as np

from ..._engine.arrays import Array, running_total
from ..._engine.fitting.estimate import decoding_load
from ..._engine.fitting.judge import MAX_ERROR
from ..engines.engine import Engine
from ..engines.table import CLEARLY_MORE, QUICK_SHARE, CallTable

BEFORE, AFTER = 0, 1  # the two parts of a call: up to its first token, and after it
BOTH = slice(None)
_LONGEST_CALL_SECONDS = 600  # the SDKs' usual timeout; a call that is missing for longer was lost


@dataclass
class Visits(CallTable):
    """Like `at`, the moments are seconds since the fleet's origin."""

    alone: Array  # the seconds of its prefill with nothing in the way
    slowed: Array  # the seconds by which its tokens, stalls aside, came more slowly than the quick streams'
    began: Array  # left the queue
    first_token: Array  # or its end, if it never had one
    ended: Array
    untraced: Array  # how many calls that the traces lack were under way as it arrived


def visits_of(engine: Engine) -> Visits:
    table = engine.table
    tokens = table.known_output
    first_token = table.at + table.waited
    began = first_token - table.prefill
    ended = first_token + table.decode
    has_no_size = (table.prompt <= 1) & ~table.is_unsplit  # so the span's prefill is used
    alone = np.where(has_no_size, table.prefill, np.minimum(engine.prefill_alone, table.prefill))
    steps = table.step[table.step > 0]
    quick_step = np.quantile(steps, QUICK_SHARE) if len(steps) else 0.0
    if engine.fit and engine.fit.decode_error <= MAX_ERROR:  # under overload, every step has prompts in it
        load = np.quantile(decoding_load(table, first_token, first_token), QUICK_SHARE, axis=1)
        quick_step = min(quick_step, engine.fit.cost.step(0, 0, *load))

    # A call that is not streamed had its first token at least its quickest decode before its end.
    first_token -= ~table.is_streamed * np.minimum(tokens * quick_step, table.prefill - alone)
    # Engines work on prompts just before their first tokens. So where the split is unknown or a guess, a call
    # was queued for as long as its prompt and the later ones could still be done in time.
    order = np.argsort(first_token, kind="stable")
    work = CLEARLY_MORE * alone
    done = alone[order].cumsum()
    latest = np.minimum.accumulate((first_token[order] - done)[::-1])[::-1] + done
    is_guess = table.has_first_token & table.is_guess
    began = np.where(is_guess, np.maximum(began, latest[np.argsort(order)] - work), began)
    # They admit calls in order, so one that is not streamed began after those that came before it.
    admitted = np.maximum.accumulate(np.where(table.has_first_token, began, -np.inf))
    began = np.where(~table.is_streamed & (admitted < first_token), np.maximum(began, admitted), began)

    slowed = np.nan_to_num((table.step - quick_step) * (tokens - 1)).clip(0)
    gone_missing = running_total(table.unfinished)
    untraced = gone_missing[1:] - gone_missing[np.searchsorted(table.at, table.at - _LONGEST_CALL_SECONDS)]
    return Visits(
        **vars(table),
        alone=alone,
        slowed=slowed,
        began=began,
        first_token=first_token,
        ended=ended,
        untraced=untraced,
    )
