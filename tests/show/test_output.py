import csv
import io
import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from otel_prefilltap import _names as names
from otel_prefilltap._cli.options import parse_duration
from otel_prefilltap._show import status
from otel_prefilltap._text import duration, inert, percent
from tests.support.traces import bursts, call, mixed, spaced

HOSTILE = [
    "</script><img src=x onerror=alert(1)>",
    "<a href='//x'>y</a> %{x} &amp;",
    "=cmd|' /C calc'!A0",
    "'; DROP TABLE calls; -- {x} $1 ?",
    "\x1b[2J[bold red]x[/] :fire:\n\u202e",
    "名前" * 60,
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.charts, self.text, self._open = [], set(), [], "", None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()
        self._open = (tag, dict(attributes).get("class"))

    def handle_data(self, data):
        if self._open == ("script", "chart"):
            self.charts.append(json.loads(data))
        elif self._open[0] != "script":
            self.text += data


@pytest.fixture
def hostile(write):
    calls = bursts(small=HOSTILE[1:], heavy=HOSTILE[0])
    for spans in calls:
        spans[0]["attributes"] |= {names.REQUEST_MODEL: HOSTILE[4], names.SERVER_ADDRESS: HOSTILE[4]}
    return write(calls)


def test_the_terminal_view_leads_with_the_verdict_and_has_every_table(run, write):
    output = run(write(mixed()), "--ttft-slo", "chat").output

    assert "caused by globex" in output.splitlines()[0]
    assert re.search(r"^initech +61 +1 +0 +1 +60ms +2\.76s +2\.76s +60 +59%$", output, re.MULTILINE)
    assert re.search(r"^initech +globex +34\.\ds", output, re.MULTILINE)


def test_the_terminal_view_fits_and_keeps_names_inert(run, hostile, write):
    widest = [
        call(HOSTILE[5], pool_wait=900, decode=90_000, attributes={names.SLOW_READER: True}),
        call(server=1),
    ]
    everything = ("--ttft-slo", "1s", "--tpot-slo", "1s", "--by", "tenant,model", "--compare", hostile)
    output = run(hostile, write(widest, "wide.jsonl"), *everything).output

    assert max(map(cell_len, output.splitlines())) <= 100
    assert all(line.isprintable() for line in output.split("\n"))
    assert "\\x1b[2J[bold red]x[/] :fire:" in output


def test_a_long_read_logs_its_progress_where_there_is_no_terminal(run, write, monkeypatch):
    path = write(spaced(2))
    assert run(path, "--json").stderr == ""

    monkeypatch.setattr(status, "_LOG_INTERVAL_SECONDS", -1)
    assert re.fullmatch(r"Reading traces: \d+%\nAnalysing: 99%\n", run(path, "--json").stderr)


def test_json_keeps_names_exactly(report, hostile):
    assert set(report(hostile)["of"]) == set(HOSTILE)


def test_csv_has_a_row_for_each_group_and_no_formulas(run, hostile):
    rows = list(csv.DictReader(io.StringIO(run(hostile, "--csv", "-").stdout)))

    assert sum(int(row["requests"]) for row in rows) == 144
    assert {"ttft_p95", "share_queue", "tail_share_queue", "diagnosis"} <= rows[0].keys()
    assert f"'{HOSTILE[2]}" in [row["tenant"] for row in rows]
    assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "+", "-", "@"))]


def test_html_is_self_contained_and_keeps_names_as_text(run, hostile, tmp_path):
    run(hostile, "--html", tmp_path / "r.html", "--compare", hostile)
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))

    assert [chart["data"][0].get("type", "scatter") for chart in page.charts] == [
        "bar",
        "heatmap",
        "bar",
        "scatter",
        "scatter",
    ]
    assert not {"src", "href", "onerror"} & page.attributes and page.tags.count("script") == 7
    assert HOSTILE[0] in page.text
    assert not re.search("<(?!br>)", json.dumps(page.charts))


def test_html_does_not_grow_with_the_calls(run, write, tmp_path):
    path = write([call(f"t{n % 600}", n, attributes={names.INPUT_TOKENS: 9})[:1] for n in range(3500)])
    run(path, "--html", tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    points = [sum(len(trace["x"]) for trace in chart["data"]) for chart in page.charts]

    assert max(points) == 3000 and page.tags.count("tr") < 2100
    assert "500 of 600 groups" in page.text and "3,000 of 3,500 calls" in page.text


def test_html_and_csv_are_made_of_calls_that_all_failed(run, write, tmp_path):
    path = write(spaced(1, server=0, network=0, outcome="error"))
    output = run(path, "--html", tmp_path / "r.html", "--csv", "-").stdout

    assert next(csv.DictReader(io.StringIO(output)))["ttft_p50"] == ""
    assert "No call has both" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_an_output_never_replaces_a_file_of_another_kind(run, write):
    first, second = write([call()], "a.jsonl"), write([call()], "b.jsonl")
    before = first.read_bytes()

    assert "will not be replaced" in run("--csv", first, second, exit_code=2).output
    assert first.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--ttft-slo", "500"), "with a unit"),
        (("--tpot-slo", "0ms"), "above zero"),
        (("--by", "colour"), "not one of tenant"),
        (("--since", "yesterday"), "neither an age"),
        (("--since", "1h", "--until", "2h"), "earlier than"),
        (("--fail-under", "95"), "needs --ttft-slo"),
        (("--ttft-slo", "chat", "--fail-under", "101"), "not a share"),
        (("--tempo", "ftp://x"), "HTTP URL"),
        (("--json", "--csv", "-"), "Only one"),
        (("--html", "no/such/folder.html"), "does not exist"),
    ],
)
def test_a_bad_option_gets_one_clear_error(arguments, words, run, write):
    assert words in run(write([call()]), *arguments, exit_code=2).output


def test_durations_take_any_units():
    assert [parse_duration(text) for text in ("500ms", "1h30m", " 1.5 S", "5", "-1s")] == [
        0.5,
        5400,
        1.5,
        None,
        None,
    ]


def test_a_share_is_never_rounded_to_all_or_nothing():
    assert [percent(share) for share in (0, 0.001, 0.999, 1, None)] == ["0%", "<1%", ">99%", "100%", "-"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(0.001, 1e6), st.text())
def test_printed_times_read_back_closely_and_any_name_is_printable(seconds, name):
    assert parse_duration(duration(seconds).replace(",", "")) == pytest.approx(seconds, rel=0.05)
    assert inert(name).isprintable()
