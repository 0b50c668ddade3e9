"""How long an engine's step takes.

A step reads the weights once, whatever it computes, and that sets a floor. While the weights are being read,
some prompt tokens are computed for free; each further one costs the same. Attention adds a cost for each pair
of a prompt token and a token before it, and for each token of context that a decoding call reads.
"""

from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .calls import Arrivals
from .waiting import Job


class StepCost(NamedTuple):
    """In seconds, except for `free_tokens`."""

    floor: float
    per_token: float
    per_pair: float = 0.0
    per_decode: float = 0.0  # for each call that is given a token
    per_context: float = 0.0
    free_tokens: float = 0.0
    # Outside the steps: parsing and tokenizing a request, and passing its tokens back.
    delay: float = 0.0
    delay_per_token: float = 0.0
    per_prefill: float = 0.0  # for a step with any prompt in it, which cannot take the fast path for decoding

    def step(self, prompt_tokens: float = 0, pairs: float = 0, decodes: Any = 1, context: Any = 0) -> Any:
        """By default, the step of one stream alone. Arrays of `decodes` and `context` give an array."""
        seconds = self.floor + self.per_decode * decodes + self.per_context * context
        return seconds + self.work(prompt_tokens, pairs) if prompt_tokens else seconds

    def work(self, prompt_tokens: Any, pairs: Any) -> Any:
        """What prompts add to a step. Arrays give an array."""
        paid_tokens = prompt_tokens - self.free_tokens
        # Not `np.maximum`, which is slow on the scheduler's plain numbers.
        return self.per_prefill + self.per_token * paid_tokens * (paid_tokens > 0) + self.per_pair * pairs

    def prompt_work(self, calls: Arrivals) -> Array:
        """What each prompt adds to the steps that compute it."""
        return np.asarray(self.work(calls.new_tokens, calls.pairs))

    def delay_of(self, calls: Arrivals | Job) -> Any:
        return self.delay + self.delay_per_token * calls.prompt

    def alone(self, calls: Arrivals, chunk: float = np.inf) -> Array:
        """Each prompt's wait for its first token on an idle engine, which computes `chunk` tokens a step."""
        steps = np.ceil(calls.new_tokens / chunk).clip(1)
        step = self.floor + self.work(calls.new_tokens / steps, calls.pairs / steps)
        return np.asarray(self.delay_of(calls) + steps * step)
