"""A bounded queue of whole calls, and the thread that sends them to one destination.

A call stays in the queue until the destination has taken it or refused it for good, so an outage loses
nothing until the queue is full. One batch is under way at a time. Its size doubles while there is a backlog,
which is how a distant collector is kept up with.

The SDK's BatchSpanProcessor would not do: it drops single spans, which leaves holes in trees; gives a batch
up after ten seconds; reports a failed flush as done; and can hold up an exit for 30 seconds.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from math import ceil
from threading import Condition, Thread
from time import monotonic
from typing import Any

from ..._guard import log_internal_error
from ..._process import shutdown
from ..._process.threads import start_thread
from ..exclusions import suppress_instrumentation
from ..tree import CallRecord
from .destinations import Destination
from .losses import QUEUE_FULL, REJECTED, Loss, LossLog
from .senders import NO_ANSWER, ExportError, Send
from .spans import PlainSpan, spans_of_ended_calls, spans_of_running_calls

SPANS_PER_CALL = 5  # the standard variables count spans
FIRST_BATCH_CALLS = 100  # about 150 KB, which even a new connection to a distant collector sends quickly
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 4.0
MAX_RETRY_AFTER_SECONDS = 600.0  # a receiver that asks for longer has more likely a wrong clock
_MAX_BATCH_SPANS = 12_500  # just under the 4 MiB that gRPC receivers take by default
SLOW_BATCH_SECONDS = 5.0  # what an exit allows each further batch, once the destination has taken one
# Calls that have run this long are listed, this often. So each is seen within twice that.
LISTING_SECONDS = 2.0
MAX_LISTED_PER_REQUEST = 1000  # about 1 MB


class QueueLimits:
    def __init__(self) -> None:
        self.queued_calls = _read_number("OTEL_BSP_MAX_QUEUE_SIZE", 50_000, SPANS_PER_CALL)
        # Under 2 MB, where gRPC receivers take 4.
        self.batch_calls = _read_number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", _MAX_BATCH_SPANS, SPANS_PER_CALL)
        self.delay_seconds = _read_number("OTEL_BSP_SCHEDULE_DELAY", 1000, 1) / 1000


def _read_number(variable: str, default: int, divisor: int) -> int:
    value = os.environ.get(variable, "").strip() or str(default)
    if not value.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {value!r}")
    return max(1, int(value) // divisor)


class Outbox:
    def __init__(
        self,
        destination: Destination,
        resource: Mapping[str, Any],
        limits: QueueLimits,
        running_calls: Callable[[Outbox, float], list[CallRecord]],
    ) -> None:
        self.destination = destination
        self._resource = resource
        self._limits = limits
        self._running_calls = running_calls  # those for this outbox that have run so many seconds
        self._losses = LossLog(destination)
        self._send: Send | None = None
        self._thread: Thread | None = None

        self._changed = Condition()
        self._queue: deque[CallRecord] = deque()
        self._removed = 0  # calls that have left the queue, ever
        self._awaited = 0  # somebody waits until that many have
        self._max_batch = min(limits.batch_calls, limits.queued_calls)
        self._batch = self._first_batch = min(FIRST_BATCH_CALLS, self._max_batch)
        self._failure: ExportError | None = None  # of the last attempt, if it is to be repeated
        self._retry_seconds = MIN_RETRY_SECONDS
        self._progress_at = self._hurry_until = float("-inf")
        self._retired_at: float | None = None
        self._is_stalled = False  # a wait ran out, and nothing has been taken since

    def start(self) -> None:
        """Called as a call begins, since Python 3.12 starts no thread once the interpreter is exiting."""
        if self._thread is None:
            with self._changed, suppress(RuntimeError):
                self._thread = self._thread or start_thread(self._work)

    def put(self, record: CallRecord) -> None:
        with self._changed:
            if len(self._queue) < self._limits.queued_calls:
                self._queue.append(record)
            else:
                self._losses.add(1, f"{self._cause}, and {QUEUE_FULL}" if self._failure else QUEUE_FULL)
            if len(self._queue) == self._first_batch or self._retired_at:
                self._changed.notify_all()
        self.start()
        if shutdown.has_exited():
            self.drain(monotonic() + shutdown.GIVE_UP_SECONDS, last_chance=True)

    def wake(self, deadline: float = 0.0) -> int:
        """Return the number of calls that will have left the queue, once those now in it have."""
        with self._changed:
            self._awaited = self._removed + len(self._queue)
            self._hurry_until = max(deadline, monotonic() + shutdown.GIVE_UP_SECONDS)
            self._changed.notify_all()
            return self._awaited

    def flush(self, deadline: float) -> bool:
        flushed = self._wait(self.wake(deadline), deadline)
        self._losses.report_unless_recent()
        return flushed

    def drain(self, deadline: float, *, last_chance: bool) -> None:
        """Wait for the queued calls, past the deadline for as long as the destination keeps taking them."""
        self._send_if_no_thread_can()
        awaited, began_at = self.wake(), monotonic()
        if len(self._queue) > self._first_batch:  # the sending of this backlog began before the wait
            began_at -= shutdown.GIVE_UP_SECONDS
        if self._is_stalled:  # as when an exit follows `uninstrument()`: the waits must not add up
            deadline = min(deadline, monotonic() + MIN_RETRY_SECONDS)
        while not self._wait(awaited, deadline):
            is_working = self._progress_at > began_at and not self._failure
            deadline = self._progress_at + (SLOW_BATCH_SECONDS if is_working else shutdown.GIVE_UP_SECONDS)
            if monotonic() >= deadline:
                self._is_stalled = True
                if last_chance or self._failure:
                    self._give_up()
                break
        self._losses.report()

    def retire(self) -> None:
        """No more calls will begin, so let the thread go when it has nothing to do."""
        self._retired_at = self._retired_at or monotonic()
        self.wake()

    def loss(self) -> Loss | None:
        return self._losses.total(len(self._queue), self._cause)

    @property
    def _cause(self) -> str:
        failure = self._failure
        return failure.cause if failure else NO_ANSWER

    def _send_if_no_thread_can(self) -> None:
        with self._changed:
            if self._queue:
                self.start()
            while self._queue and not self._thread and not self._failure:
                self._send_ended_calls()

    def _wait(self, awaited: int, deadline: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._removed >= awaited, deadline - monotonic())

    def _is_due(self) -> bool:
        return (
            len(self._queue) >= self._first_batch or self._awaited > self._removed or bool(self._retired_at)
        )

    def _work(self) -> None:
        suppress_instrumentation()
        sent_at = listed_at = monotonic()
        while True:
            with self._changed:
                send_at, list_at = sent_at + self._limits.delay_seconds, listed_at + LISTING_SECONDS
                is_due = self._changed.wait_for(self._is_due, min(send_at, list_at) - monotonic())
                if self._retired_at and not self._queue:
                    self._thread = None
                    break
            now = monotonic()
            try:
                shutdown.finish_dropped_calls()
                if is_due or now >= send_at or self._failure:
                    sent_at = now
                    self._send_ended_calls()
                if now >= list_at:
                    listed_at = now
                    self._send_running_calls()
                self._losses.report_lasting_trouble(len(self._queue), self._cause if self._failure else None)
            except Exception:
                log_internal_error("exporting")
            if self._failure:
                self._wait_to_retry(self._failure)
        self._losses.report()

    def _send_ended_calls(self) -> None:
        with self._changed:
            batch, first = list(islice(self._queue, self._batch)), self._removed
        if not batch:
            self._failure = None
            return
        try:
            rejected_spans = self._attempt(spans_of_ended_calls, batch)
            self._losses.add(min(len(batch), ceil(rejected_spans / SPANS_PER_CALL)), REJECTED)
            if len(batch) == self._batch:
                # A receiver that is short of memory also says "too large", so the cap slowly recovers.
                self._max_batch = min(self._max_batch + 1, self._limits.batch_calls)
                self._batch = min(2 * self._batch, self._max_batch)
        except ExportError as error:
            if error.too_large and len(batch) > 1:
                self._batch = self._max_batch = len(batch) // 2
                self._progress_at = monotonic()
                return
            if error.retry:
                self._batch = min(self._batch, self._first_batch)
                return
            if self._removed == first:  # or they were given up, and counted, meanwhile
                self._losses.add(len(batch), error.cause)
        self._progress_at, self._is_stalled = monotonic(), False
        self._remove_up_to(first + len(batch))

    def _send_running_calls(self) -> None:
        """A listing that fails is not kept: the next one replaces it."""
        records = [] if self._failure else self._running_calls(self, LISTING_SECONDS)
        with suppress(ExportError):
            for first in range(0, len(records), MAX_LISTED_PER_REQUEST):
                self._attempt(spans_of_running_calls, records[first : first + MAX_LISTED_PER_REQUEST])

    def _attempt(
        self, to_spans: Callable[[list[CallRecord]], list[PlainSpan]], batch: list[CallRecord]
    ) -> int:
        try:
            # Connected on this thread, in this process: connections must not cross a fork.
            self._send = self._send or self.destination.connect(self._resource)
            rejected_spans = self._send(to_spans(batch))
        except ExportError as error:
            failure = error
        except OSError as error:  # such as a full disk
            failure = ExportError(error.strerror or type(error).__name__, retry=True)
        except Exception as error:
            failure = ExportError(type(error).__name__)
        else:
            self._failure, self._retry_seconds = None, MIN_RETRY_SECONDS
            return rejected_spans
        self._failure = failure if failure.retry else None
        raise failure

    def _wait_to_retry(self, failure: ExportError) -> None:
        """Back off, but less while a flush or an exit waits. `Retry-After` is obeyed regardless."""
        pause = max(MIN_RETRY_SECONDS, min(failure.retry_after, MAX_RETRY_AFTER_SECONDS))
        if self._retired_at and monotonic() + pause > self._retired_at + shutdown.GIVE_UP_SECONDS:
            self._give_up()  # the app has moved on from this destination
            return
        with self._changed:
            self._changed.wait_for(lambda: self._retired_at and not self._queue, pause)
            self._changed.wait_for(lambda: monotonic() < self._hurry_until, self._retry_seconds - pause)
        self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)

    def _give_up(self) -> None:
        with self._changed:
            self._losses.add(len(self._queue), self._cause)
            self._remove_up_to(self._removed + len(self._queue))

    def _remove_up_to(self, removed: int) -> None:
        with self._changed:
            while self._removed < removed:
                self._queue.popleft()
                self._removed += 1
            self._changed.notify_all()
