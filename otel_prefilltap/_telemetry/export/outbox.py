"""A bounded queue of whole calls, and the thread that sends them to one destination.

A call stays in the queue until the destination has taken it or refused it for good, so an outage loses
nothing until the queue is full. One batch is under way at a time. The thread runs only while there are calls.

The app's threads never wait for a lock here, so an exit can export whatever they were doing when it began.

The SDK's BatchSpanProcessor would not do: it drops single spans, which leaves holes in trees; gives a batch
up after ten seconds; reports a failed flush as done; and can hold up an exit for 30 seconds.
"""

import _thread
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count, islice
from math import ceil, inf
from random import SystemRandom
from typing import Any

from ..._guard import log_internal_error
from ..._process import clock, shutdown
from ..._process.threads import pause, start_thread
from ..exclusions import suppress_instrumentation
from ..running import Trace, running_traces
from ..tree import CallRecord
from ..variables import read_count
from .bell import Bell
from .destinations import Destination
from .listing import Listing
from .losses import NOT_ENCODED, QUEUE_FULL, REJECTED, Loss, LossLog
from .senders import NO_ANSWER, ExportError, Sender
from .spans import spans_of_call

SPANS_PER_CALL = 5  # the standard variables count spans
PROMPT_CALLS = 100  # so many are sent without waiting for the schedule, which leaves less for an exit to save
# Half of what gRPC receivers take by default, since a Collector on the way may add to each span.
MAX_BATCH_BYTES = 2 * 2**20
RETRY_BATCH_BYTES = MAX_BATCH_BYTES // 16  # after a failure, which a slow link may have caused
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 4.0
MAX_RETRY_AFTER_SECONDS = 600.0  # a receiver that asks for longer has more likely a wrong clock
_JITTER = (1.0, 1.5)  # of a pause, so that workers do not retry together; never under what was asked for
_LOOK_SECONDS = 1.0  # between looks at the calls under way
_YIELD_SECONDS = (
    0.005  # between two spans of a listing, so that a long one does not take the GIL from the app
)


