"""What must hold for any bytes. Each target takes one input from the fuzzer, and has seeds to start from."""

import base64
import json
import math
import random
from functools import cache

import httpx
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_prefilltap import TapTransport, _guard
from otel_prefilltap._phases.prefix_memory import PrefixMemory
from otel_prefilltap._wire.dialects import dialects_for
from otel_prefilltap._wire.fields import IN_BODY, IN_HEADERS, IN_SERVER_TIMING
from otel_prefilltap._wire.reader import ReplyReader
from otel_prefilltap._wire.request import read_request
from otel_prefilltap._wire.values import loads
from tests.wire.bedrock import BEDROCK, frame
from tests.wire.harness import document, facts, sse
from tests.wire.streams import APIS, DONE, chunk, unstreamed
from tests.wire.test_embeddings import CASES

# An input's first byte chooses one of these.
STREAMING = [*APIS.values(), *BEDROCK.values()]
ASKS = [ask for api in STREAMING for ask in ((api.path, api.request), unstreamed(api))]
ASKS += [(path, ask) for _, path, ask, _, _ in CASES.values()]
LONGEST_TEXT = 300
_prefixes = PrefixMemory()


def _ask(data):
    return ASKS[data[0] % len(ASKS)] if data else ASKS[0]


def _splits(body):
    """Whole, a read for each event, and cut at random."""
    yield [body]
    events = body.split(b"\n\n")
    yield [event + b"\n\n" for event in events[:-1]] + events[-1:]
    rng = random.Random(len(body))
    cuts = sorted(rng.randint(0, len(body)) for _ in range(rng.randint(1, 12)))
    yield [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]


def _check_exportable(value):
    if isinstance(value, tuple):
        for item in value:
            _check_exportable(item)
    elif isinstance(value, str):
        assert len(value) <= LONGEST_TEXT and value.encode() is not None
    else:
        assert math.isfinite(value) and -(2**63) <= value < 2**63


def request(data):
    """A path, a newline and a body."""
    path, _, body = data.partition(b"\n")
    if found := read_request(dialects_for(path.decode(errors="replace")), body):
        asked, prompt = found
        for value in (
            asked.model,
            asked.choices,
            asked.max_tokens,
            asked.temperature,
            asked.top_p,
            asked.seed,
        ):
            _check_exportable(value or 0)
        reuse = _prefixes.compare(0, prompt)
        assert 0 <= reuse.repeated_bytes <= reuse.reusable_bytes <= reuse.prompt_bytes <= len(body)


def frames(data):
    """A frame's type, a newline and its payload: the fuzzer alone seldom keeps lengths and base64 valid."""
    kind, _, payload = data.partition(b"\n")
    event = {"bytes": base64.b64encode(payload).decode()} if kind == b"chunk" else loads(payload)
    body = frame(kind[:50].decode("ascii", "ignore"), event) * 2
    for api in (BEDROCK["converse"], BEDROCK["claude"]):
        reply(bytes([ASKS.index((api.path, api.request))]) + body)


def reply(data):
    """However a body is split into reads, it says the same."""
    path, body = _ask(data)
    asked, _ = read_request(dialects_for(path), document(body))
    results = []
    for reads in _splits(data[1:]):
        reader = ReplyReader(asked)
        results.append((sum(map(reader.read, reads)) + reader.end(), reader.reply))
    assert results[0] == results[1] == results[2], (data, results)


@cache
def _client():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    mock = httpx.MockTransport(lambda sent: sent.extensions["reply"])
    transport = TapTransport(mock, tracer_provider=provider)
    return httpx.Client(transport=transport, base_url="http://127.0.0.1"), exporter


def call(data):
    """Header lines, a NUL and a body. The app gets its bytes, and any split gives one and the same span."""
    head, _, body = data[1:].partition(b"\0")
    pairs = (line.partition(b":")[::2] for line in head.split(b"\n"))
    headers = [(name, value) for name, value in pairs if name.lower() != b"content-encoding"]
    headers = [(name, value) for name, value in headers if b"cookie" not in name.lower()]
    (path, asked), (client, exporter), found = _ask(data), _client(), []
    for reads in _splits(body):
        response = httpx.Response(200, headers=headers, content=iter(reads))
        assert client.post(path, json=asked, extensions={"reply": response}).content == body
        spans = exporter.get_finished_spans()
        exporter.clear()
        assert not _guard._warned, _guard._warned
        (parent,) = (span for span in spans if "prefilltap.outcome" in span.attributes)
        for value in parent.attributes.values():
            _check_exportable(value)
        assert all(parent.start_time <= span.start_time <= span.end_time <= parent.end_time for span in spans)
        found.append(facts(parent.attributes))
    assert found[0] == found[1] == found[2], found


def _nested(path, value):
    key, _, rest = path.partition(".")
    return {key: _nested(rest, value) if rest else value}


def _replies(words):
    for index, api in enumerate(STREAMING):
        yield 2 * index, b"".join(api.reads(words=words, thoughts=words * bool(api.thought)))
        yield 2 * index + 1, document(api.whole)
    for index, (*_, whole, _) in enumerate(CASES.values(), 2 * len(STREAMING)):
        yield index, document(whole)
    for path in IN_BODY:
        yield 0, sse(chunk({"content": "Hi"}, "stop", **_nested(path, 0.001))) + DONE


def _calls():
    lines = [f"{name}:0.01" for name in IN_HEADERS]
    lines += [f'server-timing:{name};desc="x";dur=0.01' for name in IN_SERVER_TIMING]
    lines += ["x-upstream-addr:a:1, b:2", "x-litellm-model-api-base:http://u:p@a/v1?k=v"]
    for index, (ask, body) in enumerate([*_replies(2), *list(_replies(70))[: 2 * len(STREAMING) : 2]]):
        yield bytes([ask]) + lines[index % len(lines)].encode() + b"\0" + body


def _requests():
    settings = {"n": 2, "temperature": 0.5, "seed": 1, "max_tokens": 9, "options": {"top_p": 1}, "tools": []}
    return [f"{path}\n{json.dumps(body | settings)}".encode() for path, body in ASKS]


def _frames():
    invoked = [b"chunk\n" + document(event) for api in BEDROCK.values() for event in api.events(words=1)]
    events = BEDROCK["converse"].events(words=1, thoughts=1)
    return invoked + [kind.encode() + b"\n" + document(event[kind]) for event in events for kind in event]


SEEDS = {
    frames: _frames,
    request: _requests,
    reply: lambda: [bytes([ask]) + body for ask, body in _replies(5)],
    call: lambda: list(_calls()),
}
