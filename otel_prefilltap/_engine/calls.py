"""Calls as a table of arrays. Each kind of table adds columns to the one before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from .arrays import Array

Table = TypeVar("Table", bound="Columns")
SomeCalls = TypeVar("SomeCalls", bound="EngineCalls")


@dataclass
class Columns:
    """Arrays of one length. Indexing the table indexes them all."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self: Table, keep: Array | slice) -> Table:
        return type(self)(*(column[keep] for column in vars(self).values()))


def joined(parts: Sequence[Table]) -> Table:
    return type(parts[0])(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))


@dataclass
class Arrivals(Columns):
    """What is sent to an engine, in any order."""

    at: Array  # seconds
    prompt: Array  # tokens, including those that are cached
    cached: Array
    output: Array  # tokens; 0 for embeddings
    tenant: Array  # integers
    patience: Array  # seconds after `at` when the client hangs up, or infinity

    @property
    def new_tokens(self) -> Array:
        return self.prompt - self.cached

    @property
    def pairs(self) -> Array:
        """Of a new token and a token before it, for attention."""
        return np.asarray(self.new_tokens * (self.prompt + self.cached) / 2)

    @property
    def steps(self) -> Array:
        """Decode steps: one for each output token but the first, which prefill gives."""
        return self.output - 1

    @property
    def known_output(self) -> Array:
        """0 for a call that is known only to have stayed until some time."""
        return np.where(np.isinf(self.patience), self.output, 0)

    @property
    def context(self) -> Array:
        """Each call's tokens in the KV cache, halfway through its reply."""
        return self.prompt + self.known_output / 2


@dataclass
class EngineCalls(Arrivals):
    """One engine's calls in order of arrival. Times are from each arrival, and NaN where not observed."""

    row: Array  # the caller's own number for each call
    size_guessed: Array  # its tokens are reckoned from its bytes
    ttft: Array
    total: Array
    longest_gap: Array  # between two tokens

    def resized(self: SomeCalls, factors: Mapping[int, float]) -> SomeCalls:
        """With the guessed sizes of each of these tenants corrected by its factor."""
        for tenant, factor in factors.items():
            scale = np.where(self.size_guessed & (self.tenant == tenant), factor, 1)
            self = replace(self, prompt=self.prompt * scale, cached=self.cached * scale)
        return self

    @property
    def first_at(self) -> Array:
        return self.at + self.ttft

    @property
    def after_first(self) -> Array:
        """The seconds from each call's first token to its last."""
        return self.total - self.ttft

    @property
    def is_paced(self) -> Array:
        """Whether each call shows how fast its tokens came."""
        return (self.output > 1) & (self.after_first > 0)

    @property
    def paces(self) -> Array:
        """The seconds a token, of those calls that show it."""
        return np.asarray(self.after_first[self.is_paced] / self.steps[self.is_paced])

    @property
    def ended_at(self) -> Array:
        """When each call was last known to be on the engine."""
        patience = np.nan_to_num(self.patience, posinf=0)
        return np.asarray(self.at + np.fmax(np.fmax(self.total, self.ttft), patience))

    def first_token_of_later(self, by_seconds: float) -> Array:
        """For each call, the earliest first token of the calls that arrived more than this much after it."""
        first_at = np.append(np.nan_to_num(self.first_at, nan=np.inf), np.inf)
        later = np.searchsorted(self.at, self.at + by_seconds, "right")
        return np.minimum.accumulate(first_at[::-1])[::-1][later]

    @property
    def found_no_queue(self) -> Array:
        """Whether each call arrived after all the earlier ones had their first token."""
        return self._came_after(np.fmax(self.at, self.first_at))

    @property
    def found_idle(self) -> Array:
        """Whether each call arrived after all the earlier ones had ended."""
        return self._came_after(self.ended_at)

    def _came_after(self, moments: Array) -> Array:
        return np.append(-np.inf, np.maximum.accumulate(moments))[:-1] < self.at
