"""Our own export: an outbox for each destination, in each process."""

from __future__ import annotations

from collections.abc import Callable

from ..._process import PerProcess
from ..tree import CallRecord
from .destinations import Destination
from .ids import IdSource
from .outbox import Outbox, QueueLimits
from .resource import process_resource


class Pipeline:
    def __init__(
        self,
        destinations: list[Destination],
        service_name: str | None,
        app_provider: object,
        running_calls: Callable[[Outbox, float], list[CallRecord]],
    ) -> None:
        self.destinations = destinations
        self.ids = IdSource()
        self._service_name = service_name
        self.use_resource_of(app_provider)
        limits = QueueLimits()
        # One each, so that a collector that is down does not hold up a file.
        self.outboxes = PerProcess(
            lambda: [Outbox(each, self._resource.get(), limits, running_calls) for each in destinations]
        )

    def use_resource_of(self, app_provider: object) -> None:
        """For the outboxes that are not made yet. They are made by a process's first call."""
        self._resource = process_resource(self._service_name, app_provider)

    def outboxes_for_call(self, *, sampled: bool) -> list[Outbox]:
        outboxes = [each for each in self.outboxes.get() if sampled or each.destination.takes_unsampled]
        for outbox in outboxes:
            outbox.start()
        return outboxes
