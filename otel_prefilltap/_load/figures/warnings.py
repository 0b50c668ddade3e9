"""The words that probe and sweep share, and what a reader should know before trusting their figures."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ... import _names as names
from ..._analysis.remedies import advise
from ..._text import duration, listed, percent
from ..._types import Json
from ..client.target import TOLERANCE
from .row import Row

PHASE_REMEDIES: dict[str, list[str]] = {
    names.POOL_WAIT: ["reader"],
    names.NETWORK: ["network"],
    names.QUEUE: ["slots", "prefill_wait"],
    names.PREFILL: ["prefill"],
    names.UNSPLIT: ["timings"],
    names.DECODE: ["decode"],
}
PHASE_NAMES = {names.UNSPLIT: "the wait at the server (queue and prefill)"}  # the others need no more words
_CACHE_BLOCK_TOKENS = 16
SHORT_REPLY_SHARE = 0.9


def served_by(facts: Json) -> str:
    """From `Target.facts`, which every result and every row of a sweep has."""
    engine = facts["engine"] and f"on {facts['engine']}"
    return " ".join(filter(None, [facts["model"] or "A model", engine, facts["engine_version"]]))


def lag_warning(seconds: float, where: str = "") -> str:
    return (
        f"This client lagged by up to {duration(seconds)}, or had no CPU to spare{where}, so some of the "
        "time shown is its own. Give it an idle core, or split the load among processes."
    )


def warnings_about(rows: Sequence[Row], *, own_prompt: bool = False) -> Iterator[str]:
    def where(is_so: Callable[[Row], object]) -> Iterator[tuple[Row, str]]:
        """The first row that is so, if there is one, and words that place them all."""
        if found := list(filter(is_so, rows)):
            places = listed((f"{row.input_length:,} x {row.concurrency:,}" for row in found), 3)
            yield found[0], f" (at {places})" if len(rows) > 1 else ""

    failures: Counter[str | None] = Counter()
    for each in rows:
        failures[each.error] += each.errors
    for _, at in where(lambda row: row.errors):
        failed = failures.total()
        sent = sum(row.samples for row in rows)
        commonest = failures.most_common(1)[0][0]
        yield f"{failed:,} of {sent:,} calls failed{at}, and are in no percentile. {commonest or ''}".strip()

    for _, at in where(lambda row: row.client_lag_ms is not None):
        yield lag_warning(max(row.client_lag_ms or 0 for row in rows) / 1000, at)

    for row, at in where(_hit_the_cache):
        yield (
            f"{row.cached_tokens_mean:,.0f} of {row.input_tokens_mean:,.0f} input tokens came from the "
            f"prefix cache{at}, so prefill is shorter than for a new prompt."
        )

    for _, at in where(lambda row: row.samples > row.errors and row.ttft_p50_ms is None):
        yield (
            f"No token was streamed{at}, so there is no time to first token. The server sends its replies "
            "whole, or the model spent them on unseen reasoning."
        )
    for row, at in where(_has_no_rate):
        why = f"The server does not count output tokens{at}"
        if row.chunks_stand_in:
            yield f"{why}, so decode is timed by the chunk, which may hold several."
        elif row.output_tokens_mean is None:
            yield f"{why}, so there is no decode rate."
        else:
            remedy = advise(["buffering"], None)[0]
            yield f"Tokens came in bursts, or too fast to time{at}, so there is no decode rate. {remedy}"
    if own_prompt:
        return

    for row, at in where(lambda row: row.acceptance_rate_mean is not None):
        yield (
            f"Speculative decoding is on, and {percent(row.acceptance_rate_mean)} of its draft tokens were "
            f"accepted{at}. Made-up prompts skew that, so real ones may decode at another speed."
        )
    for row, at in where(
        lambda row: abs((row.input_tokens_mean or row.input_length) / row.input_length - 1) > TOLERANCE
    ):
        floor = f" Its chat template alone takes {row.template_tokens:,}." if row.template_tokens else ""
        yield (
            f"The server counted {row.input_tokens_mean:,.0f} input tokens for the {row.input_length:,} "
            f"asked{at}.{floor}"
        )
    for row, at in where(_ended_early):
        yield (
            f"The server ended its replies after {row.output_tokens_mean:,.0f} tokens on average, not the "
            f"{row.output_length:,} asked{at}."
        )


def _hit_the_cache(row: Row) -> bool:
    unavoidable = (row.template_tokens or 0) + _CACHE_BLOCK_TOKENS
    return row.input_tokens_mean is not None and (row.cached_tokens_mean or 0) > unavoidable


def _has_no_rate(row: Row) -> bool:
    """Though it was streamed, with enough tokens for one."""
    has_tokens = (row.output_tokens_mean or row.output_length or 0) > 1
    return row.ttft_p50_ms is not None and row.decode_tps is None and has_tokens


def _ended_early(row: Row) -> bool:
    generated = row.output_tokens_mean
    return generated is not None and generated < SHORT_REPLY_SHARE * (row.output_length or 0)
