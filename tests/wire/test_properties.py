"""Framing, junk and batching change nothing, and work grows no faster than the input."""

import copy
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_prefilltap._wire import reader
from otel_prefilltap._wire.dialects import dialects_for
from otel_prefilltap._wire.reader import ReplyReader
from otel_prefilltap._wire.request import read_request

from .harness import Tracer, document, facts, in_pieces, sse
from .streams import APIS, DONE, WORD, unstreamed

apis = st.sampled_from(list(APIS.values()))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
junk = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=4
)


def cut(body, offsets):
    edges = sorted({0, len(body), *(offset % (len(body) + 1) for offset in offsets)})
    return [body[start:end] for start, end in pairwise(edges)]


@given(
    apis,
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"data: ", b"data:"]),
    st.sampled_from([None, 0, 2]),
    st.sampled_from([b"", b": ping\n", b"id: 1\nretry: 5\n", b"\n"]),
    st.sampled_from([b"", b"\xef\xbb\xbf", b"\n\n"]),
    st.just(range(10_000)) | st.lists(st.integers(0, 10_000)),
)
def test_framing_changes_nothing(api, newline, field, indent, before_each, start, offsets):
    def frame(event):
        if isinstance(event, bytes) or api.json_lines:
            return api.frame(event)
        lines = json.dumps(event, indent=indent, ensure_ascii=False).encode().splitlines()
        return before_each + b"".join(field + line + b"\n" for line in lines) + b"\n"

    body = (start + b"".join(map(frame, api.events(words=4)))).replace(b"\n", newline)
    assert facts(Tracer().call(cut(body, offsets), api.path, api.request)) == api.facts(chunks=4)


def test_event_of_thousands_of_lines_some_of_them_whole_objects(tracer):
    lines = [b'{"usage": {"prompt_tokens": 11}, "logprobs": [', *[b'{"token": "}"}', b","] * 2000, b"{}]}"]
    event = b"".join(b"data: %b\n" % line for line in lines) + b"\n"
    assert facts(tracer.call([event, DONE])) == {"outcome": "ok", "input": 11}


@given(apis, st.lists(st.tuples(st.integers(0, 20), junk, st.integers(0, 30)), max_size=4))
def test_junk_events_change_nothing(api, insertions):
    reads = api.reads(words=4)
    for position, value, length in insertions:
        payload = json.dumps(value).encode()[: length or None]  # also cut short
        reads.insert(position, payload + b"\n" if api.json_lines else b"data: " + payload + b"\n\n")
    assert facts(Tracer().call(reads, api.path, api.request)) == api.facts(chunks=4)


