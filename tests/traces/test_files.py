import gzip
import json
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_prefilltap import _names as names
from otel_prefilltap._traces import documents, files, parsing
from otel_prefilltap._traces.calls import ReadSummary
from otel_prefilltap._traces.compression import zstd
from otel_prefilltap._traces.files import Files
from tests.support.traces import EPOCH_S, call, figures, jaeger_ui, lines, mixed, otlp, spaced

CALLS = mixed()[-30:]
SPANS = [span for spans in CALLS for span in spans]


def as_text_values(span):
    spell = {True: "true", False: "false"}
    return span | {
        "attributes": {k: spell[v] if type(v) is bool else str(v) for k, v in span["attributes"].items()}
    }


def length_prefixed(calls):
    """As a Collector's file exporter writes them with `compression: zstd`."""
    messages = [zstd.compress(json.dumps(otlp(spans)).encode()) for spans in calls]
    return b"".join(len(message).to_bytes(4, "big") + message for message in messages)


FORMS = {
    "zstd, a frame to a line": b"".join(zstd.compress(lines([spans]).encode()) for spans in CALLS),
    "zstd, length-prefixed": length_prefixed(CALLS),
    "gzip": gzip.compress(lines(CALLS).encode()),
    "a span to a line, shuffled": lines(
        [[span] for span in random.Random(0).sample(SPANS, len(SPANS))]
    ).encode(),
    "exported twice, in upper case": (lines(CALLS) + json.dumps(otlp(SPANS, str.upper))).encode(),
    "CRLF, a BOM and blank lines": lines(CALLS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "UTF-16": lines(CALLS).encode("utf-16"),
    "indented": "".join(json.dumps(otlp(spans), indent=2) + "\n" for spans in CALLS).encode(),
    "one array": json.dumps([otlp(spans) for spans in CALLS], indent=1).encode(),
    "joined with no line breaks": lines(CALLS).replace("\n", "").encode(),
    "with nulls": lines(CALLS).replace('""', "null").replace("[]", "null").encode(),
    "among metrics": ('{"resourceMetrics":[{}]}\n' + lines(CALLS)).encode(),
    "from Jaeger's UI": json.dumps(jaeger_ui(SPANS), indent=4).encode(),
    "from Jaeger's UI, every value as text": json.dumps(jaeger_ui(map(as_text_values, SPANS))).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_figures(form, report, write):
    read = report(write(FORMS[form], "form"))

    assert figures(read) == figures(report(CALLS))
    assert read["skipped_lines"] == read["skipped_spans"] == 0


def test_files_globs_and_standard_input_are_read_as_one(report, write, tmp_path):
    write(CALLS[:10], "a1.jsonl"), write(CALLS[5:15], "a2.jsonl"), write(b"", "a3.jsonl")
    piped = gzip.compress(lines(CALLS[20:]).encode())
    read = report(tmp_path / "a*.jsonl", write(CALLS[15:20], "b[1].jsonl"), "-", input=piped)

    assert (read["requests"], read["duplicates"]) == (30, 5)


def test_worker_processes_read_what_one_process_reads(report, run, write, monkeypatch):
    paths = [write(CALLS[:20], "a"), write(lines(CALLS[15:]).encode() + b'{"resourceSpans":[', "b")]
    alone = report(*paths)
    monkeypatch.setattr(files, "_PIECE_TEXTS", 2)
    monkeypatch.setattr(parsing, "_BYTES_BEFORE_WORKERS", 20_000)
    monkeypatch.setattr(parsing, "_WORKERS", 2)
    shared = report(*paths)

    assert figures(shared) == figures(alone)
    assert (shared["requests"], shared["duplicates"], shared["skipped_lines"]) == (30, 5, 1)
    assert "c is not a trace file" in run(*paths, write(b"a,b\n" * 99, "c"), exit_code=2).output


# A worker imports the main script as it starts, which is when this one presses Ctrl-C.
INTERRUPTS_ITSELF = """
import os, signal
if __name__ == "__main__":
    from otel_prefilltap._cli.report import command
    from otel_prefilltap._traces import parsing
    signal.signal(signal.SIGINT, signal.default_int_handler)
    parsing._BYTES_BEFORE_WORKERS, parsing._WORKERS = 0, 2
    command()
else:
    os.killpg(0, signal.SIGINT)
"""


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs process groups")
def test_ctrl_c_while_the_workers_start_prints_no_traceback(write):
    command = [sys.executable, write(INTERRUPTS_ITSELF.encode(), "main.py"), write(CALLS)]
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=120)

    assert (result.stdout, result.stderr.strip()) == ("", "Aborted!")


INTERRUPTS_A_QUERY = """
import signal, threading
from otel_prefilltap._cli.report import command
from otel_prefilltap._analysis.store import Store
def endless(store, *_):
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    while True:  # short queries, since DuckDB looks for signals only between tasks
        store.rows("SELECT sum(hash(range)) FROM range(50000000)")
signal.signal(signal.SIGINT, signal.default_int_handler)
Store.fill = endless
command()
"""


def test_ctrl_c_during_a_query_prints_no_traceback(write):
    command = [sys.executable, "-c", INTERRUPTS_A_QUERY, write(CALLS)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=40)

    assert (result.stdout, result.stderr.strip()) == ("", "Aborted!")


def test_a_call_that_lost_its_phases_is_not_taken_to_have_taken_no_time(report, run, write):
    stripped = spaced(12, attributes=dict.fromkeys(names.DURATION.values()))
    read = report([call(), *stripped])

    assert (read["requests"], read["skipped_spans"]) == (1, 12)
    assert "no prefilltap.<phase>.duration" in run(write(stripped), exit_code=2).output


def test_spans_of_other_libraries_are_not_calls(report):
    foreign = call(attributes={names.OUTCOME: None, "note": f'"{names.OUTCOME}"', "key": names.OUTCOME})

    assert report([call(), foreign])["requests"] == 1


def test_incomplete_lines_are_skipped_and_counted_without_losing_their_neighbours(report, write):
    whole = [lines([spans]) for spans in spaced(4)]
    read = report(write((whole[0] + whole[1][:500] + whole[2] + whole[3][:-20]).encode()))

    assert (read["requests"], read["skipped_lines"]) == (2, 2)
    assert "Skipped 2 incomplete" in read["diagnosis"]


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, None])
def test_an_unfinished_compressed_file_is_read_up_to_the_damage_and_marked(compress, report, write):
    calls = spaced(200)
    whole = compress(lines(calls).encode()) if compress else length_prefixed(calls)
    read = report(write(whole[:-2000]))

    assert 0 < read["requests"] < 200 and not read["complete"]


