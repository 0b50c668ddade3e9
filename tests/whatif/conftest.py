import pytest

from tests.support.traces import lines


@pytest.fixture
def write(tmp_path):
    def write(calls):
        (tmp_path / "t.jsonl").write_text(lines(calls))
        return tmp_path / "t.jsonl"

    return write
