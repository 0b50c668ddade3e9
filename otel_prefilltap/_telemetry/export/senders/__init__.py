"""The ways in which a batch of spans leaves the process. Each makes one attempt; the outbox retries."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..spans import PlainSpan

# Raises ExportError or OSError. Returns how many of the spans the receiver rejected, though it took the rest.
Send = Callable[[Sequence[PlainSpan]], int]

NO_ANSWER = "no answer"


class ExportError(Exception):
    """`cause` is ours to word: a library's or a server's message may quote a credential."""

    def __init__(
        self, cause: str, *, retry: bool = False, retry_after: float = 0.0, too_large: bool = False
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.retry = retry
        self.retry_after = retry_after  # seconds, if the receiver asked for a pause
        self.too_large = too_large
