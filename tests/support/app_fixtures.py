import logging

import pytest

from otel_prefilltap import instrument
from otel_prefilltap._tap import heartbeat
from tests.support.clients import FLAVOURS
from tests.support.spans import Spans


@pytest.fixture(autouse=True)
def _no_chance_lag(request, monkeypatch):
    """A busy machine pauses any test, which would add lag to its calls. Ask for `real_lag` to see lag."""
    if "real_lag" not in request.fixturenames:
        monkeypatch.setattr(heartbeat, "MIN_PAUSE", float("inf"))


@pytest.fixture
def real_lag():
    """Leaves the heartbeat as it is shipped."""


@pytest.fixture
def spans():
    spans = Spans()
    instrument(tracer_provider=spans.provider)
    return spans


@pytest.fixture(params=FLAVOURS, ids=str)
def flavour(request):
    return request.param


@pytest.fixture(params=[flavour for flavour in FLAVOURS if flavour.is_async], ids=str)
def async_flavour(request):
    return request.param


@pytest.fixture
def told(caplog):
    """Gives the warnings that anyone has logged so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
