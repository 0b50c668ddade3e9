"""Send a workload's calls when they are due, whether or not the earlier ones have been answered."""

import asyncio
from array import array
from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import numpy as np

from ..._process import clock
from ..._show.status import ProgressBar
from ..._text import counted, percent
from ..._types import Json
from ..client.errors import LoadError
from ..client.target import Target
from ..figures.tally import OUTPUT_TOKENS, Tally, cancel_all
from ..figures.warnings import SHORT_REPLY_SHARE, lag_warning
from ..workload.arrivals import Workload

MAX_OPEN_CALLS = 20_000
# One call for each turn of the event loop would never catch up; all at once would keep replies waiting.
_MAX_CALLS_A_TURN = 32
_MAX_PERMANENT_ERRORS = 20  # in a row
_MAX_FAILURE_MESSAGES = 5


class OpenLoop:
    def __init__(self, target: Target, workload: Workload, tenant_limits: Mapping[str, int]) -> None:
        self.tally = Tally()
        self._target, self._calls, self._block_tokens = target, workload.calls, workload.block_tokens
        self._limits = {tenant: asyncio.Semaphore(calls) for tenant, calls in tenant_limits.items()}
        self._open: set[asyncio.Task[None]] = set()
        self._delays = array("d")  # of each call sent, from when it was due
        self._max_open = self._errors_in_a_row = self._asked_tokens = 0

    async def run(self, bar: ProgressBar) -> None:
        """Raises `LoadError` if it gives up. Then, and if it is cancelled, so are the open calls."""
        self._gave_up = asyncio.get_running_loop().create_future()
        sending = asyncio.create_task(self._send_all(bar))
        with self.tally.timing():
            try:
                await next(asyncio.as_completed([sending, self._gave_up]))
            finally:
                self._gave_up.cancel()
                await cancel_all([sending, *self._open])

    def result(self) -> Json:
        """Times are in seconds, rates in calls a second, and None is not known."""
        tally = self.tally
        delays = self._delays
        sent = len(delays)
        seconds = tally.seconds
        last_due = self._calls.at[sent - 1] if sent else 0.0
        spread = np.percentile(delays, [50, 99, 100]).tolist() if sent else []
        return {
            **self._target.facts,
            "planned": len(self._calls),
            "sent": sent,
            "succeeded": tally.succeeded,
            "errors": tally.errors,
            "unfinished": sent - tally.sent,
            "seconds": seconds,
            "planned_rate": (sent - 1) / last_due if last_due else None,
            "achieved_rate": (sent - 1) / (last_due + delays[-1]) if last_due else None,
            "completed_rate": tally.succeeded / seconds,
            "most_open": self._max_open,
            "send_delay": dict(zip(("p50", "p99", "max"), spread, strict=False)),
            "client_lagged": tally.longest_lag is not None,
            "failures": dict(tally.failures.most_common(_MAX_FAILURE_MESSAGES)),
            "warnings": list(self._warnings()),
        }

    async def _send_all(self, bar: ProgressBar) -> None:
        began_at = clock()
        for number, due_at in enumerate((began_at + self._calls.at).tolist()):
            if (early := due_at - clock()) > 0 or number % _MAX_CALLS_A_TURN == 0:
                await asyncio.sleep(max(early, 0))
            if len(self._open) >= MAX_OPEN_CALLS:
                raise LoadError(
                    f"Stopped, because the server is {MAX_OPEN_CALLS:,} calls behind. Lower --speed."
                )
            self._open.add(task := asyncio.create_task(self._send(number, due_at, bar)))
            task.add_done_callback(self._open.discard)
            self._max_open = max(self._max_open, len(self._open))
        await asyncio.gather(*self._open)

    async def _send(self, number: int, due_at: float, bar: ProgressBar) -> None:
        target = self._target
        ready_at = clock()
        calls = self._calls
        tenant = calls.tenant[number]
        output_tokens = int(calls.output_tokens[number])
        self._delays.append(max(ready_at - due_at, 0))
        async with self._limits.get(tenant, nullcontext()):
            held_seconds = clock() - ready_at
            prompt = target.prompts.make(
                int(calls.input_tokens[number]), calls.block_ids(number), self._block_tokens
            )
            call, error = sent = await target.sender.send(
                target.model, prompt, output_tokens, tenant=tenant or None, due_at=due_at
            )
        self.tally.add(sent, held_seconds)
        if not error and call.reply.output_tokens:
            self._asked_tokens += output_tokens
        self._errors_in_a_row = self._errors_in_a_row + 1 if error and error.is_permanent else 0
        if self._errors_in_a_row == _MAX_PERMANENT_ERRORS and not self._gave_up.done():
            reason = f"Stopped, because {_MAX_PERMANENT_ERRORS} calls in a row failed. {error}"
            self._gave_up.set_exception(LoadError(reason))
        bar.advance(f"Replaying: {len(self._open) - 1:,} open, {self.tally.errors:,} failed")

    def _warnings(self) -> Iterator[str]:
        if (lag := self.tally.longest_lag) is not None:
            yield lag_warning(lag)
        least = self._target.prompts.shortest
        if short := int(np.count_nonzero(self._calls.input_tokens < least)):
            yield f"Lengthened {counted(short, 'prompt')} to {least:,} tokens, the least the server counts."
        if (generated := sum(self.tally.values[OUTPUT_TOKENS])) < SHORT_REPLY_SHARE * self._asked_tokens:
            yield (
                f"The server ended its replies early, at {percent(generated / self._asked_tokens)} "
                "of the tokens asked for, so it had less to decode than the workload holds."
            )
