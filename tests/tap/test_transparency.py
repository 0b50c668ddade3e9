"""The app, and the server, get the same with us as without."""

import copy
import gc
import gzip
import itertools
import pickle
import threading
import tracemalloc
import weakref
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import Span, Tracer

from otel_prefilltap import flush, instrument, uninstrument
from otel_prefilltap._tap.clients import hook
from otel_prefilltap._wire.reader import ReplyReader
from tests.support.clients import FLAVOURS, MOCK_URL, PLAIN, mock_call, mock_client
from tests.support.server import CHAT, DONE, FINISH, REPLY, ROLE, Script, event, serve, token, usage
from tests.support.spans import Spans

ENCODERS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}
ODD_EVENTS = [
    event(choices=None),
    event(choices=[]),
    event(choices=[None, 3, {"delta": None}, {"index": 7, "delta": {"content": "x"}}]),
    event(usage={"prompt_tokens": -1, "completion_tokens": 10**30}),
    event(error="words"),
    b"data: {\n\n",
    b"data: " + b"[" * 2000 + b"\n\n",
    b": ping\r\n\r\n",
]
bodies = st.lists(st.sampled_from([*REPLY, token("é漢"), *ODD_EVENTS]) | st.binary(max_size=30), max_size=12)


@st.composite
def splits(draw, body):
    cuts = sorted(draw(st.lists(st.integers(0, len(body)), max_size=10)))
    return [body[start:end] for start, end in itertools.pairwise([0, *cuts, len(body)])]


def experience(flavour, reads, headers, kind):
    async def scenario(caller):
        response, seen = await caller.open(MOCK_URL), []
        try:
            async for read in caller.reads(response, kind):
                seen.append((type(read), read))
        except Exception as error:
            seen.append((type(error), str(error), type(error.__cause__), type(error.__context__)))
        seen += [type(response), response.is_closed, response.num_bytes_downloaded, response.headers.raw]
        await caller.close(response)
        return seen

    return flavour.run(scenario, transport=flavour.mock(reads, headers=headers))


@settings(max_examples=250)
@given(st.sampled_from(FLAVOURS), bodies, st.sampled_from(sorted(ENCODERS)), st.data())
def test_any_body_split_or_cut_anywhere_reads_the_same(flavour, pieces, encoding, data):
    body = ENCODERS[data.draw(st.sampled_from([encoding, encoding, "identity"]))](b"".join(pieces))
    cut = data.draw(st.none() | st.integers(0, len(body)))
    reads = data.draw(splits(body[:cut]))
    if cut is not None and data.draw(st.booleans()):
        reads.append(flavour.package.ReadError("cut"))
    case = (
        flavour,
        reads,
        {"content-encoding": encoding},
        data.draw(st.sampled_from(["bytes", "raw", "lines"])),
    )

    uninstrument()
    without = experience(*case)
    spans = Spans()
    instrument(tracer_provider=spans.provider)

    assert experience(*case) == without
    assert len(spans.trees()) == 1


@settings(max_examples=100)
@given(
    st.sampled_from(FLAVOURS), st.sampled_from(sorted(ENCODERS)), st.sampled_from([b"\n", b"\r\n"]), st.data()
)
def test_any_framing_gives_the_same_facts(flavour, encoding, newline, data):
    body = b"".join([b": ping\n\n", ROLE, token("é"), token("漢"), FINISH, usage(10, 2), DONE])
    reads = data.draw(splits(ENCODERS[encoding](body.replace(b"\n", newline))))
    spans = Spans()
    instrument(tracer_provider=spans.provider)
    flavour.fetch(MOCK_URL, transport=flavour.mock(reads, headers={"content-encoding": encoding}))

    tree = spans.tree()
    assert (tree["prefilltap.outcome"], tree["prefilltap.chunks"]) == ("ok", 2)
    assert tree["gen_ai.usage.output_tokens"] == 2


def test_a_body_cut_at_any_byte_is_no_success_before_its_finish_reason(spans):
    body = b"".join([token(), FINISH, DONE])
    for cut in range(len(body) + 1):
        mock_call([body[:cut]])

    finished_at = len(token() + FINISH.rstrip())
    outcomes = [tree["prefilltap.outcome"] for tree in spans.trees()]
    assert outcomes == ["truncated"] * finished_at + ["ok"] * (len(body) + 1 - finished_at)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_each_read_reaches_the_app_before_the_next_is_sent(flavour, spans, encoding):
    pieces = [ROLE, *[token()] * 5, FINISH, DONE]
    packer = zlib.compressobj(wbits=31)
    packed = [packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces]
    packed[-1] += packer.flush()
    sent = [threading.Event() for _ in pieces]
    steps = itertools.chain(*zip(packed if encoding == "gzip" else pieces, sent, strict=True))

    async def scenario(caller):
        reads = caller.reads(await caller.open(server.chat_url))
        for piece, go_on in zip(pieces, sent, strict=True):
            assert await anext(reads) == piece
            go_on.set()
        await reads.rest()

    with serve(Script(list(steps), headers={"content-encoding": encoding})) as server:
        flavour.run(scenario, timeout=10)

    assert spans.tree()["prefilltap.chunks"] == 5


