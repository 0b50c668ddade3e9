"""Workload files, as people save them."""

import gzip
import json
import os
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_prefilltap import _names as names
from otel_prefilltap._cli.app import app
from otel_prefilltap._load.client.errors import LoadError
from otel_prefilltap._load.workload import arrivals
from otel_prefilltap._load.workload import rows as table_rows
from otel_prefilltap._load.workload.arrivals import Calls, Shape, Window, Workload
from otel_prefilltap._load.workload.reader import read_workload
from otel_prefilltap._load.workload.rows import TableOptions
from tests.support.traces import call, lines, numbered

HEADER = "time,input_tokens,output_tokens,tenant\n"
CLEAN = HEADER + "0,1200,20,acme\n1.5,30,5,Zoë\n62.25,400,1,\n"
CALLS = [(0, 1200, 20, "acme"), (1.5, 30, 5, "Zoë"), (62.25, 400, 1, None)]
AZURE = Path(__file__).resolve().parents[3] / "shared/workloads"


@pytest.fixture
def read(tmp_path):
    def read(content, table=None, **window):
        path = tmp_path / "workload"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_workload(path, Window(**window), TableOptions(**table or {}))

    return read


def rows(workload):
    calls = workload.calls
    tenants = (name or None for name in calls.tenant)
    return list(zip(calls.at, calls.input_tokens, calls.output_tokens, tenants, strict=True))


def workload_of(calls):
    at, inputs, outputs, tenants = zip(*calls, strict=True)
    tenants = np.array([name or "" for name in tenants], object)
    return Workload(Calls(*map(np.array, (at, inputs, outputs)), tenants, np.full(len(at), "")))


def at_times(*times, heading="time"):
    sizes = ("1200;20;acme", "30;5;Zoë", "400;1;")
    return f"{heading};input_tokens;output_tokens;tenant\n" + "".join(
        f"{time};{size}\n" for time, size in zip(times, sizes, strict=True)
    )


SAVED = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title, gaps and a total": "Monday's calls,,,\n\n"
    + CLEAN.replace("e\n", "e\n,,,\n")
    + "Total,1630,26,\n",
    "other headings": CLEAN.replace(HEADER, " Arrival (s), Prompt Tokens ,COMPLETION-TOKENS,Customer ID\n"),
    "no header": CLEAN.removeprefix(HEADER),
    "joined files": CLEAN.replace("Zoë\n", "Zoë\n" + HEADER),
    "any order": "tenant,out_tokens,note,in_tokens,t\n,1,x,400,72.25\nacme,20,,1200,10\nZoë,5,,30,11.5\n",
    "milliseconds": at_times(0, 1500, 62250, heading="time_ms"),
    "epoch seconds": at_times(1780000000, 1780000001.5, 1780000062.25),
    "epoch milliseconds": at_times(1780000000000, 1780000001500, 1780000062250),
    "epoch milliseconds under ts": at_times(1780000000000, 1780000001500, 1780000062250, heading="ts"),
    "a failed row at time 0": at_times(1780000000000, 1780000001500, 1780000062250) + "0;0;0;acme\n",
    "an empty token cell": CLEAN + "70,,5,acme\n,5,,\n",
    "teams": CLEAN.replace("tenant", "team_id"),
    "a date beside the time": "date,"
    + HEADER
    + "2026-01-31,23:59:00,1200,20,acme\n2026-01-31,23:59:01.5,30,5,Zoë\n2026-02-01,00:00:02.25,400,1,\n",
    "JSON Lines": "".join(
        json.dumps(dict(zip(HEADER.strip().split(","), row, strict=True))) + "\n\n" for row in CALLS
    ),
    "three decimals": at_times("10.000", "11.500", "72.250").replace(";", ","),
    "zones": at_times("2026-01-31T23:59:00Z", "2026-02-01T00:59:01.5+01:00", "2026-01-31T19:00:02.25-0500"),
    "day first": at_times("31.01.2026 23:59:00", "31.01.2026 23:59:01,5", "01.02.2026 00:00:02,25"),
    "month first": at_times("1/31/26 11:59:00 PM", "1/31/26 11:59:01.5 PM", "2/1/26 12:00:02.25 AM"),
    "either, in one day": at_times("01/02/2026 10:00:00", "01/02/2026 10:00:01.5", "01/02/2026 10:01:02.25"),
    "past midnight": at_times("23:59:00", "23:59:01.5", "00:00:02.25"),
    "midnight, newest first": HEADER + "00:00:02.25,400,1,\n23:59:01.5,30,5,Zoë\n23:59:00,1200,20,acme\n",
    "midnight, in no order": HEADER + "23:59:01.5,30,5,Zoë\n00:00:02.25,400,1,\n23:59:00,1200,20,acme\n",
    "minutes and seconds": at_times("59:00.0", "59:01.5", "00:02.25"),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_a_table_reads_the_same(read, form):
    assert rows(read(SAVED[form])) == CALLS


