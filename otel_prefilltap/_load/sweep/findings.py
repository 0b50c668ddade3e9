"""What a sweep's rows say: the cliff in words, and tables for the terminal and the page."""

from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

from ... import _names as names
from ..._analysis.slo import Slo
from ..._show.screen import Screen
from ..._show.sentences import split_statement, targets_in_words
from ..._show.tables import SOURCE_NAMES, Table, count_of
from ..._text import FIGURE_NAMES, MISSING, duration, listed, number
from ..._types import Json
from ..figures.row import Row
from ..figures.tally import TOTAL, TPOT, TTFT, WAIT
from ..figures.warnings import PHASE_NAMES, served_by, warnings_about
from .advice import CallLog, changes_for
from .cliff import ERRORS, UNMEASURED, Cliff, breach, find_cliffs

_Columns = dict[str, Callable[[Row], str]]


class Findings:
    def __init__(self, rows: list[Row], slo: Slo, log: CallLog | None) -> None:
        self.rows = rows = sorted(rows, key=lambda row: (row.input_length, row.concurrency))
        self.slo = slo
        self.cliffs = find_cliffs(rows, slo)
        self.changes = changes_for(self.cliffs, rows, log)
        self.warnings = list(warnings_about(rows))
        self.title = listed({served_by(msgspec.structs.asdict(row)): None for row in rows})
        targets = targets_in_words(slo.targets)
        self.goal = (
            f"The cliff (SLO for 95% of calls: {targets})"
            if targets
            else "Give --ttft-slo to have the cliff named."
        )

    def notes(self) -> Iterator[str]:
        first = self.rows[0]
        last = self.rows[-1]
        facts = [
            first.output_length and f"{first.output_length:,} output tokens asked for",
            last.warm_up_calls and f"{last.warm_up_calls:,} warm-up calls left out",
            first.started_at and f"begun at {first.started_at}",
        ]
        yield (
            "; ".join(map(str, filter(None, ["Closed loop: a call starts when another ends", *facts]))) + "."
        )
        if counts := "; ".join(self._counts()):
            yield f"As the server counted them: {counts}."
        sources = sum((Counter(row.sources) for row in self.rows), Counter[str]())
        if sources:
            yield split_statement(dict(sources.most_common()))

    def _counts(self) -> Iterator[str]:
        misses = [
            abs(row.input_tokens_mean / row.input_length - 1) for row in self.rows if row.input_tokens_mean
        ]
        if misses:
            yield f"input lengths off by at most {max(misses):.1%}"
        for kind in ("cached", "output"):
            means = [mean for row in self.rows if (mean := getattr(row, f"{kind}_tokens_mean")) is not None]
            if means:
                ends = dict.fromkeys(f"{end(means):,.0f}" for end in (min, max))
                yield f"{' to '.join(ends)} {kind} tokens a call"

    def tables(self) -> list[Table]:
        load: _Columns = {
            "input": count_of("input_length"),
            "at\nonce": count_of("concurrency"),
        }
        counts: _Columns = {"calls": count_of("samples"), "errors": count_of("errors")}
        rates: _Columns = {
            "tokens/s\nof one": _decode_rate,
            "tokens/s\nof all": lambda row: number(row.output_tokens_per_second),
        }
        if self.slo.targets:
            rates["SLO"] = lambda row: {None: "met", UNMEASURED: MISSING}.get(breach(row, self.slo), "missed")
        phases = _spread(names.NETWORK, "net") | _spread(names.QUEUE) | _spread(names.PREFILL)
        if any(row.split_unknown for row in self.rows):
            phases |= _spread(WAIT, "both")
        phases |= _spread(names.DECODE) | {"split": _split}
        tables = {
            "Latency and throughput": load | counts | _spread(TTFT, "TTFT") | _spread(TOTAL) | rates,
            "Phases": load | phases,
        }
        return [
            Table(title, list(columns), [[cell(row) for cell in columns.values()] for row in self.rows])
            for title, columns in tables.items()
        ]

    def print(self) -> None:
        screen = Screen()
        screen.say(self.title, "bold")
        for table in self.tables():
            screen.show(table)
        screen.say()
        screen.say_each(self.notes(), "dim")
        screen.say()
        screen.say(self.goal, "bold" if self.cliffs else "dim")
        for cliff in self.cliffs:
            screen.say(verdict(cliff), "yellow" if cliff.bad else "", "  ")
        screen.say_each(self.changes, "cyan", "  Change: ")

    def to_dict(self) -> Json:
        cliffs = [
            {
                "input_length": cliff.input_length,
                "max_concurrency": cliff.good and cliff.good.concurrency,
                "breaks_at": cliff.bad and cliff.bad.concurrency,
                "breach": cliff.breach,
                "phase": cliff.phase,
                "verdict": verdict(cliff),
            }
            for cliff in self.cliffs
        ]
        return {
            "rows": msgspec.to_builtins(self.rows),
            "slo_ms": {name: time * 1000 for name, time in self.slo.targets.items()},
            "cliffs": cliffs,
            "advice": self.changes,
            "warnings": self.warnings,
        }


def verdict(cliff: Cliff) -> str:
    good, bad, phase = cliff.good, cliff.bad, cliff.phase
    words = [f"{cliff.input_length:,} input tokens:"]
    if good:
        rate = f" ({number(good.requests_per_second)} calls/s)" if good.requests_per_second else ""
        words.append(
            f"met up to concurrency {good.concurrency:,}{rate}{'.' if bad else ', the highest tried.'}"
        )
    elif cliff.breach != UNMEASURED:
        words.append("met at no concurrency tried.")
    if cliff.missed_below:
        words.append(f"It was missed at {listed(map(str, cliff.missed_below))} too, so take more --samples.")
    if bad and cliff.breach:
        at = f"At concurrency {bad.concurrency:,}"
        if cliff.breach == ERRORS:
            words.append(f"{at}, {bad.errors:,} of {bad.samples:,} calls failed.")
        elif cliff.breach == UNMEASURED:
            words.append(f"{at}, the server's replies could not be timed against it.")
        else:
            by_chunks = cliff.breach == TPOT and bad.chunks_stand_in
            measure = "time per chunk" if by_chunks else FIGURE_NAMES[cliff.breach]
            p95 = duration(bad.seconds(cliff.breach, 95))
            missed = f"{at}, over 5% of calls miss it: {measure} p95 is {p95}"
            words.append(f"{missed}{_broken(good, bad, phase) if phase else ''}.")
    return " ".join(words)


def _broken(good: Row | None, bad: Row, phase: str) -> str:
    before = good.seconds(phase, 95) if good else None
    after = duration(bad.seconds(phase, 95))
    change = f"its p95 is {after}" if before is None else f"its p95 goes from {duration(before)} to {after}"
    return f", and {PHASE_NAMES.get(phase, phase)} breaks first: {change}"


def _spread(name: str, heading: str = "") -> _Columns:
    def cell(percentile: int) -> Callable[[Row], str]:
        return lambda row: duration(row.seconds(name, percentile))

    return {f"{heading or name}\np{percentile}": cell(percentile) for percentile in (50, 95)}


def _decode_rate(row: Row) -> str:
    gap = row.seconds(TPOT, 50)
    return f"~{number(1 / gap)}" if gap and row.chunks_stand_in else number(row.decode_tps)


def _split(row: Row) -> str:
    sources = row.sources
    if not sources:
        return MISSING
    commonest = max(sources, key=sources.__getitem__)
    word = SOURCE_NAMES[commonest].replace("\n", " ")
    return word if len(sources) == 1 else f"{sources[commonest]:,} {word}"
