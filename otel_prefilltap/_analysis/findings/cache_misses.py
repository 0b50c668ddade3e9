"""The finding about a tenant whose prompts miss the prefix cache."""

from ..._text import capitalised, duration, name_of, percent
from ..._types import Fields
from ..lost_time.table import LostTime
from ..prompt_cache import REASONS
from ..result import Finding


def explain_misses(finding: Finding, misses: Fields, lost: LostTime) -> str:
    """Write the headline, the evidence and the figures. Return the fix. `misses` is a row of `BY_TENANT`."""
    tenant = misses["tenant_id"]
    because, fix = REASONS[misses["reason"]]
    name = name_of(misses["tenant"])
    own = float(lost.seconds["cache_miss"][:, lost.tenant == tenant].sum())
    behind = float(sum(time.behind_misses(tenant).sum() for time in lost.engines))
    finding.about = list(dict.fromkeys([name, *finding.about]))
    finding.reason = misses["reason"]
    finding.seconds = finding.seconds or own + behind
    finding.cache = {key: misses[key] for key in ("hit_rate", "possible_hit_rate", "missed_tokens")}
    finding.cache |= {"own_seconds": own, "seconds_behind": behind}
    finding.headline = f"{name} misses the prompt cache: {because}."
    finding.evidence = (
        f"{'Its hit rate is' if misses['is_reported'] else 'Going by its prompts, its hit rate is about'} "
        f"{percent(misses['hit_rate'])}, and could be {percent(misses['possible_hit_rate'])}. "
        f"Computing {misses['missed_tokens']:,} tokens again"
        + (f" cost it about {duration(own)} in all" if own else " took no time that the traces show")
        + (f", and the calls behind them {duration(behind)}." if behind else ".")
    )
    return f"{capitalised(fix)}."
