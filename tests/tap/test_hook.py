"""Private parts of httpx that move, and other libraries that patch the same ones."""

from unittest import mock

import httpx
import pytest

from otel_prefilltap import instrument, uninstrument
from tests.support.clients import FLAVOURS, MOCK_URL, mock_call
from tests.support.server import REPLY
from tests.support.spans import Spans

METHOD = "_send_single_request"


@pytest.mark.parametrize(
    ("owner", "part"),
    [
        (httpx.AsyncClient, METHOD),
        (httpx.Client, "_transport_for_url"),
        (httpx.Response, "_get_content_decoder"),
    ],
)
def test_a_missing_part_is_told_once_and_that_package_is_left_alone(owner, part, told):
    spans = Spans()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, part)
        instrument(tracer_provider=spans.provider)
        instrument(tracer_provider=spans.provider)
    assert mock_call().content == b"".join(REPLY)
    assert spans.all() == ()

    FLAVOURS[-1].fetch(MOCK_URL, transport=FLAVOURS[-1].mock())
    assert len(spans.trees()) == 1
    (line,) = told()
    assert f"httpx {httpx.__version__}" in line


def test_a_changed_signature_is_told_once_and_the_call_goes_through(monkeypatch, told, contained_faults):
    monkeypatch.setattr(httpx.Client, METHOD, lambda self, options, request: (options, request))
    instrument(tracer_provider=Spans().provider)
    client = httpx.Client(transport=httpx.BaseTransport())
    results = [getattr(client, METHOD)(1, request=2) for _ in range(2)]
    uninstrument()

    assert (results, len(told())) == ([(1, 2)] * 2, 1)
    contained_faults.clear()


def patched_by_another_library():
    original = getattr(httpx.Client, METHOD)
    return mock.patch.object(httpx.Client, METHOD, lambda self, request: original(self, request))


def test_under_another_patch_we_can_be_turned_off_and_on(spans):
    with patched_by_another_library():
        mock_call()
        uninstrument()
        mock_call()
        assert len(spans.trees()) == 1
        instrument(tracer_provider=spans.provider)
        mock_call()
    mock_call()

    assert len(spans.trees()) == 3


def test_instrumenting_again_mends_a_hook_that_another_library_undid():
    spans = Spans()
    with patched_by_another_library():
        instrument(tracer_provider=spans.provider)
    instrument(tracer_provider=spans.provider)
    mock_call()

    assert len(spans.trees()) == 1
