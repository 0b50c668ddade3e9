import gzip
import time
from datetime import datetime, timedelta, timezone

import pytest

from otel_prefilltap._analysis import follow as following
from otel_prefilltap._analysis.options import Options
from otel_prefilltap._traces import recent
from otel_prefilltap._traces.backends.jaeger import Jaeger
from otel_prefilltap._traces.files import Files
from tests.support.traces import EPOCH_S, bursts, call, in_flight, lines, spaced
from tests.traces.fakes import FakeJaeger, serving


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.setattr(following, "_PAUSE_SECONDS", 0)
    return lambda source: following.follow(source, Options())


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_files_are_followed_as_they_appear_grow_and_rotate(follow, tmp_path):
    reports, path = follow(Files([tmp_path / "*.jsonl*"])), tmp_path / "a.jsonl"
    assert "No such file" in str(next(reports))

    unfinished = lines([call(at=5)])
    append(path, lines(spaced(3, every=1)) + unfinished[:100])
    assert next(reports).requests == 3

    append(path, unfinished[100:])
    path.rename(tmp_path / "a.jsonl.1")
    append(path, lines([call(at=6)]))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines([call(at=7)]).encode()))
    report = next(reports)
    assert (report.requests, report.skipped_lines) == (6, 0)

    path.write_text(lines([call(at=8)[:1]]))
    assert next(reports).requests == 7


def test_a_running_call_is_replaced_when_it_ends(follow, write):
    long = call(decode=9)
    reports = follow(Files([path := write([in_flight([long], 3)])]))
    assert next(reports).overall.running == 1

    append(path, lines([long, in_flight([long], 5)]))
    overall = next(reports).overall
    assert (overall.requests, overall.running) == (1, 0)


def test_only_the_last_minutes_and_so_many_calls_are_kept(follow, write, monkeypatch):
    reports = follow(Files([path := write(spaced(100, every=10))]))
    assert next(reports).requests == 31

    monkeypatch.setattr(recent, "_MAX_RECORDS", 20)
    append(path, lines(spaced(500, at=1000, every=0.01)))
    assert next(reports).requests == 20


def test_a_backend_is_followed_through_an_outage(follow):
    now, at = datetime.now(timezone.utc), time.time() - EPOCH_S
    with serving(fake := FakeJaeger([call(at=at - 200), call(at=at - 5)], ui_api=True)) as url:
        reports = follow(Jaeger(url=url, since=now - timedelta(minutes=5), until=now))
        assert next(reports).requests == 2

        fake.overloads += [503] * 6
        assert "answered 503" in str(next(reports))

        fake.traces |= FakeJaeger([call(at=at)], ui_api=True).traces
        assert next(reports).requests == 3


def test_a_source_that_was_cut_off_accuses_nobody_at_the_next_refresh_either(follow, write, monkeypatch):
    path, whole = write(bursts()), Files.watch

    def watch_and_cut_off_once(files):
        read_new, reasons = whole(files), ["the backend gave only a part."]

        def read(reading):
            reading.cut_off += [reasons.pop()] if reasons else []
            return read_new(reading)

        return read

    monkeypatch.setattr(Files, "watch", watch_and_cut_off_once)
    reports = follow(Files([path]))

    for report in next(reports), next(reports):
        assert not report.complete and "noisy_tenant" not in [each.kind for each in report.findings]
