import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from otel_prefilltap import _names as names
from otel_prefilltap._analysis import follow
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._analysis.report import analyse
from otel_prefilltap._show.overview import overview
from otel_prefilltap._show.screen import Screen, shorten_apart
from otel_prefilltap._traces.files import Files
from tests.show.samples import HOSTILE, crowd, retried
from tests.support.traces import bursts, call, lines, mixed, spaced, timed_out


def words(output):
    return " ".join(output.split())


def rows(output):
    """The cells of the one table."""
    [_, table] = re.split("^─+\n", output, flags=re.MULTILINE)
    return [re.split(r"\s{2,}", line) for line in table.partition("\n\n")[0].splitlines()]


def test_one_screen_has_the_verdict_the_slo_one_table_worst_first_and_one_change(run, write):
    output = run(write([*bursts(), *spaced(20, "fine", at=200)]), "--ttft-slo", "chat").output

    assert "globex" in output.splitlines()[0]
    assert "SLO: first token within 500ms, for 95% of calls. Missed (✗) for 3 of 4 tenants." in output
    assert [row[0] for row in rows(output)] == ["globex", "initech", "acme", "fine"]
    assert output.count("Best change:") == 1


def test_details_have_every_table(run, write):
    output = run(write(mixed()), "--ttft-slo", "chat", "--details").output

    assert "globex" in output.splitlines()[0] and "As above" not in output
    assert re.search(r"^initech +61 +1 +0 +1 +60ms +2\.76s +2\.76s +60$", output, re.MULTILINE)
    assert re.search(r"^initech +61 .* 59\.0% ✗", output, re.MULTILINE)
    assert re.search(r"^initech +globex +4\d\.\ds", output, re.MULTILINE)


def test_a_share_just_under_the_target_does_not_read_as_the_target(run, write):
    path = write([*spaced(474), *spaced(25, at=0.5, prefill=1)])  # 94.99%

    assert "94.9% ✗" in run(path, "--ttft-slo", "chat").output


def test_an_slo_that_judges_no_call_names_the_one_that_would(run, write):
    output = run(write(spaced(10, server=2)), "--ttft-slo", "chat").output

    assert "No call can be judged by it. For calls that are not streamed, give --total-slo." in words(output)


def test_many_tenants_fit_and_the_rest_are_counted(run, write):
    output = run(write(crowd(200)), "--ttft-slo", "chat").output

    assert len(output.splitlines()) <= 40
    assert f"{201 - len(rows(output))} more tenants" in words(output)


@pytest.mark.parametrize("width", [30, 60, 80, 100])
def test_no_amount_of_findings_and_warnings_overflows_the_screen(width, hostile):
    report = analyse(Files([str(hostile)]), Options())
    report.findings *= 30
    report.warnings = report.notes = ["word " * 400] * 30
    screen = Screen(Console(width=width, file=io.StringIO()))
    shown = overview(screen, report)

    assert len(shown) <= 40 and max(line.cell_len for line in shown) <= width
    assert re.search(r"Not shown: \d+ more warnings", words(" ".join(line.plain for line in shown)))


@pytest.mark.parametrize("details", [[], ["--details"]])
def test_the_terminal_view_fits_and_keeps_names_inert(details, run, hostile, write):
    widest = [
        call(HOSTILE[5], pool_wait=900, decode=90_000, attributes={names.SLOW_READER: True}),
        call(server=1),
    ]
    everything = ("--ttft-slo", "1s", "--tpot-slo", "1s", "--by", "tenant,model", "--compare", hostile)
    output = run(hostile, write(widest, "wide.jsonl"), *everything, *details).output

    assert max(map(cell_len, output.splitlines())) <= 100
    assert all(line.isprintable() for line in output.split("\n"))
    assert "\\x1b[2J[bold red]x[/] :fire:" in words(output)


def test_the_verdict_survives_the_longest_names(run, write):
    small = [f"{'org-' * 30}{number}{'-prod' * 25}" for number in range(4)]
    output = run(write(bursts(small=small, heavy="globex " * 36)), "--ttft-slo", "chat").output

    assert len(output.splitlines()) <= 40 and "noisy tenant" in words(output)
    assert len({row[0] for row in rows(output)}) == 5


@given(st.lists(st.text("ab名", max_size=3), unique=True, min_size=1), st.integers(12, 40))
def test_long_names_that_differ_in_the_middle_stay_different(middles, width):
    short = shorten_apart([f"{'org-' * 20}{middle}{'-prod' * 20}" for middle in middles], width)

    assert len(set(short)) == len(middles) and max(map(cell_len, short)) <= width


def test_one_tenant_is_shown_alone_with_who_delayed_it(run, write):
    output = run(write(bursts()), "--tenant", "acme").output

    assert [row[0] for row in rows(output)] == ["acme"]
    assert "60 calls of acme" in output and "Queued or stalled behind: globex" in output


def test_the_worst_hours_of_a_week_are_shown_in_order_of_time(run, write):
    week = [call(at=3600 * hour, prefill=9 if hour in (5, 150) else 0.05)[:1] for hour in range(168)]
    shown = rows(run(write(week), "--by", "hour").output)

    assert shown == sorted(shown) and sum("9.01s" in row for row in shown) == 2


def test_retries_are_shown_as_the_app_and_as_the_server_saw_them(run, write):
    output = run(write([spans for at in range(0, 100, 10) for spans in retried(at)])).output

    assert "the app saw 10 calls: 0% failed, TTFT p95 2.06s" in words(output)
    assert "The server saw 20 attempts: 50% failed, TTFT p95 60ms" in words(output)
    assert rows(output)[0][:4] == ["acme", "10", "0", "2.06s"]


def test_calls_still_running_are_counted_by_tenant(run, write):
    output = run(write([*spaced(3), *spaced(2, "globex", outcome=names.RUNNING)])).output

    assert "Still running when last seen: 2 of globex." in output


def test_a_comparison_names_its_baseline_gives_differences_and_marks_what_is_worse(run, write, monkeypatch):
    monkeypatch.chdir(write([*spaced(20), *spaced(20, "globex")], "before.jsonl").parent)
    after = write([*spaced(20), *spaced(20, "globex", queue=2)])
    output = run(after, "--compare", "before.jsonl", "--fail-on-regression", exit_code=1).stdout

    assert "Baseline (before.jsonl) → now" in output
    assert [row[:3] for row in rows(output)] == [
        ["globex", "WORSE", "60ms→2.06s (+2.00s)"],
        ["acme", "no change", "60ms→60ms (0ms)"],
    ]


def test_follow_prints_the_screen_again_when_the_file_grows(run, write, monkeypatch):
    path = write(b"")
    additions = [lines(spaced(3, every=1)), "", lines([timed_out("globex", at=4)])]

    def grow(seconds):
        if not additions:
            raise KeyboardInterrupt
        with path.open("a") as file:
            file.write(additions.pop(0))

    monkeypatch.setattr(follow.time, "sleep", grow)
    _, empty, first, second = run(path, "--follow").output.split("As of ")

    assert "Trying again" in words(empty)
    assert ([row[0] for row in rows(first)], len(rows(second))) == (["acme"], 2)
