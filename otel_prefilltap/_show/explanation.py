"""What `explain` prints. The page shows the same heading, sentences, waterfall and table."""

from .. import _names as names
from .._analysis.explain.lookup import Answer
from .._analysis.explain.result import Explanation
from .._text import MISSING, counted, duration, escape_controls, moment, name_of
from . import waterfall
from .screen import Screen
from .sentences import split_statement
from .tables import MIN_SHOWN_SECONDS, Table
from .waterfall import MAX_LISTED

_MAX_EXPLAINED = 3  # of a trace's calls; the rest have a bar and a row


def print_answer(answer: Answer) -> None:
    screen = Screen()
    screen.say_each(answer.warnings, "yellow", "! ")
    screen.say_each(answer.notes, "dim")
    if len(answer.calls) == 1:
        _print_call(screen, answer.calls[0], "")
        return
    _print_trace(screen, answer.calls)
    waited_for = [(number, call) for number, call in enumerate(answer.calls, start=1) if call.waited_for]
    for number, call in sorted(waited_for, key=lambda item: -item[1].total)[:_MAX_EXPLAINED]:
        screen.say()
        _print_call(screen, call, f"Call {number}: ")
    if len(answer.calls) > min(len(waited_for), _MAX_EXPLAINED):
        screen.say()
        screen.say("Explained above are the longest that the user waited for. --json has every call.", "dim")


def heading(call: Explanation) -> str:
    start = moment(call.start).isoformat(" ", "milliseconds")[:-6]
    replica = f", replica {name_of(call.replica)}" if call.replica else ""
    return (
        f"{name_of(call.tenant)} at {start} UTC, {name_of(call.model, 'model')} "
        f"on {name_of(call.server, 'server')}{replica}"
    )


def facts(call: Explanation) -> str:
    counts = {"prompt token": call.input_tokens, "output token": call.output_tokens}
    parts = [counted(count, noun) for noun, count in counts.items() if count is not None]
    split = f" {split_statement({call.source: 1})}" if call.source != names.UNKNOWN else ""
    stalls = " Stalls are part of decode." if call.stall_seconds else ""
    return f"{', '.join([f'Total {duration(call.total)}', *parts])}.{split}{stalls}"


def in_the_way(call: Explanation) -> Table:
    """The last column is the trace id."""
    rows = [
        [
            f"{number}. {name_of(other.tenant)}",
            *(
                duration(it) if it >= MIN_SHOWN_SECONDS else ""
                for it in (other.seconds - other.stalled, other.stalled)
            ),
            MISSING if other.input_tokens is None else f"{other.input_tokens:,}",
            escape_controls(other.trace_id),
        ]
        for number, other in enumerate(call.delayed_by[:MAX_LISTED], start=1)
    ]
    header = ["tenant", "delayed its\nfirst token", "stalled\nit", "prompt\ntokens", "trace id"]
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    return Table(
        "The calls in its way", [header[at] for at in used], [[row[at] for at in used] for row in rows]
    )


def remainder(call: Explanation) -> str:
    """The delay that is not in the table."""
    unlisted = call.delayed_by[MAX_LISTED:]
    count = call.other_calls + len(unlisted)
    seconds = call.other_seconds + sum(it.seconds for it in unlisted)
    sentences = [f"{counted(count, 'more call')} delayed it by {duration(seconds)} in all."] * bool(count)
    if call.unexplained >= MIN_SHOWN_SECONDS:
        sentences.append(f"{duration(call.unexplained)} of its delay is unexplained.")
    return " ".join(sentences)


def _print_call(screen: Screen, call: Explanation, label: str) -> None:
    screen.say(label + heading(call), "bold")
    screen.say(f"Trace {call.trace_id}", "dim")
    screen.say()
    why, usual = call.sentences
    screen.say(why, "bold")
    screen.say(usual)
    screen.say()
    waterfall.show(screen, waterfall.with_calls_in_the_way(call), call)
    screen.say(facts(call), "dim")
    screen.show(in_the_way(call))
    if rest := remainder(call):
        screen.say(rest, "dim")


def _print_trace(screen: Screen, calls: list[Explanation]) -> None:
    start = calls[0].start
    waited_for = [call for call in calls if call.waited_for]
    screen.say(
        f"{counted(len(calls), 'call')} over {duration(max(call.end for call in calls) - start)}. Going by "
        f"their times, the user waited for the {len(waited_for):,} marked *, which took "
        f"{duration(sum(call.total for call in waited_for))}.",
        "bold",
    )
    screen.say()
    labels = [
        f"{'*' if call.waited_for else ' '} {number}. {name_of(call.model, 'model')}"
        for number, call in enumerate(calls, start=1)
    ]
    pairs = list(zip(calls, labels, strict=True))
    bars = [waterfall.bar_of(call, label, call.start - start) for call, label in pairs]
    waterfall.show(screen, waterfall.whole(bars))
    rows = [
        [label, name_of(call.outcome), *map(duration, (call.ttft, call.phases.get(names.QUEUE), call.total))]
        for call, label in pairs
    ]
    screen.show(Table("Each call", ["model", "outcome", "TTFT", "queue", "total"], rows))
