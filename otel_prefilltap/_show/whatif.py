"""What `prefilltap whatif` prints, from the same data as its `--json`."""

from .._analysis.whatif.search import MAX_REPLICAS, MAX_TRAFFIC, MIN_TRAFFIC
from .._text import counted, duration, listed, name_of, percent
from .._types import Json
from .screen import Screen
from .sentences import targets_in_words
from .tables import Table, slo_share

_MAX_TENANTS = 15
_LIMITS = {
    "token_budget": "{:,} tokens a step",
    "slots": "at most {:,} running",
    "chunk_cap": "chunks of {:,} tokens",
    "kv_tokens": "a KV cache of {:,} tokens",
    "prefill_first": "prefill before any decoding",
    "prefill_workers": "prefill on workers of its own ({:,})",
}
_COLUMNS = {"TTFT\np50": ("ttft", "p50"), "TTFT\np95": ("ttft", "p95")}
_COLUMNS |= {"per token\np50": ("tpot", "p50"), "per token\np95": ("tpot", "p95")}


def print_whatif(answer: Json) -> None:
    screen, deployment, match = Screen(), answer["deployment"], answer["match"]
    name = f"{name_of(deployment['model'], 'model')} at {deployment['server']}"
    screen.say(f"{counted(deployment['calls'], 'call')} to {name}", "bold")
    screen.say(_found(deployment), label="Engine  ")
    screen.say(
        f"With nothing changed, the model is {percent(match['percentiles'])} off the observed percentiles, "
        f"and {percent(match['ttft'])} off each call's TTFT.",
        label="Check   ",
    )
    screen.say(_slo(answer["slo"]), label="SLO     ")
    screen.say_each(answer["notes"], "dim", "Note    ")
    screen.say()
    if answer["change"]:
        _print_change(screen, answer)
        _print_table(screen, answer, "Now → predicted")
        return
    for number, change in enumerate(answer["best_changes"], start=1):
        _print_change(screen, change, f"{number}. ")
    if answer["best_changes"]:
        _print_table(screen, answer["best_changes"][0], "Now → predicted after change 1")
    else:
        screen.say("None of the changes tried would clearly help.", "bold")
        _print_table(screen, answer, "Now → replayed unchanged")
    screen.say()
    screen.say_each(_capacity(answer))


def _found(deployment: Json) -> str:
    def settings(models: list[Json]) -> str:
        kinds = []
        for each in models:
            limits = [words.format(each[name]) for name, words in _LIMITS.items() if each[name]]
            limits += [f"a low priority for {name_of(tenant)}" for tenant in each["low_priority"]]
            kinds.append(listed(limits, len(_LIMITS)) or "no limit")
        return "; or ".join(list(dict.fromkeys(kinds))[:3])

    origin = "As corrected" if deployment["given"] else "Inferred from the traces"
    replicas = deployment["replicas"]
    others = settings(deployment["alternatives"])
    return (
        f"{origin}: {counted(len(replicas), 'replica')}, with {settings(replicas)}. "
        + (f"The traces fit about as well with {others}. " if others else "No other limit was reached. ")
        + "If you know better, give --current NAME=VALUE."
    )


def _slo(slo: Json) -> str:
    own = f"targets of their own for {listed(map(name_of, slo['tenants']))}" if slo["tenants"] else ""
    return (
        f"{'; '.join(filter(None, [targets_in_words(slo['targets']), own]))}, for 95% of each tenant's "
        "calls. Set it with --ttft-slo, --tpot-slo or --total-slo."
    )


def _print_change(screen: Screen, change: Json, label: str = "") -> None:
    screen.say(f"{change['description']}.", "bold", label)
    screen.say(f"Predicted: {change['effect']}.", "cyan", " " * len(label))


def _print_table(screen: Screen, change: Json, title: str) -> None:
    groups = change["groups"]
    rows = []
    for group in groups[:_MAX_TENANTS]:
        pair = [group["now"], group["predicted"]]
        met = " → ".join(slo_share(each and each["slo_met"]) for each in pair)
        rows.append([name_of(group["tenant"]), *_cells(pair, " → "), met])
        if group["range"] and group["predicted"]:
            rows.append(["  range", *_cells(list(group["range"].values()), " to "), ""])
    if len(groups) > _MAX_TENANTS:
        title += f" (the busiest {_MAX_TENANTS} of {len(groups):,} tenants; --json has all)"
    screen.show(Table(title, ["tenant", *_COLUMNS, "SLO met"], rows))
    screen.say_each(change["warnings"], "yellow", "! ")


def _cells(pair: list[Json | None], joint: str) -> list[str]:
    return [
        joint.join(duration(each[figure][percentile] if each else None) for each in pair)
        for figure, percentile in _COLUMNS.values()
    ]


def _capacity(answer: Json) -> list[str]:
    traffic, replicas, lines = answer["headroom"], answer["fewest_replicas"], []
    if hopeless := answer["missing_when_idle"]:
        lines.append(
            f"Even an idle engine would miss the SLO for {listed(map(name_of, hopeless))}. Shorten those "
            "calls, or set a target of their own with --ttft-slo TENANT=TIME."
            + (" The figures below are for the other tenants." if traffic else "")
        )
    if not traffic:
        return lines
    if (factor := traffic["likely"]) is None:
        lines.append(
            f"Headroom: none. It would miss the SLO even with {percent(MIN_TRAFFIC)} of the traffic."
        )
    elif factor < 1:
        lines.append(f"Headroom: none. It would meet the SLO only if traffic fell to {percent(factor)}.")
    else:
        times = f"{'over ' if factor == MAX_TRAFFIC else 'up to '}{factor:.2g} times the traffic"
        lines.append(f"Headroom: it meets the SLO with {times}{_if_small_cache(traffic)}.")
    count = (
        f"{replicas['likely']}{_if_small_cache(replicas)}" if replicas["likely"] else f"over {MAX_REPLICAS}"
    )
    return [*lines, f"Fewest replicas that meet the SLO, with no other change: {count}."]


def _if_small_cache(limit: Json) -> str:
    if limit["cautious"] in (None, limit["likely"]):
        return ""
    return f", or {limit['cautious']:.2g} if the KV cache holds no more than the traces show"
