"""Continuous batching with sleeps in place of a model.

Each step admits waiting calls to the free slots, prefills their whole prompts and gives every running call
one token. So a call queues for a slot or for the step in progress, and a long prompt stalls the others.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

from .settings import Settings


@dataclass(eq=False)
class Call:
    prompt_tokens: int
    output_tokens: int
    tokens: asyncio.Queue[int] = field(default_factory=asyncio.Queue)  # the index of each token made
    generated: int = 0
    abandoned: bool = False
    arrived_at_s: float = field(default_factory=monotonic)
    scheduled_at_s: float = 0.0
    first_token_at_s: float = 0.0
    last_token_at_s: float = 0.0

    def emit_token(self, now_s: float) -> None:
        if not self.generated:
            self.first_token_at_s = now_s
        self.last_token_at_s = now_s
        self.tokens.put_nowait(self.generated)
        self.generated += 1


class Engine:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._waiting: deque[Call] = deque()
        self._running: list[Call] = []
        self._loop: asyncio.Task[None] | None = None

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Generate the call's tokens for as long as the block lasts."""
        self._waiting.append(call)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run_until_idle())
        try:
            yield
        finally:
            call.abandoned = True

    async def _run_until_idle(self) -> None:
        while self._waiting or self._running:
            prefill_s = self._admit() * self._settings.prefill_s_per_token
            await asyncio.sleep(self._settings.step_s + prefill_s)
            now_s = monotonic()
            for call in self._running:
                call.emit_token(now_s)
            self._running = [c for c in self._running if c.generated < c.output_tokens and not c.abandoned]

    def _admit(self) -> int:
        """Fill the free slots, and return how many prompt tokens that brings."""
        prompt_tokens = 0
        while self._waiting and len(self._running) < self._settings.slots:
            call = self._waiting.popleft()
            if not call.abandoned:
                call.scheduled_at_s = monotonic()
                prompt_tokens += call.prompt_tokens
                self._running.append(call)
        return prompt_tokens
