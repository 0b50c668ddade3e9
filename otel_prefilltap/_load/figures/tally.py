"""The figures of a set of calls. Failed calls are counted, and are in no percentile."""

import asyncio
from array import array
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time

import numpy as np

from ..._names import POOL_WAIT, PREFILL, QUEUE, SERVER, UNSPLIT
from ..client.errors import LoadError
from ..client.sender import Sent

TOTAL, TTFT, TPOT, RTT = "total", "ttft", "tpot", "rtt"
CHUNK_INTERVAL = "chunk_interval"
WAIT = "wait"  # queue and prefill together, which is known even when they are not
WAIT_PARTS = (QUEUE, PREFILL, UNSPLIT)
INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS = "input_tokens", "output_tokens", "cached_tokens"
ACCEPTED = "acceptance_rate"
LAG = "lag"  # for how long this client, not the server, held a call up
COUNTED = (INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS, ACCEPTED)  # by the server, in its reply

_NOTICEABLE_LAG_SECONDS = 0.02
_BUSY_SHARE, _BUSY_SECONDS = 0.9, 0.5  # of a core, and for long enough to tell


class Tally:
    """Times are in seconds. A figure that a call lacks is left out, and is not taken for zero."""

    def __init__(self) -> None:
        self.succeeded = 0
        self.values = defaultdict(lambda: array("d"))  # type: defaultdict[str, array[float]]
        self.judged = array("d")  # each successful call's TTFT and time per token in turn, or NaN
        self.sources: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()  # by message
        self.permanent_error: LoadError | None = None
        self.seconds = self._cpu_seconds = 0.0

    @property
    def errors(self) -> int:
        return self.failures.total()

    @property
    def sent(self) -> int:
        return self.succeeded + self.errors

    @contextmanager
    def timing(self) -> Iterator[None]:
        began_at = perf_counter()
        cpu_at_start = process_time()
        try:
            yield
        finally:
            self.seconds = perf_counter() - began_at
            self._cpu_seconds = process_time() - cpu_at_start

    @property
    def longest_lag(self) -> float | None:
        """Only if this client lagged enough to move a 95th percentile, or had no CPU to spare."""
        is_busy = self.seconds > _BUSY_SECONDS and self._cpu_seconds > _BUSY_SHARE * self.seconds
        lagged = is_busy or (self.percentile(LAG, 95) or 0.0) > _NOTICEABLE_LAG_SECONDS
        return self.percentile(LAG, 100) if lagged else None

    def add(self, sent: Sent, held_seconds: float = 0.0) -> None:
        """`held_seconds` of its pool wait were on purpose, and are no lag."""
        call, error = sent
        self.values[LAG].append(max(call.timeline.pool_wait - held_seconds, 0.0) + (call.client_lag or 0.0))
        if error:
            self.failures[str(error)] += 1
            self.permanent_error = error if error.is_permanent else self.permanent_error
            return
        self.succeeded += 1
        self.sources[call.source] += 1
        per_token = call.tpot if call.reply.output_tokens else call.chunk_interval
        self.judged.extend(np.nan if each is None else each for each in (call.ttft, per_token))
        phases = {UNSPLIT if phase == SERVER else phase: seconds for phase, seconds in call.measured.items()}
        figures = {
            POOL_WAIT: 0.0,
            **phases,
            WAIT: sum(phases.get(phase, 0.0) for phase in WAIT_PARTS),
            RTT: call.timeline.rtt,
            **{name: getattr(call, name) for name in (TOTAL, TTFT, TPOT, CHUNK_INTERVAL)},
            **{name: getattr(call.reply, name) for name in COUNTED},
        }
        for name, value in figures.items():
            if value is not None:
                self.values[name].append(value)

    def percentile(self, name: str, percent: int) -> float | None:
        """Interpolated between neighbours, as in the report."""
        return float(np.percentile(self.values[name], percent)) if self.values[name] else None

    def mean(self, name: str) -> float | None:
        return float(np.mean(self.values[name])) if self.values[name] else None

    def require_success(self) -> None:
        if self.failures and not self.succeeded:
            raise LoadError(f"No call succeeded. {self.failures.most_common(1)[0][0]}")

    async def run_closed_loop(
        self, send: Callable[[], Awaitable[Sent]], on_end: Callable[[], object], streams: int, samples: int
    ) -> None:
        """Add `samples` calls, each sent as another ends, or fewer if none can succeed."""
        turns = iter(range(samples))

        async def take_turns() -> None:
            for _ in turns:
                self.add(await send())
                on_end()
                if self.permanent_error and not self.succeeded:
                    return

        tasks = []
        with self.timing():
            try:
                for _ in range(streams):
                    tasks.append(asyncio.create_task(take_turns()))
                    await asyncio.sleep(0)  # so that replies are timed while the later streams start
                await asyncio.gather(*tasks)
            finally:
                await cancel_all(tasks)


async def cancel_all(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
