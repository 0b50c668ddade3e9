"""A bounded queue of whole trees, and the thread that exports them to one place.

The SDK's BatchSpanProcessor drops single spans, which leaves holes in trees; ignores the timeout of a
flush; reports a failed one as done; and can hold up an exit for 30 seconds.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Sequence
from threading import Condition, Thread
from time import monotonic, thread_time
from typing import Any

from opentelemetry import context

from ... import _process as process
from ..._guard import log
from .otlp import THREAD_NAME

_SPANS_PER_TREE = 5
_QUIET_SECONDS = 3600.0
_PRECARIOUS_SECONDS = 0.5
# A backlog that is being taken promptly is worth holding up an exit for: it is no fault of the collector's.
_PROMPT_SECONDS = 0.25
_LONGEST_DRAIN_SECONDS = 20.0


class Limits:
    def __init__(self) -> None:
        self.queued_trees = _setting("OTEL_BSP_MAX_QUEUE_SIZE", 50_000, _SPANS_PER_TREE)
        self.batch_trees = min(
            _setting("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512, _SPANS_PER_TREE), self.queued_trees
        )
        self.delay_seconds = _setting("OTEL_BSP_SCHEDULE_DELAY", 1000, 1) / 1000


def _setting(variable: str, default: int, divisor: int) -> int:
    value = os.environ.get(variable, "").strip() or str(default)
    if not value.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {value!r}")
    return max(1, int(value) // divisor)


class Outbox:
    def __init__(
        self, export: Callable[[Sequence[Any]], bool], place: str, remedy: str, limits: Limits
    ) -> None:
        self._export = export
        self._place = place
        self._remedy = remedy
        self._limits = limits
        self._changed = Condition()
        self._trees: deque[Any] = deque()
        self._thread: Thread | None = None
        self._owner: object = None
        self._retired = False
        self._accepted = self._settled = self._wanted = 0
        self._dropped = self._dropped_at_flush = 0
        self._overflowed = False
        self._prompt_seconds = 0.0  # spent on batches that were taken promptly
        self._healthy = True
        self._quiet_until = float("-inf")

    def start(self) -> None:
        """Called as a call begins, since no thread can be started once the interpreter is exiting."""
        if self._thread is None:
            with self._changed:
                if self._thread is None:
                    thread = Thread(target=self._work, name=THREAD_NAME, daemon=True)
                    thread.start()
                    self._thread = thread

    def put(self, tree: Any) -> None:
        with self._changed:
            if len(self._trees) >= self._limits.queued_trees:
                self._dropped += 1
                self._overflowed = True
            else:
                self._trees.append(tree)
                self._accepted += 1
                if len(self._trees) == self._limits.batch_trees or self._retired:
                    self._changed.notify_all()
        self.start()
        if process.may_exit_without_atexit and self._healthy:
            self._healthy = self._wait(monotonic() + _PRECARIOUS_SECONDS)

    def wake(self) -> None:
        with self._changed:
            self._wanted = self._accepted
            self._changed.notify_all()

    def flush(self, deadline: float) -> bool:
        settled = self._wait(deadline)
        dropped, self._dropped_at_flush = self._dropped - self._dropped_at_flush, self._dropped
        return settled and not dropped

    def retire(self, owner: object) -> None:
        self._owner, self._retired = owner, True  # kept alive, and so flushed, for as long as the thread runs
        self.wake()

    def shut_down(self, deadline: float) -> None:
        credited, latest = self._prompt_seconds, deadline + _LONGEST_DRAIN_SECONDS
        while not self._wait(deadline):
            earned = self._prompt_seconds - credited
            credited, deadline = credited + earned, min(deadline + earned, latest)
            if monotonic() >= deadline:
                self._healthy = False
                self._tell("could not export", unsent=self._accepted - self._settled)
                break
        if lost := self._dropped + self._accepted - self._settled:
            log.info("otel-prefilltap: in all, %d traced calls did not reach %s", lost, self._place)

    def _wait(self, deadline: float) -> bool:
        self.wake()
        with self._changed:
            wanted = self._wanted
            return self._changed.wait_for(lambda: self._settled >= wanted, deadline - monotonic())

    def _is_due(self) -> bool:
        return len(self._trees) >= self._limits.batch_trees or self._wanted > self._settled or self._retired

    def _work(self) -> None:
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, self._limits.delay_seconds)
                size = min(len(self._trees), self._limits.batch_trees)
                batch = [self._trees.popleft() for _ in range(size)]
                if not batch and self._retired:
                    self._thread = None
                    return
            if batch:
                self._send(batch)

    def _send(self, batch: list[Any]) -> None:
        reason, started_at, cpu_at_start = "", monotonic(), thread_time()
        try:
            exported = self._export(batch)
        except Exception as error:
            exported, reason = False, f" ({getattr(error, 'strerror', None) or type(error).__name__})"
        took = monotonic() - started_at
        if not exported:
            self._tell("could not export", unsent=len(batch), reason=reason)
        elif self._overflowed:
            self._overflowed = False
            self._tell("cannot keep up with exporting")
        with self._changed:
            self._healthy = exported and took < _PRECARIOUS_SECONDS
            if not exported:
                self._dropped += len(batch)
            elif took - (thread_time() - cpu_at_start) < _PROMPT_SECONDS:
                self._prompt_seconds += took
            self._settled += len(batch)
            self._changed.notify_all()

    def _tell(self, trouble: str, *, unsent: int = 0, reason: str = "") -> None:
        if monotonic() >= self._quiet_until:
            self._quiet_until = monotonic() + _QUIET_SECONDS
            log.warning(
                "otel-prefilltap: %s spans to %s%s; dropped the traces of %d call(s) so far. %s",
                *(trouble, self._place, reason, self._dropped + unsent, self._remedy),
            )
