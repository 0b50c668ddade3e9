"""How long a step takes on an imaginary GPU. These are estimates from datasheets, never calibrated on one."""

import math
from dataclasses import dataclass, replace

LARGEST_GRAPH_TOKENS = 512
TILE_TOKENS = 256
NO_GRAPH_S = 0.004  # launching kernels one by one
PAUSE_CHANCE, PAUSE_S = 0.001, 0.05
THROTTLE_SHARE, THROTTLE_PERIOD_S = 0.05, 37.0


@dataclass(frozen=True)
class Roofline:
    """A step is bound by reading the weights or by arithmetic, whichever is slower. Times are seconds."""

    host: float  # to prepare a step; scheduling ahead hides it
    fixed: float
    weights: float
    per_token: float
    per_pair: float  # of a query and a key, in attention
    per_context_token: float  # to read it from the KV cache
    per_sequence: float
    cache_tokens: int
    noise: float = 0.03

    def step_seconds(self, work, rng, now):
        return self.usual_seconds(work) * rng.lognormvariate(0, self.noise)

    def usual_seconds(self, work):
        """`work` is [(tokens computed before, tokens to compute)], one for each sequence."""
        attention = sum(
            max(self.per_context_token * (before + new), self.per_pair * new * (before + new / 2))
            for before, new in work
        )
        dense = self._dense_seconds(sum(new for _, new in work))
        return self.fixed + dense + attention + self.per_sequence * len(work)

    def _dense_seconds(self, tokens):
        return (self.weights**4 + (self.per_token * tokens) ** 4) ** 0.25  # a max() with a rounded corner


class Tiled(Roofline):
    """Another formula: costs add, steps are padded to graph sizes or tiles, and the GPU slows and pauses."""

    def step_seconds(self, work, rng, now):
        throttle = 1 + THROTTLE_SHARE * math.sin(2 * math.pi * now / THROTTLE_PERIOD_S)
        return super().step_seconds(work, rng, now) * throttle + PAUSE_S * (rng.random() < PAUSE_CHANCE)

    def _dense_seconds(self, tokens):
        if tokens <= LARGEST_GRAPH_TOKENS:
            return self.weights + self.per_token * 2 ** math.ceil(math.log2(tokens))
        return self.weights + NO_GRAPH_S + self.per_token * TILE_TOKENS * math.ceil(tokens / TILE_TOKENS)


_8B = Roofline(1e-3, 0.8e-3, 6.1e-3, 38e-6, 1.5e-9, 52e-9, 15e-6, cache_tokens=448_000)  # bf16, one H100
PACES = {
    "8b": _8B,
    "8b-slow": replace(_8B, weights=12e-3, per_token=76e-6),
    "8b-small-cache": replace(_8B, cache_tokens=40_000),
    "14b": Roofline(1.2e-3, 1.2e-3, 11e-3, 62e-6, 2.2e-9, 70e-9, 20e-6, cache_tokens=240_000),
    "70b": Roofline(1.5e-3, 4e-3, 15e-3, 115e-6, 1.9e-9, 33e-9, 25e-6, cache_tokens=416_000),  # four H100s
    "tiled": Tiled(1e-3, 0.5e-3, 8.5e-3, 45e-6, 2.5e-9, 40e-9, 30e-6, cache_tokens=300_000, noise=0.05),
}
