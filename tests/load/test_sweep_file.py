"""The cliff, and reading sweep.csv back."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

from otel_prefilltap._analysis.slo import Slo
from otel_prefilltap._engine.cost import StepCost
from otel_prefilltap._engine.scheduler import Scheduler, SchedulerSettings
from otel_prefilltap._engine.waiting import Job
from otel_prefilltap._load.figures.row import Row
from otel_prefilltap._load.sweep.advice import CallLog
from otel_prefilltap._load.sweep.findings import Findings
from tests.load.servers import only_line, prefilltap

# Written by release 0.1.0. Never change it: every later release must open it.
FIRST_RELEASE = Path(__file__).with_name("sweep-0.1.0.csv")
HEADER = (
    "input_length,concurrency,samples,errors,ttft_p95_ms,queue_p95_ms,prefill_p95_ms,wait_p95_ms,tpot_p95_ms"
)


@pytest.fixture
def reopen(tmp_path):
    def reopen(content, *arguments):
        path = tmp_path / "saved.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return prefilltap("sweep", "--from", path, "--json", *arguments)

    return reopen


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["1,20,0,100,0,100", "4,20,0,500,390,110", "8,20,0,900,700,200"], (4, 8, "ttft", "queue")),
        (["1,20,0,400,0,400", "4,20,0,700,250,450"], (1, 4, "ttft", "queue")),
        (["1,20,0,100,0,100", "4,20,0,700,100,600"], (1, 4, "ttft", "prefill")),
        (["1,20,0,100,,,100", "4,20,0,700,,,700"], (1, 4, "ttft", "unsplit")),
        (["1,20,0,400,,,400", "4,20,0,900,500,400,900"], (1, 4, "ttft", "queue")),
        (["1,20,0,600,0,600", "4,20,0,2000,1400,600"], (None, 1, "ttft", "prefill")),
        (["1,20,0,100,0,100", "4,20,1,200,100,100"], (4, None, None, None)),
        (["1,20,0,100,0,100", "4,20,2,200,100,100"], (1, 4, "errors", None)),
        (["1,20,0,100,0,100", "4,20,20"], (1, 4, "errors", None)),
        (["8,20,0,900,800,100", "1,20,0,600,500,100", "4,20,0,200,100,100"], (4, 8, "ttft", "queue")),
        (["1,20,0"], (None, 1, "unmeasured", None)),
    ],
)
def test_the_cliff_is_the_highest_load_within_the_slo_and_the_phase_that_grew(reopen, lines, expected):
    result = reopen("\n".join([HEADER, *(f"64,{line}" for line in lines)]), "--ttft-slo", "500ms")

    [cliff] = json.loads(result.stdout)["cliffs"]
    assert (cliff["max_concurrency"], cliff["breaks_at"], cliff["breach"], cliff["phase"]) == expected


def test_time_per_token_can_break_first(reopen):
    lines = [HEADER, "64,1,20,0,100,0,100,100,20", "64,4,20,0,200,100,100,200,80"]
    result = reopen("\n".join(lines), "--ttft-slo", "chat", "--tpot-slo", "50ms")

    [cliff] = json.loads(result.stdout)["cliffs"]
    assert (
        "4, over 5% of calls miss it: time per token p95 is 80ms, and decode breaks first" in cliff["verdict"]
    )


def test_prompts_that_are_slow_only_when_they_share_steps_are_not_to_be_shortened(reopen):
    lines = [HEADER, "512,1,20,0,200,0,200", "512,4,20,0,800,0,800"]
    [advice] = json.loads(reopen("\n".join(lines), "--ttft-slo", "chat").stdout)["advice"]

    assert "share steps" in advice


def test_general_advice_offers_slots_only_if_the_engine_is_not_busy_with_prefill(reopen):
    def advice(length):
        header, *lines = FIRST_RELEASE.read_text().splitlines()
        own = [line for line in lines if line.startswith(f"{length},")]
        return json.loads(reopen("\n".join([header, *own]), "--ttft-slo", "500ms").stdout)["advice"]

    assert advice(64)[0].startswith("General advice:") and "--max-num-seqs" in advice(64)[0]
    assert advice(512) and "--max-num-seqs" not in " ".join(advice(512))


@pytest.mark.parametrize(
    ("settings", "prompt", "helps"),
    [({"slots": 2}, 20, "--max-num-seqs 16"), ({"token_budget": 1024}, 2000, "2 replicas")],
)
def test_a_live_sweep_predicts_what_would_help(settings, prompt, helps):
    """The calls are those of a closed loop on the model's scheduler, so no clock is involved."""
    scheduler, log, rows, now = (
        Scheduler(StepCost(0.01, 2e-4), SchedulerSettings(**settings)),
        CallLog(),
        [],
        0.0,
    )
    for streams in (1, 4, 16):
        sent, left = {}, 3 * streams + 9
        while left or any(job.ended_at > now for job in sent):
            for _ in range(min(left, streams - sum(job.ended_at > now for job in sent))):
                scheduler.submit(job := Job(prompt, 16), now)
                sent[job], left = now, left - 1
            now = scheduler.step(now)
        waits = [job.first_token_at - at for job, at in sent.items()]
        for (job, at), wait in zip(sent.items(), waits, strict=True):
            log._calls.append((at, prompt, 0, 16, wait, job.ended_at - at, np.nan))
        p95 = np.percentile(waits, 95) * 1000
        figures = {"ttft_p95_ms": p95, "wait_p95_ms": p95, "output_tokens_mean": 16}
        rows.append(Row(input_length=prompt, concurrency=streams, samples=len(sent), errors=0, **figures))

    changes = Findings(rows, Slo(rows[1].ttft_p95_ms / 900), log).changes

    assert helps in changes[0] and "Predicted" in changes[0]
    assert ("--max-num-seqs" in " ".join(changes)) == ("slots" in settings)


