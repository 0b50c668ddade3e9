"""One row of sweep.csv: an input length at a concurrency.

The file is a stored format. A column may be added, with a default; none may be removed, renamed or changed
in meaning.
"""

from datetime import datetime, timedelta, timezone
from typing import Any

import msgspec
import numpy as np

from ... import _names as names
from ..._analysis.slo import USUAL_SHARE
from ..._names import DECODE, NETWORK, POOL_WAIT, PREFILL, QUEUE, VERSION
from ..client.target import Target
from .tally import CHUNK_INTERVAL, COUNTED, OUTPUT_TOKENS, TOTAL, TPOT, TTFT, WAIT, Tally

_MAX_SLOS = 21  # exact for a row of up to 419 calls; beyond that, two targets at once are judged strictly


class Row(msgspec.Struct, kw_only=True):
    """None is not known. Percentiles are of the calls that succeeded: `samples` less `errors`."""

    input_length: int
    concurrency: int
    samples: int
    errors: int
    total_p50_ms: float | None = None
    total_p95_ms: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p95_ms: float | None = None
    decode_tps: float | None = None
    tpot_p50_ms: float | None = None
    tpot_p95_ms: float | None = None
    network_p50_ms: float | None = None
    network_p95_ms: float | None = None
    queue_p50_ms: float | None = None
    queue_p95_ms: float | None = None
    prefill_p50_ms: float | None = None
    prefill_p95_ms: float | None = None
    decode_p50_ms: float | None = None
    decode_p95_ms: float | None = None
    wait_p50_ms: float | None = None
    wait_p95_ms: float | None = None
    pool_wait_p50_ms: float | None = None
    pool_wait_p95_ms: float | None = None
    split_server: int = 0
    split_first_byte: int = 0
    split_estimated: int = 0
    split_unknown: int = 0
    input_tokens_mean: float | None = None
    output_tokens_mean: float | None = None
    cached_tokens_mean: float | None = None
    template_tokens: int | None = None  # the part of each prompt that the server adds, and so may cache
    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None
    duration_ms: float | None = None
    client_lag_ms: float | None = None  # only when it was enough to matter
    error: str | None = None  # the commonest

    model: str | None = None
    engine: str | None = None
    engine_version: str | None = None
    output_length: int | None = None
    warm_up_calls: int | None = None  # sent before this row since the sweep began
    load: str | None = None
    started_at: str | None = None
    prefilltap_version: str | None = None

    chunk_interval_p50_ms: float | None = None
    chunk_interval_p95_ms: float | None = None
    slos_met_ms: str | None = None  # see `tightest_slos`
    acceptance_rate_mean: float | None = None  # of draft tokens

    @property
    def chunks_stand_in(self) -> bool:
        """The server gave no count, so the gap between chunks is all that is known of the time per token."""
        return self.output_tokens_mean is None and bool(self.chunk_interval_p50_ms)

    def seconds(self, name: str, percentile: int) -> float | None:
        name = {names.UNSPLIT: WAIT, TPOT: CHUNK_INTERVAL if self.chunks_stand_in else TPOT}.get(name, name)
        milliseconds: float | None = getattr(self, f"{name}_p{percentile}_ms")
        return None if milliseconds is None else milliseconds / 1000

    @property
    def waits(self) -> tuple[str, ...]:
        """The phases in which its wait at the server is known."""
        return (names.UNSPLIT,) if None in (self.queue_p95_ms, self.prefill_p95_ms) else (QUEUE, PREFILL)

    @property
    def sources(self) -> dict[str, int]:
        """How many calls had their wait split in each way."""
        return {source: count for source in names.SOURCES if (count := getattr(self, f"split_{source}"))}


def make_row(target: Target, tally: Tally, input_length: int, output_length: int, concurrency: int) -> Row:
    """Call it as the tally's calls end."""
    seconds, output_tokens, tpot = tally.seconds, tally.mean(OUTPUT_TOKENS), tally.percentile(TPOT, 50)
    figures = {
        "decode_tps": 1 / tpot if tpot else None,
        "requests_per_second": tally.succeeded / seconds,
        "output_tokens_per_second": output_tokens and output_tokens * tally.succeeded / seconds,
        "duration_ms": seconds * 1000,
        "client_lag_ms": tally.longest_lag and tally.longest_lag * 1000,
        **{f"{name}_mean": tally.mean(name) for name in COUNTED},
    }
    for name in (TOTAL, TTFT, TPOT, CHUNK_INTERVAL, POOL_WAIT, NETWORK, QUEUE, PREFILL, DECODE, WAIT):
        # The few calls that could be split need not be like the rest.
        if name not in (QUEUE, PREFILL) or 2 * len(tally.values[name]) >= tally.succeeded:
            for percentile in (50, 95):
                value = tally.percentile(name, percentile)
                figures[f"{name}_p{percentile}_ms"] = value and value * 1000
    fields: dict[str, Any] = {
        **{name: value and _rounded(value) for name, value in figures.items()},
        **{f"split_{source}": count for source, count in tally.sources.items()},
    }
    return Row(
        input_length=input_length,
        concurrency=concurrency,
        samples=tally.sent,
        errors=tally.errors,
        **fields,
        template_tokens=round(target.prompts.template_tokens) if target.prompts.is_calibrated else None,
        error=tally.failures.most_common(1)[0][0] if tally.failures else None,
        **target.facts,
        output_length=output_length,
        load="closed loop",
        started_at=f"{datetime.now(timezone.utc) - timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}",
        prefilltap_version=VERSION,
        slos_met_ms=tightest_slos(tally),
    )


def tightest_slos(tally: Tally) -> str | None:
    """Pairs of targets, as `TTFT/TPOT`, that the calls just meet, by which any SLO can be judged later.

    A few calls may miss an SLO, and failures count first. The rest of that allowance can go to the slowest
    first tokens, or to the slowest decodes, or some to each: there is a pair for each way.
    """
    allowance = int(tally.sent * (1 - USUAL_SHARE) + 1e-9) - tally.errors
    if allowance < 0:
        return None
    calls = np.nan_to_num(tally.judged).reshape(-1, 2) * 1000
    calls = calls[np.argsort(-calls[:, 0])]
    pairs = []
    for slow_starts in np.unique(np.linspace(0, allowance, _MAX_SLOS).round().astype(int)):
        ttft = calls[slow_starts, 0]
        tpots = np.sort(calls[slow_starts:, 1])
        pairs.append(f"{ttft:.2f}/{tpots[slow_starts - allowance - 1]:.2f}")
    return " ".join(pairs)


def _rounded(value: float) -> float:
    """Never to three decimals, which some countries' spreadsheets read as thousands."""
    return round(value, 2 if value >= 1 else 4)
