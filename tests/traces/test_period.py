"""`--since` and `--until` on files: the same report as from all of them, for a fraction of the parsing."""

import gzip
import os
import random
from datetime import datetime, timezone

import pytest

from otel_prefilltap._traces import period
from otel_prefilltap._traces.files import Files
from tests.support.traces import EPOCH_S, call, figures, in_flight, lines, spaced

DAY = 86_400
CALLS = spaced(480, every=900)  # five days
SINCE = 5 * DAY - 3600


def moment(seconds):
    return datetime.fromtimestamp(EPOCH_S + seconds, timezone.utc)


@pytest.fixture
def looked_at(monkeypatch):
    """The lines that were searched for their times."""
    seen, original = [], period.texts_near
    monkeypatch.setattr(
        "otel_prefilltap._traces.files.texts_near",
        lambda texts, *rest: original((seen.append(text) or text for text in texts), *rest),
    )
    return seen


@pytest.mark.parametrize(
    "calls",
    [
        CALLS,
        CALLS[::-1],
        CALLS[::2] + CALLS[1::2],
        random.Random(0).sample(CALLS, len(CALLS)),
        [*CALLS[:100], CALLS[-1], *CALLS[100:-1]],
    ],
    ids=["in order", "newest first", "two hosts joined", "shuffled", "one call out of place"],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_window_has_the_calls_of_that_time_however_the_file_is_ordered(report, write, calls, pack):
    path = write(pack(lines(calls).encode()))

    last_hour = report(path, "--since", moment(SINCE).isoformat())
    one_hour = report(path, "--since", moment(2 * DAY).isoformat(), "--until", moment(2 * DAY + 3599))

    assert figures(last_hour) == figures(report(CALLS[-4:]))
    assert figures(one_hour) == figures(report(CALLS[192:196]))
    assert last_hour["skipped_lines"] == 0


def test_only_the_lines_from_shortly_before_the_window_are_parsed(write):
    assert 4 <= len(Files([write(CALLS)], moment(SINCE)).calls()) <= 7


def test_rotated_files_are_passed_over_by_their_dates_unless_those_are_false(write, looked_at):
    paths = [write(gzip.compress(lines(CALLS[96 * day :][:96]).encode()), f"{day}.gz") for day in range(5)]
    for day, path in enumerate(paths):
        os.utime(path, (0, EPOCH_S + (day + 1) * DAY if day < 4 else 1))

    assert Files(paths, moment(SINCE)).calls()[-4:] == Files(paths).calls()[-4:]
    assert len(looked_at) == 4 * 2 + 96


def test_calls_that_began_long_before_the_window_and_reach_it_are_kept(write):
    ended, running = call("ended", SINCE - 7200, decode=7300), call("running", SINCE - 2000, decode=1280)
    path = write([*CALLS[:-4], in_flight([running], SINCE - 720), ended, *CALLS[-4:]])

    assert {each.tenant for each in Files([path], moment(SINCE)).calls()} == {"acme", "ended", "running"}


def test_a_window_with_no_calls_says_so(run, write):
    said = run(write(CALLS), "--since", moment(9 * DAY).isoformat(), exit_code=2).output

    assert "none for that service, tenant and time" in said


def test_an_old_file_that_begins_in_the_middle_of_a_line_is_no_error(report, write, tmp_path):
    old = tmp_path / "calls.jsonl.1"
    old.write_text(lines(CALLS[:100])[20:])

    assert report(old, write(CALLS[100:]), "--since", moment(SINCE).isoformat())["requests"] == 4
