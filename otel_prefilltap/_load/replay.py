"""Send a workload's calls when they are due, whether or not the earlier ones have been answered."""

import asyncio
from array import array
from collections import Counter
from collections.abc import Callable
from time import perf_counter as clock

import msgspec
import numpy as np
from numpy.typing import NDArray

from .._text import counted, duration, percent
from .lag import LagMeter
from .problems import LoadError
from .target import Target
from .workload import Arrival, Workload

MAX_OPEN_CALLS = 20_000
_MOST_AT_A_TURN = 32
_WARM_UP_OUTPUT_TOKENS = 4
_HOPELESS_FAULTS = 20  # in a row
_MOST_FAILURE_MESSAGES = 5
_LATE_SECONDS, _LATE_SHARE = 0.02, 0.05
_SHORT_REPLY_SHARE = 0.9


class Result(msgspec.Struct, kw_only=True):
    """Times are in seconds, rates in calls a second, and None is not known."""

    model: str
    engine: str | None
    engine_version: str | None
    warm_up_calls: int
    planned: int
    sent: int
    succeeded: int
    errors: int
    unfinished: int
    seconds: float
    planned_rate: float | None
    achieved_rate: float | None  # of sending
    completed_rate: float | None  # of success, over `seconds`
    most_open: int
    send_delay: dict[str, float]
    client_lagged: bool
    failures: dict[str, int]
    warnings: list[str]