def test_the_request_goes_out_unchanged(flavour):
    request = {"headers": {"x-tenant-id": "acme"}, "params": {"key": "1"}}
    with serve() as server:
        without = flavour.fetch(server.chat_url, request).request
        instrument(tracer_provider=Spans().provider)
        traced = flavour.fetch(server.chat_url, request).request

    assert server.requests[0] == server.requests[1]
    assert traced.extensions == without.extensions


def test_the_apps_own_trace_extension_gets_the_same_steps(flavour):
    def steps():
        async def anote(name, info):
            seen.append(name)

        seen = []
        note = anote if flavour.is_async else lambda name, info: seen.append(name)
        response = flavour.fetch(server.chat_url, {"extensions": {"trace": note}})
        assert response.request.extensions["trace"] is note
        return seen

    with serve() as server:
        without, spans = steps(), Spans()
        instrument(tracer_provider=spans.provider)
        assert steps() == without

    assert "http11.response_closed.complete" in without
    assert spans.tree().seconds("network") > 0


def test_a_response_can_still_be_pickled_and_copied(spans):
    response = mock_call()

    assert pickle.loads(pickle.dumps(response)).content == copy.deepcopy(response).content == response.content


def test_the_apps_exception_is_the_very_same_object(flavour, spans):
    def refuse(request):
        raise error

    error = LookupError("the app's")
    for transport in (flavour.package.MockTransport(refuse), flavour.mock([token(), error])):
        with pytest.raises(LookupError) as raised:
            flavour.fetch(MOCK_URL, transport=transport)
        assert raised.value is error

    assert [tree["error.type"] for tree in spans.trees()] == ["LookupError"] * 2


def test_a_fault_in_our_parser_is_told_once_without_its_words(spans, monkeypatch, contained_faults, told):
    def read(self, data):
        raise ValueError("the prompt")

    monkeypatch.setattr(ReplyReader, "read", read)
    assert mock_call().content == mock_call().content == b"".join(REPLY)

    assert len(spans.trees()) == 2
    (line,) = told()
    assert "ValueError" in line
    assert "the prompt" not in line
    contained_faults.clear()


@pytest.mark.parametrize(("owner", "method"), [(Tracer, "start_span"), (Span, "end")])
def test_a_fault_in_the_apps_provider_stays_out_of_the_call(
    spans, owner, method, contained_faults, monkeypatch
):
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)

    assert mock_call().content == b"".join(REPLY)
    assert "ZeroDivisionError" in contained_faults.pop()
    contained_faults.clear()


def test_memory_and_span_events_do_not_grow_with_the_stream(spans):
    def held_during(count):
        return (tracemalloc.get_traced_memory()[0] for _ in itertools.islice(reads, count))

    tokens = (bytes(bytearray(piece)) for piece in itertools.repeat(token(), 12_000))
    with mock_client(tokens) as client, client.stream("POST", MOCK_URL, json=CHAT) as response:
        reads = response.iter_raw()
        tracemalloc.start()
        try:
            max(held_during(6000))  # fills what all streams to a server share
            least, most = min(held_during(1000)), max(held_during(4000))
        finally:
            tracemalloc.stop()

    assert most - least < 64 * 1024
    assert len(spans.tree().children["decode"].events) <= 16


def test_a_finished_call_does_not_hold_on_to_the_response():
    instrument(tracer_provider=Spans().provider)
    response = PLAIN.fetch(MOCK_URL, transport=PLAIN.mock())
    references = weakref.ref(response), weakref.ref(response.request)
    del response
    gc.collect()

    assert flush()
    assert [reference() for reference in references] == [None, None]


def test_a_response_that_is_kept_does_not_hold_on_to_what_was_learned():
    instrument(tracer_provider=Spans().provider)
    learned = weakref.ref(hook.tap._servers.get())
    response = PLAIN.fetch(MOCK_URL, transport=PLAIN.mock())
    uninstrument()
    gc.collect()

    assert response.status_code == 200 and learned() is None


def test_one_garbage_collection_frees_a_requests_body(spans):
    body = {**CHAT, "messages": [{"role": "user", "content": "x" * 5_000_000}]}
    mock_call()
    tracemalloc.start()
    try:
        mock_call(json=body)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()

    assert held < 1_000_000
