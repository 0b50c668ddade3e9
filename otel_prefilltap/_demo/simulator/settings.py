"""What the simulated engine costs and allows."""

from dataclasses import dataclass

MODEL = "simulated"


@dataclass(frozen=True, kw_only=True)
class Settings:
    slots: int = 4  # calls that run at once on each replica; the rest queue in order of arrival
    step_s: float = 0.01  # a step gives one token to every running call
    prefill_s_per_token: float = 0.0002  # added to the step that computes it
    token_budget: int | None = None  # as vLLM's --max-num-batched-tokens
    chunk_cap: int | None = None  # as vLLM's --long-prefill-token-threshold
    replicas: int = 1  # they take calls in turn; with several, x-upstream-addr names each call's
    context_tokens: int = 8192  # of prompt and reply together
    report_metrics: bool = True  # as vLLM's --enable-per-request-metrics
