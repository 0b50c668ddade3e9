"""Play a recording through the library on a virtual clock, as a fleet of workers would have traced it."""

import heapq
import json
import random
import time
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache

import httpx
import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from otel_prefilltap import TapTransport, _names
from otel_prefilltap._process import clock as real_clock
from tests.support.virtual import report_step, stand_in_for_clocks

from .evidence import without_timings, without_usage
from .files import first_token_at, load
from .otlp import write_spans

URL = "http://llm.test:8000"
STARTED_NS = 1_800_000_000 * 10**9  # the wall clock when a recording begins
_STARTED_AT = 1000.0  # the monotonic clock then
_READ_S = 2e-6  # no two reads of one stream have the same time


@dataclass
class Truth:
    """What really happened to one call. Times are seconds."""

    id: str  # the call's name in the recording
    tenant: str
    worker: int
    replica: int
    sent: float  # from the start of the recording
    held: float  # at the client's limit, before `sent`
    ttft: float
    prefill: float | None  # from the step log if there is one, else the engine's own figure, if any
    total: float
    output_tokens: int
    delayed_by: dict  # {id: seconds} of other calls' prefill within its TTFT, largest first
    trace_id: str = ""
    span_id: str = ""
    attributes: dict | None = None  # of its parent span; None if that was not sampled

    @property
    def span_prefill(self):
        """The span's prefill. A wait that was not split counts whole."""
        prefill = self.attributes.get(_names.DURATION[_names.PREFILL])
        return self.attributes[_names.DURATION[_names.UNSPLIT]] if prefill is None else prefill


def trace(
    recording,
    path=None,
    *,
    workers=1,
    timings=False,
    usage=True,
    replica_header=False,
    sample=1.0,
    clock_offsets=(),
    seed=0,
):
    """Deal the calls at random to cold workers, write their spans to `path`, and return {span id: Truth}.

    `recording` is a name, a .jsonl.gz path or a list of calls. `timings` and `usage` keep those fields in the
    replies, `replica_header` adds `x-upstream-addr`, `sample` is the share of calls that get spans, and
    `clock_offsets` are the seconds by which the first workers' wall clocks are ahead.
    """
    play = _play_once if isinstance(recording, str) else _play_all
    truths, spans = play(
        recording, workers, timings, usage, replica_header, sample, tuple(clock_offsets), seed
    )
    if path is not None:
        write_spans(spans, path)
    return deepcopy(truths)


def _play_all(recording, workers, timings, usage, replica_header, sample, clock_offsets, seed):
    calls = recording if isinstance(recording, list) else load(recording)
    deal, clock, exporter = random.Random(seed), _Clock(), InMemorySpanExporter()
    ids = _SeededIds(seed)
    clients = [_worker(number, ids, sample, exporter) for number in range(workers)]
    truths, playing = [], []
    for index, call in enumerate(calls):
        truth = _truth(call, deal.randrange(workers))
        call = call if timings else without_timings(call)
        call = call if usage else without_usage(call)
        if replica_header:
            call = call | {
                "headers": [*call["headers"], ["x-upstream-addr", f"10.0.0.{truth.replica + 1}:8000"]]
            }
        truths.append(truth)
        playing.append((call["sent"], index, _play(clients[truth.worker], call, truth, clock)))

    offsets = dict(enumerate(clock_offsets))
    heapq.heapify(playing)
    with clock.installed():
        while playing:
            clock.now, index, steps = heapq.heappop(playing)
            clock.offset = offsets.get(truths[index].worker, 0.0)
            if (resume_at := next(steps, None)) is not None:
                heapq.heappush(playing, (resume_at, index, steps))

    by_span_id, spans = {truth.span_id: truth for truth in truths}, exporter.get_finished_spans()
    for span in spans:
        if _names.OUTCOME in span.attributes:
            by_span_id[f"{span.context.span_id:016x}"].attributes = dict(span.attributes)
    return by_span_id, spans


_play_once = lru_cache(maxsize=8)(_play_all)  # many tests want the same recording


def split_error(truths, prefills=None):
    """Σ |our prefill - the true one|, over Σ TTFT and over Σ true prefill.

    `prefills` is {span id: seconds}, by default the spans' own.
    """
    if prefills is None:
        prefills = {span_id: truth.span_prefill for span_id, truth in truths.items() if truth.attributes}
    wrong = sum(abs(prefill - truths[span_id].prefill) for span_id, prefill in prefills.items())
    scored = [truths[span_id] for span_id in prefills]
    return wrong / sum(truth.ttft for truth in scored), wrong / sum(truth.prefill for truth in scored)


def _truth(call, worker):
    logged = call.get("step_log") or call["truth"]
    return Truth(
        id=call["id"],
        tenant=call["tenant"],
        worker=worker,
        replica=call.get("replica", 0),
        sent=call["sent"],
        held=call.get("held", 0.0),
        ttft=first_token_at(call),
        prefill=logged.get("prefill"),
        total=call["chunks"][-1][0],
        output_tokens=call["truth"]["output_tokens"],
        delayed_by=logged.get("delayed_by", {}),
    )


def _worker(number, ids, sample, exporter):
    """A provider of its own gives a transport its own estimator and sequence, as in another process."""
    provider = TracerProvider(
        sampler=ParentBasedTraceIdRatio(sample),
        resource=Resource({"service.name": "app", "service.instance.id": f"worker-{number}"}),
        id_generator=ids,
        shutdown_on_exit=False,
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    answer = httpx.MockTransport(lambda request: request.extensions["answer"](request))
    return httpx.Client(transport=TapTransport(answer, tracer_provider=provider, propagate=True))


def _play(client, call, truth, clock):
    """Make one call, yielding the time of each read just before it."""
    sent, reads, read_at = call["sent"], [], 0.0
    for at, text in call["chunks"]:
        read_at = max(sent + at, read_at + _READ_S)
        reads.append((read_at, text.encode()))

    def body():
        for clock.now, data in reads:
            yield data

    def answer(request):
        _, truth.trace_id, truth.span_id, _ = request.headers["traceparent"].split("-")
        for clock.now, step in (
            (sent, "send_request_headers.started"),
            (sent, "send_request_body.complete"),
            (sent + call["headers_at"], "receive_response_headers.complete"),
        ):
            report_step(request, f"http11.{step}")
        return httpx.Response(call["status"], headers=call["headers"], content=body())

    headers = {"x-tenant-id": call["tenant"], "content-type": "application/json"}
    options = {"content": json.dumps(call["request"]), "headers": headers, "extensions": {"answer": answer}}
    with client.stream("POST", call.get("url", URL) + call["path"], **options) as response:
        chunks = response.iter_raw()
        for read_at, _ in reads:
            asked_at = clock.now  # the app asks for the next read as soon as it has one
            yield read_at
            clock.now = asked_at
            next(chunks)
        next(chunks, None)


class _Clock:
    now = offset = 0.0

    @contextmanager
    def installed(self):
        stand_ins = {
            real_clock: lambda: _STARTED_AT + self.now,
            time.time_ns: lambda: STARTED_NS + round((self.now + self.offset) * 1e9),
            time.thread_time: lambda: 0.0,
        }
        with pytest.MonkeyPatch.context() as patch:
            stand_in_for_clocks(patch, stand_ins)
            yield


class _SeededIds(IdGenerator):
    def __init__(self, seed):
        self._bits = random.Random(f"ids/{seed}").getrandbits

    def generate_span_id(self):
        return self._bits(64)

    def generate_trace_id(self):
        return self._bits(128)