class Outbox:
    has_exit_handler = False

    def __init__(self, destination: Destination, resource: Mapping[str, Any]) -> None:
        self.destination = destination
        self._connect = destination.load()
        self._resource = resource
        self._sender: Sender | None = None
        self._max_calls = read_count("OTEL_BSP_MAX_QUEUE_SIZE", 50_000) // SPANS_PER_CALL or 1
        self._batch_calls = read_count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 12_500) // SPANS_PER_CALL or 1
        self._delay_seconds = max(1, read_count("OTEL_BSP_SCHEDULE_DELAY", 1000)) / 1000
        # People browse a trace backend, where only calls belong. The others are read by a report.
        self._listing = Listing() if destination.is_file or destination.takes_unsampled else None
        self._losses = LossLog(destination.name)

        self._queue: dict[int, CallRecord] = {}  # by ticket, so that a waiter can tell when its calls are out
        self._tickets = count()
        self._has_thread = _thread.allocate_lock()
        self._bell = Bell()
        self._awaited = -1  # the last ticket that a flush waits for
        self._awaited_until = 0.0
        self._batch_bytes = MAX_BATCH_BYTES
        self._attempted_at = clock()
        self._failure: ExportError | None = None  # of the last attempt, if it is to be repeated
        self._backoff = self._jitter = 1.0
        self._give_up_at = inf
        shutdown.register(self)

    def start(self) -> None:
        """Called as a call begins, since Python 3.12 starts no thread once the interpreter is exiting."""
        if self._has_thread.acquire(False) and not start_thread(self._work):
            self._has_thread.release()

    def put(self, record: CallRecord) -> None:
        if len(self._queue) < self._max_calls:
            self._queue[next(self._tickets)] = record
        else:
            self._losses.add(1, f"{self._cause}, and {QUEUE_FULL}" if self._failure else QUEUE_FULL)
        self.start()
        if len(self._queue) == PROMPT_CALLS or self._give_up_at < inf:
            self._bell.ring()

    def start_flush(self, deadline: float) -> Callable[[], bool]:
        last = self._awaited = max(self._queue.copy(), default=-1)
        self._awaited_until = deadline
        self._bell.ring()
        while self._queue and not (self._has_thread.locked() or self._failure) and clock() < deadline:
            self._send_ended_calls()  # no thread could be started
        return lambda: last not in self._queue

    def give_up(self) -> None:
        self._remove(tickets := list(self._queue.copy()), len(tickets), self._cause)
        self._failure = None
        self._losses.report()

    def retire(self) -> None:
        """No more calls will begin, so send at once, and wait for no outage to end."""
        self._give_up_at = min(self._give_up_at, clock() + shutdown.EXPORT_SECONDS)
        self._bell.ring()

    def loss(self) -> Loss | None:
        return self._losses.total(len(self._queue), self._cause)

    @property
    def _cause(self) -> str:
        failure = self._failure
        return failure.cause if failure else NO_ANSWER

    def _running_calls(self) -> list[Trace]:
        return [each for each in running_traces() if self in each.outboxes]

    def _has_work(self) -> bool:
        return bool(self._queue or self._running_calls())

    def _is_urgent(self) -> bool:
        return self._give_up_at < inf or (self._awaited in self._queue and clock() < self._awaited_until)

    def _work(self) -> None:
        suppress_instrumentation()
        look_at = clock() + _LOOK_SECONDS
        self._attempted_at = clock()
        # It stays for one look at least, so that calls in a row do not start a thread each.
        while self._has_work() or (clock() < look_at and self._give_up_at == inf):
            self._bell.wait(min(self._send_at(), look_at) - clock())
            if self not in shutdown.all_exporters():  # in a forked child, since greenlets survive a fork
                return
            try:
                if clock() >= self._send_at():
                    self._send_ended_calls()
                if clock() >= look_at and self._has_work():
                    look_at = clock() + _LOOK_SECONDS
                    self._look_at_running_calls()
                if self._failure and max(clock(), self._send_at()) > self._give_up_at:
                    self.give_up()
                self._losses.report_unless_recent(len(self._queue), self._cause if self._failure else None)
            except Exception:
                log_internal_error("exporting")
                pause(MIN_RETRY_SECONDS)
        self._has_thread.release()
        if self._has_work():  # a call came just then, and found this thread still there
            self.start()

    def _send_at(self) -> float:
        """We back off less while a flush or an exit waits. `Retry-After` is obeyed regardless."""
        is_urgent = self._is_urgent()
        failure = self._failure
        if failure:
            asked = min(failure.retry_after, MAX_RETRY_AFTER_SECONDS)
            seconds = max(MIN_RETRY_SECONDS if is_urgent else self._backoff, asked) * self._jitter
        elif self._queue and (is_urgent or len(self._queue) >= PROMPT_CALLS):
            seconds = 0.0
        else:
            seconds = self._delay_seconds
        return self._attempted_at + seconds

    def _send_ended_calls(self) -> None:
        tickets, parts, size = [], list[Any](), 0
        failure = None
        rejected_spans = 0
        try:
            for ticket, record in islice(self._queue.copy().items(), self._batch_calls):
                sender = self._connected()
                try:
                    size += len(part := sender.encode(spans_of_call(record)))
                except Exception:  # left at the head of the queue, it would hold up all the others
                    self._remove([ticket], 1, NOT_ENCODED)
                    continue
                if parts and size > self._batch_bytes:
                    break
                tickets.append(ticket)
                parts.append(part)
            rejected_spans = self._connected().send(parts) if parts else 0
        except Exception as error:
            failure = ExportError.of(error)
        self._back_off(failure)
        if failure and failure.too_large and len(parts) > 1:
            self._batch_bytes = sum(map(len, parts)) // 2
        elif not self._failure:
            self._batch_bytes = min(2 * self._batch_bytes, MAX_BATCH_BYTES)
            lost = len(tickets) if failure else ceil(rejected_spans / SPANS_PER_CALL)
            self._remove(tickets, lost, failure.cause if failure else REJECTED)

    def _connected(self) -> Sender:
        """On this thread, in this process: connections must not cross a fork."""
        self._sender = self._sender or self._connect(self._resource)
        return self._sender

    def _back_off(self, failure: ExportError | None) -> None:
        self._backoff = min(2 * self._backoff, MAX_RETRY_SECONDS) if self._failure else MIN_RETRY_SECONDS
        self._attempted_at = clock()
        self._failure = failure if failure and failure.retry else None
        if self._failure:
            self._batch_bytes = min(self._batch_bytes, RETRY_BATCH_BYTES)
            self._jitter = SystemRandom().uniform(*_JITTER)

    def _look_at_running_calls(self) -> None:
        if finish_calls := shutdown.state.get().finish_calls:
            finish_calls(False)
        if self._listing and not self._failure:
            with suppress(Exception):  # a span that was not sent is due again at the next look
                for span in self._listing.due(self._running_calls()):
                    self._connected().send([self._connected().encode([span])])
                    if self._is_urgent():
                        break
                    pause(_YIELD_SECONDS)

    def _remove(self, tickets: list[int], lost: int, cause: str) -> None:
        """Some may have been given up, and counted, while they were being sent."""
        self._losses.add(min(lost, sum(ticket in self._queue for ticket in tickets)), cause)
        self._losses.report_unless_recent(0, None)  # before a flush can return
        for ticket in tickets:
            self._queue.pop(ticket, None)
