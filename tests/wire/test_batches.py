"""Reads are counted in batches. That must never change what a stream is found to hold."""

from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_prefilltap._tap import call
from otel_prefilltap._wire import skim
from otel_prefilltap._wire.reader import ReplyReader

from .harness import facts, reported
from .streams import APIS, WORD
from .test_properties import with_output

SKIMMED = sorted(APIS.keys() - {"gemini", "sglang"})


def odd_reads(api):
    """Each is a list of reads. Most begin and end just as a plain event does."""
    word, empty = api.frame(api.word("a")), api.frame(api.word(""))
    events = [*api.closing, {"error": {"code": 500}}, {"metrics": {"queue_time_ms": 0}}]
    special = [api.frame(with_output(api, event)) for event in events if isinstance(event, dict)]
    return [
        [empty],
        [word + word],
        [word + empty + word],
        [word[:-9], word[-9:]],
        [word + word[:9], word[9:]],
        [word.replace(b'"a"', b"null")],
        [b"\n"],
        *([event] for event in special),
        *([word + event + word] for event in special),
    ]


@pytest.mark.parametrize("name", SKIMMED)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_batches_give_what_reading_each_event_gives(tracer, name, data):
    api = APIS[name]
    plain = [api.word(WORD), api.word("b"), *([api.thought(WORD)] if api.thought else [])]
    runs = st.tuples(st.sampled_from(plain), st.integers(1, 40), st.sampled_from(odd_reads(api)))
    reads = [api.frame(event) for event in api.opening]
    for event, times, odd in data.draw(st.lists(runs, min_size=1, max_size=4)):
        reads += [api.frame(event)] * times + odd
    reads += [api.frame(event) for event in data.draw(st.sampled_from([api.closing, []]))]

    with patch.object(call, "MAX_BATCH_BYTES", data.draw(st.integers(400, 20_000))):
        batched = tracer.call(reads, api.path, api.request)
    with patch.object(skim.Skimmer, "_count_members", return_value=0):
        one_by_one = tracer.call(reads, api.path, api.request)

    assert (facts(batched), reported(batched)) == (facts(one_by_one), reported(one_by_one))


@pytest.mark.parametrize("name", SKIMMED)
def test_most_of_a_long_stream_is_never_parsed(tracer, name):
    api = APIS[name]
    with patch.object(ReplyReader, "read", autospec=True, side_effect=ReplyReader.read) as parsed:
        span = tracer.call(api.reads(words=1000), api.path, api.request)

    assert facts(span) == api.facts(chunks=1000)
    assert parsed.call_count < 25