@pytest.mark.parametrize("value", [-1.0, "NaN", 1e300, "soon"])
def test_a_call_with_an_impossible_time_is_skipped_and_counted(value, report):
    read = report([call(), call(attributes={names.TTFT: value})])

    assert (read["requests"], read["skipped_spans"]) == (1, 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"tenant,ttft\nacme,1\n", "not a trace file"),
        (b'{"level": "info"}\n', "JSON of another kind"),
        (b'{"data": [{"spans": []},]}', "trailing comma"),
        (bytes(range(256)), "not a trace file"),
        (b"[" * 100_000, "not a trace file"),
        (b'{"resourceSpans":[{"reso', "1 incomplete or unreadable line"),
        (lines([call()[1:]]).encode(), "4 spans, but none that prefilltap wrote"),
    ],
    ids=range(8),
)
def test_a_source_without_calls_names_the_cause(content, cause, write, run):
    assert cause in run(write(content), exit_code=2).output


def test_a_missing_file_and_a_folder_are_named(run, tmp_path):
    assert "No such file" in run(tmp_path / "*.jsonl", exit_code=2).output
    assert "is a folder" in run(tmp_path, exit_code=2).output


def test_a_document_over_the_size_limit_is_refused(run, write, monkeypatch):
    monkeypatch.setattr(files, "MAX_DOCUMENT_BYTES", 2**10)

    assert "must be JSON Lines" in run(write([call()]), exit_code=2).output


def test_service_and_time_select_calls_from_a_file(report, run, write):
    path = write([call(at=0), call(at=100), call(at=100, service="batch"), call(at=200)])
    window = ("--since", "2026-05-28T20:27:00Z", "--until", "2026-05-28 22:29:00+02:00")

    assert report(path, *window, "--service", "chat")["requests"] == 1
    assert "has calls, but none for that service" in run(path, "--service", "x", exit_code=2).output


def test_files_give_each_call_once_in_order(write):
    late, early = call("b", 2, queue=0.5, attributes={names.INPUT_TOKENS: 7}), call("a", 1)
    calls = Files([write([late, early, late])]).calls()

    assert [(c.tenant, c.start_us / 1e6 - EPOCH_S, c.queue, c.input_tokens) for c in calls] == [
        ("a", 1, 0, None),
        ("b", 2, 0.5, 7),
    ]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.sampled_from([otlp, jaeger_ui]), st.integers(0, 1500), st.integers(0, 12), st.binary(max_size=4))
def test_damage_to_a_document_never_raises_or_adds_a_call(shape, position, removed, inserted):
    text = json.dumps(shape(call(stalls=[(0.1, 0.1)]))).encode()
    document = documents.decode(text[:position] + inserted + text[position + removed :])
    records = (
        list(documents.records(document, ReadSummary())) if isinstance(document, documents.Document) else []
    )

    assert sum(isinstance(record, documents.TracedCall) for record in records) <= 1


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gzip.compress(b"[" + b"{}," * 10**7 + b"{}]"), "expands more than"),
        (lambda: gzip.compress(b"\n" * 10**7) * 200, "expands more than"),
        (lambda: zstd.compress(b" " * 10**8), "expands more than"),
        (lambda: b"[" + b"{}," * 10**7 + b"{}]", "too small to be spans"),
        (lambda: b'{"result":' * 700 + b"{}" + b"}" * 700, "empty of traces"),
        (lambda: b'{"data":[' * 700 + b"{}" + b"]}" * 700, "trace"),
    ],
    ids=range(6),
)
def test_a_file_that_would_take_all_the_memory_or_time_is_refused(make, cause, write, run):
    assert cause in " ".join(run(write(make()), exit_code=2).output.split())
