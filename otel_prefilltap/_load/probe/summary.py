"""A probe's result, as JSON and in a terminal."""

from ... import _names as names
from ..._analysis.remedies import advise
from ..._providers import HOSTED, hosted_provider
from ..._show.screen import Screen
from ..._show.sentences import split_statement
from ..._show.tables import Table
from ..._text import MISSING, counted, duration, listed, percent
from ..._types import Json
from ..client.target import Target
from ..figures.row import make_row
from ..figures.tally import CHUNK_INTERVAL, RTT, TOTAL, TPOT, TTFT, Tally
from ..figures.warnings import PHASE_NAMES, PHASE_REMEDIES, served_by, warnings_about

_BAR_WIDTH = 24


def summarise(
    target: Target, tally: Tally, input_length: int, output_length: int, *, own_prompt: bool
) -> Json:
    """Times are in milliseconds. Those of `durations_ms` are means, so that they add up to `total_ms`."""
    row = make_row(target, tally, input_length, output_length, 1)
    round_trip = target.sender.round_trip
    phases = [phase for phase in PHASE_REMEDIES if phase in names.MAIN_PHASES or any(tally.values[phase])]
    durations = {phase: sum(tally.values[phase]) / tally.succeeded for phase in phases}
    total = sum(durations.values())
    largest = max(durations, key=durations.__getitem__)
    engine = HOSTED if hosted_provider(target.sender.address.server[0]) else target.engine
    warnings = list(warnings_about([row], own_prompt=own_prompt))
    if round_trip and tally.values[names.QUEUE] and not durations[names.QUEUE]:
        warnings.append("The given round trip is longer than the queue, so some came out of prefill.")
    return {
        "base_url": str(target.sender.address),
        **target.facts,
        "served_by": served_by(target.facts),
        "samples": tally.sent,
        "errors": tally.errors,
        "warm_up_calls": target.warm_up_calls - target.calibration_calls,  # a probe counts the two apart
        "calibration_calls": target.calibration_calls,
        "total_ms": _ms(total),
        "durations_ms": {phase: _ms(seconds) for phase, seconds in durations.items()},
        "share": {phase: seconds / total for phase, seconds in durations.items()},
        **{f"{name}_ms": _ms(tally.mean(name)) for name in (TTFT, TPOT, CHUNK_INTERVAL)},
        "percentiles_ms": {
            name: {f"p{each}": _ms(tally.percentile(name, each)) for each in (50, 95)} | {"n": count}
            for name in (*phases, TOTAL, TTFT, TPOT)
            if (count := len(tally.values[name]))
        },
        "source": tally.sources.most_common(1)[0][0],
        "sources": dict(tally.sources.most_common()),
        "network_rtt_ms": _ms(tally.percentile(RTT, 50)),
        "network_rtt_source": "measured" if round_trip is None else "given",
        "input_tokens": row.input_tokens_mean,
        "cached_tokens": row.cached_tokens_mean,
        "output_tokens": row.output_tokens_mean,
        "decode_tps": row.decode_tps,
        "bottleneck": largest,
        "advice": advise(PHASE_REMEDIES[largest], engine, accepted=row.acceptance_rate_mean),
        "warnings": warnings,
    }


def _ms(seconds: float | None) -> float | None:
    return seconds and round(seconds * 1000, 3)


def print_summary(summary: Json) -> None:
    screen = Screen()
    largest = summary["bottleneck"]
    calls = counted(summary["samples"], "call")
    if summary["samples"] > 1:
        calls += f", one at a time, {summary['errors']:,} failed"
    screen.say(f"{summary['served_by']}, at {summary['base_url']}", "bold")
    screen.show(_table(summary, calls))
    screen.say()
    for label, text in _facts(summary).items():
        screen.say(text, label=f"{label:<13}")
    screen.say()
    name = PHASE_NAMES.get(largest, largest)
    screen.say(
        f"The largest phase is {name}: {percent(summary['share'][largest])} of the total.", "bold yellow"
    )
    screen.say_each(summary["advice"], "cyan", "  Change: ")


def _table(summary: Json, title: str) -> Table:
    header = ["mean ms", "share", "p50 ms", "p95 ms", "calls"] if summary["samples"] > 1 else ["ms", "share"]
    rows = []
    for name, mean in (summary["durations_ms"] | {TOTAL: summary["total_ms"]}).items():
        share = summary["share"].get(name, 1)
        figures = [MISSING, MISSING, MISSING, MISSING, "0"]
        if spread := summary["percentiles_ms"].get(name):
            p50, p95, calls = spread.values()  # in the order of `percentiles_ms` above
            figures = [f"{mean:,.1f}", percent(share), f"{p50:,.1f}", f"{p95:,.1f}", f"{calls:,}"]
        bar = ("█" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "·")
        rows.append([name, *figures[: len(header)], "" if name == TOTAL else bar])
    return Table(title, ["phase", *header, ""], rows)


def _facts(summary: Json) -> dict[str, str]:
    ttft = summary["percentiles_ms"].get(TTFT)
    tokens = [
        f"{summary[key]:,.0f} {noun}"
        for key, noun in (
            ("input_tokens", "input"),
            ("cached_tokens", "of them cached"),
            ("output_tokens", "output"),
        )
        if summary[key] is not None
    ]
    facts = {"First token": _time(summary["ttft_ms"])}
    if ttft and ttft["n"] > 1:
        facts["First token"] += f" mean, {_time(ttft['p50'])} p50, {_time(ttft['p95'])} p95"
    if rate := summary["decode_tps"]:
        facts["Decode"] = f"{rate:,.1f} tokens/s ({duration(1 / rate)} a token)"
    elif interval := summary["chunk_interval_ms"]:
        facts["Decode"] = f"{1000 / interval:,.1f} chunks/s (a chunk may hold several tokens)"
    facts["Tokens"] = ", ".join(tokens) or "not counted by the server"
    facts["Split"] = split_statement(summary["sources"])
    if (rtt := summary["network_rtt_ms"]) is not None:
        facts["Round trip"] = f"{rtt:,.2f}ms, {summary['network_rtt_source']}"
    apart = [counted(summary["warm_up_calls"], "warm-up call")]
    if summary["calibration_calls"]:
        apart.append(counted(summary["calibration_calls"], "calibration call"))
    return facts | {"Left out": listed(apart)}


def _time(milliseconds: float | None) -> str:
    return duration(milliseconds and milliseconds / 1000)