@pytest.mark.parametrize("name", ["0.1.0", "0.1.0-failures", "0.2.0"])
def test_each_releases_file_opens_with_every_column(reopen, name):
    path = FIRST_RELEASE.with_name(f"sweep-{name}.csv")
    with open(path, newline="") as file:
        written = list(csv.DictReader(file))

    read = json.loads(reopen(path.read_bytes()).stdout)["rows"]

    assert [
        {name: "" if row[name] is None else str(row[name]) for name in written[0]} for row in read
    ] == written


def saved_as(change=lambda cell: cell, heading=lambda name: name, **dialect):
    header, *rows = csv.reader(FIRST_RELEASE.read_text().splitlines())
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([map(heading, header), *(map(change, row) for row in rows)])
    return text.getvalue()


def in_german(cell):
    is_figure = re.fullmatch(r"\d+\.\d+", cell)
    return f"{float(cell):_}".replace(".", ",").replace("_", ".") if is_figure else cell


@pytest.mark.parametrize(
    "save",
    [
        lambda: saved_as(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
        lambda: saved_as(delimiter="\t").encode("utf-16"),
        lambda: saved_as(in_german, delimiter=";"),
        lambda: saved_as(lambda cell: cell.removesuffix(".0") if cell.count(".") == 1 else cell),
        lambda: saved_as(heading=lambda name: name.replace("_", " ").title(), lineterminator="\r"),
        lambda: "Tuesday's sweep,,\n\n" + saved_as().replace("\r\n", "\n,,,\n"),
        lambda: saved_as().replace("\r\n", ",from_a_later_release\n"),
    ],
    ids=["quoted", "unicode text", "german", "whole numbers", "headings", "title and gaps", "another column"],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_the_same(reopen, save):
    assert json.loads(reopen(save()).stdout) == json.loads(reopen(FIRST_RELEASE.read_bytes()).stdout)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "It is empty"),
        ("time,input_tokens\n0,1", "no column for input_length, concurrency, samples and errors"),
        (b"PK\x03\x04\x00\xff", "Save it as CSV"),
        (HEADER, "no rows"),
        (f"{HEADER}\n64,1,20,0,fast", 'On line 2, "ttft_p95_ms" is "fast"'),
        (f"{HEADER}\n64,1,,0", 'On line 2, "samples" is empty'),
        (f"{HEADER}\n0,1,2,0", 'On line 2, "input_length" is "0"'),
        (f"{HEADER}\n64,1,20,0,1.250".replace(",", ";"), "Give --decimal point or --decimal comma"),
        (f"{HEADER}\n64,1,20,0\n64,1,20,0", 'On line 3, "concurrency" is "1", which an earlier line has'),
    ],
)
def test_a_file_that_cannot_be_read_gets_one_line(reopen, content, words):
    assert words in only_line(reopen(content))