class Replay:
    def __init__(self, target: Target, workload: Workload) -> None:
        self._target, self._workload = target, workload
        self._open: set[asyncio.Task[None]] = set()
        self._lag = LagMeter()
        self._delays = array("d")  # of each call sent, from when it was due
        self._succeeded = self._most_open = self._faults_in_a_row = 0
        self._asked_tokens = self._generated_tokens = 0
        self._failures: Counter[str] = Counter()
        self._fault: LoadError | None = None
        self._stopped: LoadError | None = None

    async def warm_up(self) -> None:
        """Try the size of the largest call, so that a workload that does not fit fails now, not hours in."""
        largest = max(self._workload.arrivals, key=lambda call: call.input_tokens + call.output_tokens)
        output_tokens = min(largest.output_tokens, _WARM_UP_OUTPUT_TOKENS)
        input_tokens = largest.input_tokens + largest.output_tokens - output_tokens
        _, problem = await self._target.warm_up(input_tokens, output_tokens)
        if problem and problem.kind == "too_long":
            raise LoadError(
                f"The largest call has {largest.input_tokens:,} input and {largest.output_tokens:,} output "
                f"tokens; lower them with --max-input-tokens or --max-output-tokens. {problem}",
                problem.kind,
            )
        if problem and problem.is_of_set_up:
            raise problem

    async def run(self, on_end: Callable[[str], object]) -> None:
        """`on_end` gets a few words of progress as each call ends. If cancelled, so are the open calls."""
        self._on_end = on_end
        self._stop = asyncio.Event()
        with self._lag:
            tasks = asyncio.create_task(self._send_all()), asyncio.create_task(self._stop.wait())
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            finally:
                for pending in (unfinished := [*tasks, *self._open]):
                    pending.cancel()
                await asyncio.wait(unfinished)

    @property
    def problem(self) -> LoadError | None:
        """Why the run is not a measurement of the whole workload."""
        if self._failures and not self._succeeded:
            return LoadError(f"No call succeeded. {self._failures.most_common(1)[0][0]}")
        return self._stopped or self._fault

    def result(self) -> Result:
        target, arrivals, delays = self._target, self._workload.arrivals, np.array(self._delays)
        sent, errors = len(delays), self._failures.total()
        last_due = arrivals[sent - 1].at if sent else 0.0
        spread = np.quantile(delays, [0.5, 0.99, 1]).tolist() if sent else []
        lag_warning = _lateness(delays) or self._lag.warning()
        return Result(
            model=target.model,
            engine=target.engine,
            engine_version=target.version,
            warm_up_calls=target.warm_up_calls,
            planned=len(arrivals),
            sent=sent,
            succeeded=self._succeeded,
            errors=errors,
            unfinished=sent - self._succeeded - errors,
            seconds=self._lag.seconds,
            planned_rate=(sent - 1) / last_due if last_due else None,
            achieved_rate=(sent - 1) / (last_due + self._delays[-1]) if last_due else None,
            completed_rate=self._succeeded / self._lag.seconds if self._lag.seconds else None,
            most_open=self._most_open,
            send_delay=dict(zip(("p50", "p99", "max"), spread, strict=False)),
            client_lagged=lag_warning is not None,
            failures=dict(self._failures.most_common(_MOST_FAILURE_MESSAGES)),
            warnings=list(filter(None, [lag_warning, self._short_prompts(), self._short_replies()])),
        )

    async def _send_all(self) -> None:
        began_at = clock()
        for number, arrival in enumerate(self._workload.arrivals):
            due_at = began_at + arrival.at
            # One call for each turn of the loop would never catch up; all at once would keep replies waiting.
            if (early := due_at - clock()) > 0 or number % _MOST_AT_A_TURN == 0:
                await asyncio.sleep(max(early, 0))
            if len(self._open) >= MAX_OPEN_CALLS:
                self._give_up(f"the server is {MAX_OPEN_CALLS:,} calls behind. Lower --speed.")
                return
            self._open.add(task := asyncio.create_task(self._send(arrival, due_at)))
            task.add_done_callback(self._open.discard)
            self._most_open = max(self._most_open, len(self._open))
        await asyncio.gather(*self._open)

    async def _send(self, arrival: Arrival, due_at: float) -> None:
        self._delays.append(max(clock() - due_at, 0))
        call, problem = await self._target.send(
            arrival.input_tokens, arrival.output_tokens, tenant=arrival.tenant, due_at=due_at
        )
        if problem is None:
            self._succeeded += 1
            if call.reply.output_tokens:
                self._asked_tokens += arrival.output_tokens
                self._generated_tokens += call.reply.output_tokens
        else:
            self._failures[str(problem)] += 1
        if problem and problem.is_of_set_up:
            self._fault = problem
            self._faults_in_a_row += 1
            if self._faults_in_a_row == _HOPELESS_FAULTS:
                self._give_up(f"{_HOPELESS_FAULTS} calls in a row failed. {problem}")
        else:
            self._faults_in_a_row = 0
        failed = self._failures.total()
        self._on_end(f"Replaying: {len(self._open) - 1:,} open, {failed:,} failed")

    def _give_up(self, reason: str) -> None:
        self._stopped = LoadError(f"Stopped, because {reason}")
        self._stop.set()

    def _short_prompts(self) -> str | None:
        shortest = self._target.prompts.shortest
        short = sum(arrival.input_tokens < shortest for arrival in self._workload.arrivals)
        if not short:
            return None
        return f"Lengthened {counted(short, 'prompt')} to {shortest:,} tokens, the least the server counts."

    def _short_replies(self) -> str | None:
        if self._generated_tokens >= _SHORT_REPLY_SHARE * self._asked_tokens:
            return None
        return (
            f"The server ended its replies early, at {percent(self._generated_tokens / self._asked_tokens)} "
            "of the tokens asked for, so it had less to decode than the workload holds."
        )


def _lateness(delays: NDArray[np.float64]) -> str | None:
    late = int(np.count_nonzero(delays > _LATE_SECONDS))
    if late <= _LATE_SHARE * len(delays):
        return None
    return (
        f"This client lagged: {late:,} of {counted(len(delays), 'call')} left late, by up to "
        f"{duration(float(delays.max()))}. The delay is in their TTFT, as pool wait. Lower --speed, give the "
        "client an idle core, or split the workload among processes."
    )