REFUSED = {
    "": "empty",
    HEADER: "no rows",
    "time,input_tokens\n0,1\n": "no column for output_tokens",
    "time,input_tokens,input_tokens,output_tokens\n0,1,2,3\n": "two columns",
    HEADER + "0,1,1\n1,many,1\n": 'line 3, "input_tokens" is "many"',
    HEADER + "0,-1,1\n": "whole number",
    HEADER + "0,1,99999999999\n": "whole number",
    HEADER + "nan,1,1\n": "is not a number",
    HEADER + "0,0,1\n1,5,0\n": "Every row has 0",
    HEADER + "0,5,1,200,acme\n": "Line 2 has more cells",
    HEADER + '0,5,1,"acme\n1,5,1,globex\n': "quotation mark on line 2",
    HEADER + "01/02/2026 23:59:59,5,1\n02/02/2026 00:00:01,5,1\n": "day-first or --time-format month-first",
    HEADER + "2026-01-31 14:00,5,1\n2026-01-31 14:00,5,1\n": "a time with hours, minutes and seconds",
    HEADER + "45246.76096,5,1\n45246.76101,5,1\n": "--time-format s or --time-format days",
    "time;input;output\n1.000;5;1\n2.500;5;1\n": "--decimal point or --decimal comma",
    "PK\x03\x04rest": "Save it as CSV",
    '{"timestamp": 0}\n': "no column for input_tokens and output_tokens",
    '{"time": 0, "input": 1, "output": 1}\n{"time": 1, "inp': "not JSON",
    "date,time_ms,input,output\n2026-01-31 14:00:05,770,5,1\n": "in date or in time_ms",
    "started_at,time,input,output\n0,0.77,5,1\n": "in started_at or in time",
    HEADER + "1780000000,5,1\n0,5,1\n": 'line 3, "time" is "0", which is no time since 1970',
    HEADER + "0,5,1\n\n,5,1\n": 'line 4, "time" is empty',
    HEADER + "20260131140005,5,1\n20260131140105,5,1\n": "--time-format ms or",
}


@pytest.mark.parametrize("content", REFUSED, ids=list(REFUSED.values()))
def test_a_file_that_is_wrong_or_ambiguous_is_refused_with_the_cause(read, content):
    with pytest.raises(LoadError, match=REFUSED[content]):
        read(content)


