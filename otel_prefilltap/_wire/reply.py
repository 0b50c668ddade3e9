"""What a reply has said so far, in the same terms for every API."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import msgspec

from .values import code, count, dig, text

MAX_CHOICES = 128
_ERROR_KINDS = ("code", "type", "status", "error_type", "http_status_code")


class Output(IntEnum):
    """The kind of output in one event. An event with both kinds counts as an answer."""

    NONE = 0
    REASONING = 1
    ANSWER = 2


class Reply(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    engine: str | None = None
    replica: str | None = None
    request_id: str | None = None  # the provider's, from a header
    finish_reasons: dict[int, str] = {}
    done: bool = False  # the terminal event came, or a whole document
    deferred: bool = False  # it only acknowledges a job, whose result is fetched later
    error: str | None = None
    sequences: int = 1  # how many it has shown; a batch of prompts has more than the request's `n`
    answered: bool = False  # some output was not reasoning

    input_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # reasoning included
    output_by_choice: dict[int, int] = {}  # where each choice has a count of its own
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_miss_reason: str | None = None  # in the provider's own word, where the app asked for one
    reasoning_tokens: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    acceptance_rate: float | None = None

    reasoning_streamed: bool = False  # token by token, as opposed to a summary of it
    reasoning_hinted: bool = False  # by a summary, a signature or an encrypted block
    worked_unseen: bool = False  # other work before the first output, such as a search that the server ran
    ran_tools: bool = False  # the server ran a tool itself, so not every pause in the stream is decoding

    timings: dict[str, float] = {}  # seconds, by the figures of `fields.py`
    timing_headers: dict[str, list[str]] = {}

    @property
    def reasoned_unseen(self) -> bool:
        """The model reasoned without streaming it, so the wait for the first token includes decoding."""
        if self.reasoning_streamed:
            return False
        return self.reasoning_hinted if self.reasoning_tokens is None else self.reasoning_tokens > 0

    def identify(self, id: Any, model: Any) -> None:
        self.id = self.id or text(id)
        self.model = self.model or text(model)

    def finish(self, reason: Any, index: Any = 0) -> None:
        """Record that a choice exists and, if there is a `reason`, that it has ended."""
        if index and type(index) is int:
            self.sequences = max(self.sequences, min(index + 1, MAX_CHOICES))
        if reason and len(self.finish_reasons) < MAX_CHOICES:
            self.finish_reasons[count(index) or 0] = code(reason) or "_OTHER"

    def fail(self, error: Any) -> None:
        """Record an error object's code. Its message may quote the prompt, so it is never kept."""
        if self.error in (None, "_OTHER"):
            kinds = (code(dig(error, key)) for key in _ERROR_KINDS)
            self.error = next((kind for kind in kinds if kind not in (None, "error")), "_OTHER")

    def set_counts(self, **counts: Any) -> None:
        """Record token counts. Servers repeat them cumulatively, so the last one wins."""
        for name, value in counts.items():
            if value is not None and count(value) is not None:
                setattr(self, name, value)

    def set_input(self, uncached: Any, cached: Any, written: Any) -> None:
        """From an API whose count of input tokens leaves out those read from the cache or written to it."""
        self.set_counts(cached_tokens=cached, cache_write_tokens=written)
        if count(uncached) is not None:
            self.input_tokens = uncached + (self.cached_tokens or 0) + (self.cache_write_tokens or 0)

    def set_choice_tokens(self, index: Any, output_tokens: Any) -> bool:
        """Record one choice's count, and return whether it may have grown. Call `set_counts` first."""
        choice, tokens, known = count(index) or 0, count(output_tokens), self.output_by_choice
        if tokens is None or choice >= MAX_CHOICES:
            return True
        before = known.get(choice)
        known[choice] = tokens
        self.output_tokens = sum(known.values())
        if len(known) > 1:  # they may share one prompt or each have their own
            self.input_tokens = self.cached_tokens = self.reasoning_tokens = None
        return tokens != before

    def drop_contradictions(self) -> None:
        """Where a part exceeds its total, the server counts in some other way than we report."""
        if (self.cached_tokens or 0) > (self.input_tokens or 0):
            self.input_tokens = None
        if (self.reasoning_tokens or 0) > (self.output_tokens or 0):
            self.output_tokens = None
        if self.drafted_tokens is not None and (self.accepted_tokens or 0) > self.drafted_tokens:
            self.accepted_tokens = self.drafted_tokens = None
        elif self.drafted_tokens and self.accepted_tokens is not None:  # the counts outrank a rate
            self.acceptance_rate = self.accepted_tokens / self.drafted_tokens
        if self.sequences > 1:
            self.timings.pop("per_token", None)
