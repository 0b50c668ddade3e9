"""Choose how many of the steps before a first token were that call's own.

With chunked prefill an engine gives each step a budget of tokens, and fills it in order of arrival. A prompt
then begins in the step in which the one before it ends, and takes as many more as it needs.
"""

from __future__ import annotations

from collections import deque
from math import ceil

from .step_clock import Steps

_MOST_VOTES = 8


class Chunking:
    def __init__(self) -> None:
        self.budget = 0.0  # tokens in a full step; 0 while the engine seems not to chunk
        self._votes = 0
        self._tokens_per_step: deque[float] = deque(maxlen=12)

    def learn(self, steps: Steps, tokens: float, expected: float, sure: bool) -> None:
        """From a call whose steps we saw, and that came first of those in its batch."""
        lengths = steps.lengths
        longest, count = max(lengths), len(lengths) + steps.waited_through_shared
        alike = len(lengths) > 2 and max(lengths[:3]) < 1.15 * min(lengths[1:3])
        too_short = longest < (0.75 if sure else 0.6) * expected
        if too_short and count > 1 and (sure or alike or sum(lengths) + steps.shared > 0.7 * expected):
            self._votes = min(_MOST_VOTES, self._votes + 2)
        elif lengths[0] > 0.9 * expected and tokens > 1.5 * self.budget and count == 1:
            self._votes = max(0, self._votes - 1)
        if count > 1 and (too_short or 0 < self.budget < tokens):
            self._tokens_per_step.append(tokens / count)
        if self._votes:
            # Shared steps, and those of calls that we cannot see, only ever lower this figure.
            ranked = sorted(self._tokens_per_step)
            self.budget = ranked[-1 - len(ranked) // 6]
        else:
            self.budget = 0.0

    def prefill(
        self, steps: Steps, tokens: float, expected: float, full_step: float, is_first: bool
    ) -> float:
        """Counting steps, unlike timing them, holds when the engine's speed wanders."""
        lengths = steps.lengths
        if not is_first and tokens < self.budget:
            return lengths[0]
        most = ceil(tokens / self.budget) + 1
        if len(lengths) >= most:
            return max(sum(lengths[:most]), steps.nearest(expected))
        own, longest = sum(lengths), max(lengths)
        full_step = max(full_step, longest)
        if steps.shared > (0.7 * longest if steps.waited_through_shared else 1.2 * full_step):
            return own + (steps.shared if steps.shared < 2 * full_step else full_step)
        return own
