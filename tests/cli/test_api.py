"""`otel_prefilltap.report()` gives what the command gives."""

import csv
import gc
import io
import json
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta, timezone

import pytest

import otel_prefilltap
from tests.show.samples import retried
from tests.support.traces import EPOCH_S, bursts, spaced


@pytest.mark.parametrize(
    ("keywords", "flags"),
    [
        ({"ttft_slo": 0.5}, "--ttft-slo 500ms"),
        ({"ttft_slo": ["chat", {"globex": timedelta(seconds=9)}]}, "--ttft-slo chat --ttft-slo globex=9s"),
        ({"by": ("tenant", "prompt_length"), "tpot_slo": None}, "--by tenant,prompt-length"),
        ({"since": datetime.fromtimestamp(EPOCH_S + 20, timezone.utc)}, "--since 2026-05-28T20:27:00"),
    ],
)
def test_the_result_is_the_commands(keywords, flags, write, run):
    path = write(bursts())
    result = otel_prefilltap.report(path, **keywords)

    assert json.loads(json.dumps(result.to_dict())) == json.loads(run(path, *flags.split(), "--json").stdout)
    assert (result.findings[0].kind, result.findings[0].about[0]) == ("noisy_tenant", "globex")


def test_the_calls_are_the_rows_of_the_commands_file(write, run):
    path = write([*spaced(3), *(attempts := retried(500))])
    calls = otel_prefilltap.report(path).calls
    rows = list(csv.DictReader(io.StringIO(run(path, "--calls", "-").stdout)))

    assert [list(each) for each in calls] == [list(each) for each in rows] and len(calls) == 5
    assert {"cached_tokens", "reasoning_tokens", "streamed", "service", "host"} < calls[0].keys()
    assert (calls[-1]["retry_of"], calls[-1]["ttft"]) == (attempts[0][0]["span_id"], 0.06)


def test_a_baseline_is_compared(write):
    result = otel_prefilltap.report(write(spaced(20, queue=2)), compare=write(spaced(20), "before.jsonl"))

    assert result.compare["groups"][0]["verdict"] == "worse"


@pytest.mark.parametrize(
    ("files", "keywords", "error", "words"),
    [
        ([], {}, ValueError, "Give one source"),
        (["absent.jsonl"], {}, ValueError, "No such file"),
        (["a"], {"ttft_slo": "500"}, ValueError, "with a unit"),
        (["a"], {"ttft_slo": -1}, ValueError, "above zero"),
        (["a"], {"ttft": 1}, TypeError, "no keyword 'ttft'"),
    ],
)
def test_a_mistake_raises_and_says_what_it_is(files, keywords, error, words):
    with pytest.raises(error, match=words):
        otel_prefilltap.report(*files, **keywords)


def test_nothing_is_left_on_disk_once_the_result_is_gone(write, tmp_path, monkeypatch):
    path, folder = write(spaced(3)), tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    assert otel_prefilltap.report(path).requests == 3
    gc.collect()
    assert not list(folder.iterdir())


def test_a_script_with_no_main_guard_runs_once_on_a_large_file(write, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, otel_prefilltap, otel_prefilltap._traces.parsing as parsing\n"
        "parsing._BYTES_BEFORE_WORKERS, parsing._WORKERS = 0, 2\n"
        "print('began'); result = otel_prefilltap.report(sys.argv[1]); print(result.requests)"
    )
    ran = subprocess.run(
        [sys.executable, "-Werror", script, write(spaced(3))], capture_output=True, text=True
    )

    assert (ran.stdout, ran.stderr) == ("began\n3\n", "")
