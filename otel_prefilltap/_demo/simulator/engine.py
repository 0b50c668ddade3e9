"""The engine model's scheduler in real time, with sleeps in place of a forward pass."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from ..._engine.cost import StepCost
from ..._engine.scheduler import Scheduler, SchedulerSettings
from ..._engine.waiting import Job
from .settings import Settings

# A step that the event loop ends later than this is not made up for, or the next ones would come in a burst.
_MAX_CATCH_UP_SECONDS = 0.005
_LOW = 1  # the scheduler gives priorities to tenants, so this one stands for all calls of low priority


class Generation:
    """One call's reply as it is made. Times are by `time.monotonic`."""

    def __init__(self, prompt_tokens: int, output_tokens: int, priority: int = 0) -> None:
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens
        self.job = Job(max(prompt_tokens, 1), output_tokens, tenant=_LOW if priority > 0 else 0)
        self.tokens = asyncio.Semaphore(0)  # released as each is made
        self.arrived_at = monotonic()


class Engine:
    def __init__(self, settings: Settings) -> None:
        self._scheduler = Scheduler(
            StepCost(settings.step_s, settings.prefill_s_per_token),
            SchedulerSettings(
                settings.token_budget,
                settings.slots,
                chunk_cap=settings.chunk_cap,
                low_priority=frozenset([_LOW]),
            ),
        )
        self._generations: dict[Job, Generation] = {}
        self._stepping: asyncio.Task[None] | None = None

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """Generate its tokens for as long as the block lasts."""
        self._generations[generation.job] = generation
        self._scheduler.submit(generation.job, generation.arrived_at)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        try:
            yield
        finally:
            del self._generations[generation.job]
            self._scheduler.cancel(generation.job, monotonic())

    async def _step_until_idle(self) -> None:
        now = monotonic()
        while self._scheduler.busy:
            now = self._scheduler.step(max(now, monotonic() - _MAX_CATCH_UP_SECONDS))
            await asyncio.sleep(now - monotonic())
            for job in self._scheduler.given_a_token():
                if job in self._generations:
                    self._generations[job].tokens.release()