@pytest.mark.parametrize(
    ("content", "option", "value"),
    [
        (
            CLEAN.replace("time,", "start_time,").replace("tenant", "tenant,time_ms"),
            "time_column",
            "start_time",
        ),
        (at_times("10.000", "11.500", "72.250"), "decimal", "point"),
        (
            at_times("01/02/2026 23:59:00", "01/02/2026 23:59:01.5", "02/02/2026 00:00:02.25"),
            "time_format",
            "day-first",
        ),
        (at_times(*(45246.5 + call[0] / 86400 for call in CALLS)), "time_format", "days"),
        (at_times(1780000000000, 1780000001500, 1780000062250, heading="time_s"), "time_format", "ms"),
        (CLEAN.encode("cp1252"), "encoding", "cp1252"),
    ],
)
def test_a_file_that_can_be_read_in_two_ways_names_the_option_that_settles_it(read, content, option, value):
    with pytest.raises(LoadError, match="--" + option.replace("_", "-")):
        read(content)

    found = rows(read(content, {option: value}))
    assert [(round(at, 4), *rest) for at, *rest in found] == CALLS


def test_a_column_that_may_be_the_tenant_is_named(read):
    assert "--tenant-column can name one: app." in read(CLEAN.replace("tenant", "app")).notes[0]


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(("key", "table"), [("tenant", {}), ("app", {"tenant_column": "app"})])
def test_a_tenant_is_kept_though_the_first_records_have_none(read, key, table):
    records = [{"time": at, "input": 5, "output": 1} for at in range(200)]

    found = read(json_lines(*records, records[-1] | {key: "acme", "$id": 1, "a/b": 2}), table)

    assert [row[3] for row in rows(found)[-2:]] == [None, "acme"]