def places(value):
    """Each (container, key) of a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_any_value_of_the_wrong_type_still_gives_one_span(tracer, api):
    original = {"events": api.events(words=1, thoughts=bool(api.thought)), "whole": api.whole}
    reply = copy.deepcopy(original)
    for holder, key in list(places(reply))[1:]:
        kept = holder[key]
        for holder[key] in (None, True, -1, 2**70, 0.5, "\ud800", [None], {"type": []}):
            if any(inner is holder for inner, _ in places(reply["events"])):
                frames = [
                    e if isinstance(e, bytes) else b"data: %b\n\n" % json.dumps(e).encode()
                    for e in reply["events"]
                ]
                span = tracer.call(frames, api.path, api.request)
            else:
                span = tracer.call([json.dumps(reply["whole"]).encode()], *unstreamed(api))
            document(span)  # raises for a string that an exporter could not encode
            assert all(0 <= value < 2**63 for value in span.values() if type(value) is int)
        holder[key] = kept


def new_reader(api):
    request, _ = read_request(dialects_for(api.path), document(api.request))
    return ReplyReader(request)


def with_output(api, event):
    """The event merged with a plain one, as when a last token shares its chunk with the counts."""

    def merge(plain, other):
        if isinstance(plain, dict) and isinstance(other, dict):
            return plain | other | {key: merge(plain[key], other[key]) for key in plain.keys() & other.keys()}
        if isinstance(plain, list) and isinstance(other, list) and other:
            return [merge(plain[0], other[0])]
        return other or plain

    return merge(api.word(WORD), event)


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@settings(max_examples=60)
@given(data=st.data())
def test_skimming_gives_what_reading_each_event_gives(api, data):
    special = [event for event in api.opening + api.closing if isinstance(event, dict)]
    special += [{"error": {"code": 500}}, {"metrics": {"queue_time_ms": 1}}]
    special += [{"done": True}] if api.json_lines else [{"stop": True}] if api is APIS["llamacpp"] else []
    plain = [api.word(WORD), api.word("true"), *([api.thought(WORD)] if api.thought else [])]
    rare = [api.word(""), *api.closing, *special, *(with_output(api, event) for event in special)]
    runs = st.tuples(st.sampled_from(plain), st.integers(1, 12), st.lists(st.sampled_from(rare), max_size=1))

    skimming, reading = new_reader(api), new_reader(api)
    for event, times, others in [(plain[0], 1, []), *data.draw(st.lists(runs, max_size=5))]:
        reads = [api.frame(each) for each in [event] * times + others]
        found = skimming.skim(reads) or skimming.read(b"".join(reads))
        assert found == sum(map(reading.read, reads))
        assert skimming.reply == reading.reply


@pytest.mark.parametrize("name", sorted(APIS.keys() - {"gemini", "sglang"}))
def test_plain_events_are_skimmed(name):
    api = APIS[name]
    replies, reads = new_reader(api), [api.frame(api.word(WORD))] * 10
    replies.read(reads[0])
    assert replies.skim(reads) == 10


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_long_stream_counts_every_chunk(tracer, api):
    thoughts = 300 if api.thought else 0
    span = tracer.call(api.reads(words=700, thoughts=thoughts), api.path, api.request)
    assert facts(span) == api.facts(chunks=700 + thoughts)


HOSTILE = {
    "one huge line": b'data: {"x": "' + b"a" * 100_000 + b'"}\n\n',
    "deep arrays": b'data: {"x": ' + b"[" * 50_000 + b"]" * 50_000 + b"}\n\n",
    "deep objects over lines": b'data: {"x":\n' * 5_000 + b"data: {}\n" + b"data: }\n" * 5_000 + b"\n",
    "an event that never ends": b"data: {\n" + b'data: "x": {},\n' * 5_000 + b"\n",
    "open quotes": b'data: {"' + b'\\"' * 50_000 + b"}\n\n",
    "a huge number": b'data: {"usage": {"prompt_tokens": ' + b"9" * 50_000 + b"}}\n\n",
    "not UTF-8": b'data: {"x": "\xff\xfe"}\n\n',
}


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_event_is_parsed_a_few_times_at_most(monkeypatch, name, size):
    parsed = []
    monkeypatch.setattr(
        reader, "loads", lambda data, loads=reader.loads: parsed.append(len(data)) or loads(data)
    )
    api = APIS["chat"]
    body = HOSTILE[name] + sse(api.word("Hi")) + DONE
    replies = new_reader(api)

    assert sum(map(replies.read, in_pieces(body, size))) == 1
    assert replies.reply.done
    assert sum(parsed) <= 2 * len(body)


@pytest.mark.parametrize("piece", [b"a" * 100, b"\ndata: " + b"{" * 100], ids=["one line", "many lines"])
def test_event_too_large_to_hold_is_not_called_truncated(monkeypatch, tracer, piece):
    monkeypatch.setattr(reader, "MAX_HELD_BYTES", 1000)
    assert facts(tracer.call([b"data: {", *[piece] * 20])) == {"outcome": "ok"}


def test_event_broken_by_a_blank_line_is_not_counted_among_whole_ones():
    api = APIS["chat"]
    word, replies = sse(api.word("Hi")), new_reader(api)
    replies.read(word)
    assert replies.read(word * 5 + word.replace(b'"content":', b'"content":\n\n') + word * 5) == 10
