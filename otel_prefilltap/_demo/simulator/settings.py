"""What the simulated engine costs and allows."""

from dataclasses import dataclass

MODEL = "simulated"


@dataclass(frozen=True, kw_only=True)
class Settings:
    slots: int = 4  # calls that run at once; the rest queue in order of arrival
    step_s: float = 0.01  # a step gives one token to every running call
    prefill_s_per_token: float = 0.0002  # added to the step in which a prompt is admitted
    context_tokens: int = 8192  # of prompt and reply together
    report_metrics: bool = True  # as vLLM's --enable-per-request-metrics
    api_key: str | None = None