@pytest.mark.parametrize(("block", "gap"), [(16, 0.5), (64, 2), (512, 0.5), (1024, 2)])
def test_the_size_of_a_block_follows_from_the_lengths_and_an_unclear_unit_is_asked_for(read, block, gap):
    content = json_lines(
        *(
            {
                "timestamp": at * gap,
                "input_length": n,
                "output_length": 9,
                "hash_ids": [*range(-(-n // block))],
            }
            for at, n in enumerate([3000, 40, 1290, 777, 5120])
        )
    )
    with pytest.raises(LoadError, match="--time-format s or --time-format ms"):
        read(content)

    found = read(content, {"time_format": "s"})
    assert (found.block_tokens, found.calls.at[-1]) == (block, 4 * gap)


def test_times_of_one_long_day_are_not_taken_to_cross_midnight(read):
    assert rows(read(HEADER + "08:00:00,5,1\n21:00:00,5,1\n"))[-1][0] == 13 * 3600


@pytest.mark.skipif(not AZURE.is_dir(), reason="needs the Mooncake trace")
def test_the_mooncake_trace_agrees_with_a_plain_reading():
    path = AZURE / "mooncake-conversation.jsonl.gz"
    written = [list(json.loads(line).values()) for line in gzip.decompress(path.read_bytes()).splitlines()]

    found = read_workload(path, Window(), TableOptions())

    assert [
        [round(at * 1000), inputs, outputs, found.calls.block_ids(call)]
        for call, (at, inputs, outputs, _) in enumerate(rows(found))
    ] == written


def test_burstgpt_leaves_out_failed_requests_and_can_take_any_column_as_the_tenant(read):
    content = (
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,a,2,ChatGPT,472,18,490,Conversation log\n45,,0,GPT-4,1087,0,1087,API log\n"
        "118,,3,GPT-4,417,276,693,API log\n118,,3,ChatGPT,9,2,11,API log\n"
    )
    found = read(content, {"tenant_column": "model"})

    assert rows(found) == [(0, 472, 18, "ChatGPT"), (113, 417, 276, "GPT-4"), (113, 9, 2, "ChatGPT")]
    assert "whole seconds" in found.notes[0] and "Left out 1 of the 4 rows" in found.notes[-1]
    with pytest.raises(LoadError, match='no column "team"'):
        read(content, {"tenant_column": "team"})


@pytest.mark.skipif(not AZURE.is_dir(), reason="needs the Azure LLM inference traces")
@pytest.mark.parametrize("name", ["code", "conv"])
def test_azure_traces_agree_with_a_plain_reading(name):
    path = AZURE / f"AzureLLMInferenceTrace_{name}.csv"
    cells = [line.split(",") for line in path.read_text().splitlines()[1:]]
    times = [datetime.fromisoformat(time[:26]) for time, _, _ in cells]

    found = rows(read_workload(path, Window(), TableOptions()))

    assert [row[1:3] for row in found] == [(int(prompt), int(reply)) for _, prompt, reply in cells]
    seconds = [(time - times[0]).total_seconds() for time in times]
    assert [row[0] for row in found] == pytest.approx(seconds, abs=2e-6)


@settings(max_examples=20, deadline=None)
@given(st.lists(st.integers(0, 3 * 86400 * 10**6), min_size=1, max_size=20))
def test_dates_in_any_order_give_their_gaps(tmp_path_factory, microseconds):
    path = tmp_path_factory.getbasetemp() / "dates.csv"
    moments = (datetime(2024, 2, 27, 22) + timedelta(microseconds=each) for each in microseconds)
    path.write_text(HEADER + "".join(f"{moment},1,1\n" for moment in moments))

    gaps = [(each - min(microseconds)) / 1e6 for each in sorted(microseconds)]
    assert [row[0] for row in rows(read_workload(path, Window(), TableOptions()))] == pytest.approx(
        gaps, abs=2e-6
    )


LONG = 200_000  # rows, which are more than one read of the file


def counting(count):
    return HEADER + "".join(f"{100 + n},{n + 1},1\n" for n in range(count))


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({"limit": 2}, [1, 2]),
        ({"duration": 3}, [1, 2, 3]),
        ({"skip": 7.5}, [9, 10]),
        ({"skip": 2, "duration": 5, "limit": 2}, [3, 4]),
    ],
)
def test_a_window_chooses_calls_and_starts_at_zero(read, window, expected):
    assert rows(read(counting(10), **window)) == [(at, size, 1, None) for at, size in enumerate(expected)]


def test_a_window_past_the_end_says_where_the_end_is(read):
    with pytest.raises(LoadError, match=r"last comes 9\.00s after"):
        read(counting(10), skip=60)


def test_a_long_file_is_read_only_as_far_as_the_window_if_it_is_in_order(read, monkeypatch):
    monkeypatch.setattr(table_rows, "_PASSES", (1, 2**31))
    ordered = read(counting(LONG) + "not read\n", skip=12, limit=3)
    shuffled = read(counting(LONG).replace("\n101,", "\n109,") + "0,777,1\n", limit=1)

    assert [row[1] for row in rows(ordered)] == [13, 14, 15]
    assert "Read only the first" in ordered.notes[0]
    assert rows(shuffled) == [(0, 777, 1, None)]


def test_too_many_calls_are_refused_before_the_rest_is_read(read, monkeypatch):
    monkeypatch.setattr(table_rows, "_PASSES", (1, 2**31))
    monkeypatch.setattr(arrivals, "MAX_CALLS", 15)

    with pytest.raises(LoadError, match="over 15 calls"):
        read(counting(LONG) + "not read\n")
    assert len(read(counting(50), skip=40).calls) == 10


@pytest.mark.parametrize(
    ("shape", "times", "inputs", "outputs"),
    [
        ({"speed": 2}, [0, 0.75, 31.125], [1200, 30, 400], [20, 5, 1]),
        ({"uniform": True}, [0, 31.125, 62.25], [1200, 30, 400], [20, 5, 1]),
        ({"speed": 2, "max_gap": 1}, [0, 0.75, 1.75], [1200, 30, 400], [20, 5, 1]),
        ({"input_scale": 2, "output_scale": 0.2}, [0, 1.5, 62.25], [2400, 60, 800], [4, 1, 1]),
        ({"max_input_tokens": 100, "max_output_tokens": 5}, [0, 1.5, 62.25], [100, 30, 100], [5, 5, 1]),
    ],
)
def test_a_shape_changes_only_what_it_names(shape, times, inputs, outputs):
    shaped = Shape(**shape).reshape(workload_of(CALLS))

    assert rows(shaped) == list(zip(times, inputs, outputs, ["acme", "Zoë", None], strict=True))


def test_leaving_a_tenant_out_moves_no_other_call():
    shaped = Shape(without=("acme",)).reshape(workload_of(CALLS))

    assert rows(shaped) == CALLS[1:]


def test_uniform_spreads_a_tenants_burst_among_the_other_calls():
    calls = [(at, at + 1, 1, tenant) for at, tenant in enumerate("GGaaaaaa")]

    shaped = rows(Shape(uniform=True).reshape(workload_of(calls)))

    assert "".join(row[3] for row in shaped) == "aGaaaGaa"
    assert [row[:2] for row in shaped] == list(enumerate([3, 1, 4, 5, 6, 2, 7, 8]))


def sized(tenant, at, prompt, reply, **given):
    attributes = {names.INPUT_TOKENS: prompt, names.OUTPUT_TOKENS: reply, **given.pop("attributes", {})}
    return call(tenant, at, attributes=attributes, **given)


def test_a_trace_file_gives_its_calls_once_each(read):
    calls = [sized(tenant, at + 7, prompt, reply) for at, prompt, reply, tenant in CALLS]

    found = read(lines([*reversed(calls), calls[0]]))

    assert (rows(found), found.notes) == (CALLS, [])


def test_sizes_missing_from_traces_are_estimated_and_said_to_be(read):
    found = read(
        lines(
            [
                sized("acme", 0, 100, 40, attributes={names.REQUEST_BYTES: 500}),
                sized("acme", 1, None, None, attributes={names.REQUEST_BYTES: 1500, names.CHUNKS: 11}),
                sized("acme", 2, None, None, server=1, outcome="error", attributes={names.ERROR_TYPE: "429"}),
                sized("acme", 3, None, None, server=1, outcome="error", attributes={names.ERROR_TYPE: "400"}),
            ]
        )
    )

    assert [row[:3] for row in rows(found)] == [(0, 100, 40), (1, 300, 11), (2, 100, 11)]
    assert [note.split(" with")[0].split(" that")[0] for note in found.notes] == [
        "Left out 1 call",
        "Estimated the prompt length of 2 calls",
        "Estimated the reply length of 2 calls",
    ]


def test_traces_that_are_sampled_cached_or_damaged_say_so(read):
    calls = numbered([sized("acme", n, 100, 5, attributes={names.CACHED_TOKENS: 75}) for n in range(41)])

    notes = " ".join(read(lines(calls[::4]) + '{"resourceSpans":[{"reso').notes)

    assert "--speed 4 " in notes and "--input-scale 0.25" in notes and "Skipped 1 incomplete" in notes


def test_a_dry_run_needs_no_server_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("w.csv").write_text(CLEAN.replace("acme", "\x1b[2Jacme"), encoding="utf-8")

    text = CliRunner().invoke(app, ["replay", "w.csv", "--dry-run"], color=True).stdout
    summary = json.loads(
        CliRunner().invoke(app, ["replay", "w.csv", "--dry-run", "--speed", "2x", "--json"]).stdout
    )

    assert "3 calls over 62.2s" in text and r"\x1b[2Jacme (1)" in text
    assert (summary["calls"], summary["seconds"], summary["busiest_second"]) == (3, 31.125, 2)
    assert summary["input_tokens"] == {"p50": 400, "p95": 1120, "max": 1200, "total": 1630}
    assert [path.name for path in tmp_path.iterdir()] == ["w.csv"]


def test_a_name_that_the_output_cannot_encode_is_no_crash(tmp_path):
    (path := tmp_path / "workload.csv").write_bytes(CLEAN.encode())
    dry_run = [sys.executable, "-m", "otel_prefilltap", "replay", path, "--dry-run"]

    assert b"Zo? (1)" in subprocess.check_output(dry_run, env=os.environ | {"PYTHONIOENCODING": "ascii"})
