"""The ways in which a batch of spans leaves the process. Each makes one attempt; the outbox retries."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, Protocol

from ...tree import PlainSpan

NO_ANSWER = "no answer"


class Sender(Protocol):
    def encode(self, spans: Sequence[PlainSpan]) -> Sized:
        """One call's part of a batch."""

    def send(self, parts: list[Any]) -> int:
        """Return how many spans the receiver rejected, though it took the rest."""


@dataclass(eq=False)
class ExportError(Exception):
    """`cause` is ours to word: a library's or a server's message may quote a credential."""

    cause: str
    retry: bool = False
    retry_after: float = 0.0  # seconds, if the receiver asked for a pause
    too_large: bool = False

    @classmethod
    def of(cls, error: Exception) -> ExportError:
        """Only a receiver's answer refuses calls for good. Other trouble, such as a full disk, may pass."""
        if isinstance(error, ExportError):
            return error
        return cls((isinstance(error, OSError) and error.strerror) or type(error).__name__, retry=True)
