import logging

import pytest

from otel_prefilltap import instrument
from tests.support.clients import FLAVOURS
from tests.support.spans import Spans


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
