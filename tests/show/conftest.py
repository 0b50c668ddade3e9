import pytest

from tests.show.samples import hostile_calls


@pytest.fixture
def hostile(write):
    return write(hostile_calls())
