"""A change to the traffic or the deployment, and how to say it."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..._engine.scheduler import SchedulerSettings
from ..._text import capitalised, counted, listed, name_of
from ..._types import Json
from ..remedies import PRIORITY_FLAGS, software_shown

# For each scheduler setting, the flag of each engine that has one.
FLAGS = {
    "slots": {
        "vllm": "--max-num-seqs {}",
        "sglang": "--max-running-requests {}",
        "llama.cpp": "--parallel {}, and --ctx-size with it",
        "ollama": "OLLAMA_NUM_PARALLEL={}",
    },
    "token_budget": {
        "vllm": "--max-num-batched-tokens {}",
        "sglang": "--chunked-prefill-size {}",
        "tgi": "--max-batch-prefill-tokens {}",
        "llama.cpp": "--batch-size {}",
    },
    "chunk_cap": {"vllm": "--long-prefill-token-threshold {}"},
    "mixed_chunk": {"sglang": "--enable-mixed-chunk"},
    "low_priority": PRIORITY_FLAGS,
}
_SETTINGS = ("slots", "token_budget", "chunk_cap", "prefill_workers")  # of the scheduler, by the same name
_WORDS = {
    "slots": "run up to {:,} calls at once",
    "token_budget": "compute up to {:,} tokens a step",
    "chunk_cap": "prefill long prompts in chunks of {:,} tokens",
    "prefill_workers": "set each replica's prefill workers to {:,}",
    "mixed_chunk": "keep streams going while prompts are computed",
    "limits": "limit {} at once (in the app or at a gateway)",
    "low_priority": "give {} a low priority",
    "fix_cache": "fix the cache misses of {}",
    "fair": "admit calls fairly, by the tokens served to each tenant (it needs a scheduler that can)",
    "replicas": "run {} in all, with round-robin routing",
    "without": "remove the calls of {}",
    "traffic": "send {:g} times the traffic",
}


def likely_software(named: str | None, found: SchedulerSettings) -> str:
    return software_shown(named, found) or "vllm"


@dataclass(frozen=True, kw_only=True)
class Change:
    """What is not set stays as it is. Tenants are given by name."""

    without: tuple[str, ...] = ()
    limits: dict[str, int] = field(default_factory=dict)  # calls at once
    low_priority: tuple[str, ...] = ()
    fix_cache: tuple[str | None, ...] = ()  # what missed the prefix cache hits it
    fair: bool = False
    replicas: int | None = None  # in all, with round-robin routing
    traffic: float | None = None  # the same calls arrive this many times as fast
    slots: int | None = None
    token_budget: int | None = None
    chunk_cap: int | None = None
    prefill_workers: int | None = None  # of each replica, where prompts have workers of their own
    mixed_chunk: bool = False  # streams get a token in the steps that compute prompts too

    @property
    def given(self) -> Json:
        return {name: value for name, value in vars(self).items() if value}

    def applied_to(self, found: SchedulerSettings) -> SchedulerSettings:
        """All that does not name a tenant."""
        given = {name: value for name, value in self.given.items() if name in (*_SETTINGS, "fair")}
        return replace(found, **given, prefill_first=found.prefill_first and not self.mixed_chunk)

    def describe(self, named: str | None, found: SchedulerSettings) -> str:
        """As an instruction, with the flags of the engine, or of the one that it behaves like."""
        parts = []
        software = likely_software(named, found)
        for name, words in _WORDS.items():
            for value in self._in_words(name) if name in self.given else ():
                flag = FLAGS.get(name, {}).get(software, "").format(value)
                parts.append(
                    words.format(value) + (flag and f" ({'' if named else 'in '}{software}: {flag})")
                )
        return capitalised(listed(parts, len(parts)))

    def _in_words(self, name: str) -> list[Any]:
        value = self.given[name]
        if name == "limits":
            return [f"{name_of(tenant)} to {counted(calls, 'call')}" for tenant, calls in value.items()]
        if name == "replicas":
            return [counted(value, "replica")]
        return [listed(map(name_of, value)) if isinstance(value, tuple) else value]
