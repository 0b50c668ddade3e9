"""Count the calls that did not reach a destination, and say so in the log."""

import re
from collections import Counter
from dataclasses import dataclass
from math import inf

from ..._guard import warn
from ..._process import clock, shutdown
from .senders import NO_ANSWER

QUEUE_FULL = "the queue was full"
REJECTED = "rejected by the receiver"
NOT_ENCODED = "not valid OTLP"

_GRACE_SECONDS = 10.0  # a collector's restart is no news, and a short script reports once, at its exit
_REPEAT_SECONDS = 3600.0
_REMEDIES = {
    r"HTTP 40[13]|UNAUTHENTICATED|PERMISSION_DENIED": "Check the credentials in OTEL_EXPORTER_OTLP_HEADERS.",
    r"HTTP (30.|404|405|415)|UNIMPLEMENTED|web page": (
        "What answers there does not take OTLP traces, which usually go to port 4318."
    ),
    r"refused|unknown host|UNAVAILABLE": (
        "Check that an OTLP receiver listens there, or use "
        "instrument(endpoint=...), instrument(file='traces.jsonl') or OTEL_EXPORTER_OTLP_ENDPOINT."
    ),
    r"TLS": "Check http against https, and OTEL_EXPORTER_OTLP_CERTIFICATE.",
    r"broken": "If the receiver speaks gRPC, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc.",
    NO_ANSWER: "It is too slow, or cannot be reached. The last batch may have arrived.",
    r"HTTP (408|429|50[234])": "The receiver is overloaded, or down.",
    r"No space|quota|No such file|denied|Read-only": "Check its folder and the free space.",
    QUEUE_FULL: "OTEL_BSP_MAX_QUEUE_SIZE makes it longer.",
}


@dataclass(frozen=True)
class Loss:
    """The calls that one destination lacks."""

    destination: str
    by_cause: Counter[str]

    @property
    def calls(self) -> int:
        return self.by_cause.total()

    @property
    def cause(self) -> str:
        if len(self.by_cause) == 1:
            return next(iter(self.by_cause))
        return "; ".join(f"{calls}: {cause}" for cause, calls in self.by_cause.most_common())

    def describe(self, what: str) -> str:
        remedy = _remedy(self.by_cause.most_common(1)[0][0])
        return f"{what} did not reach {self.destination} ({self.cause}). {remedy}".strip()


def _remedy(cause: str) -> str:
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause)), "")


class LossLog:
    """Logs a destination's total when it has grown: hourly at most while the app runs, and at the end."""

    def __init__(self, destination: str) -> None:
        self._destination = destination
        self._lost: Counter[str] = Counter()
        self._reported = 0
        self._failing_since = inf
        self._quiet_until = -inf

    def add(self, calls: int, cause: str) -> None:
        if calls:
            self._lost[cause] += calls
            shutdown.state.get().has_failed = True

    def total(self, waiting: int = 0, cause: str = NO_ANSWER) -> Loss | None:
        """With those still `waiting`, as if they were given up now."""
        lost = Counter(dict(self._lost)) + Counter({cause: waiting})
        return Loss(self._destination, lost) if lost else None

    def report(self) -> None:
        loss = self.total()
        if loss and loss.calls > self._reported:
            self._reported = loss.calls
            self._warn(loss.describe(f"{loss.calls} call(s)"))

    def report_unless_recent(self, waiting: int, cause: str | None) -> None:
        """Called regularly. `cause` is why the `waiting` calls cannot be sent, if they cannot."""
        now = clock()
        if now >= self._quiet_until:
            self.report()
        self._failing_since = min(self._failing_since, now) if waiting and cause else inf
        if cause and now >= max(self._failing_since + _GRACE_SECONDS, self._quiet_until):
            where = f"{self._destination} ({cause})"
            remedy = _remedy(cause)
            self._warn(f"cannot export to {where}. Calls are kept, and sent later. {remedy}")

    def _warn(self, message: str) -> None:
        self._quiet_until = clock() + _REPEAT_SECONDS
        warn(message)
