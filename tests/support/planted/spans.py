"""A situation's traces: the library's own spans for its replies, played on a virtual clock.

That playback cannot block an event loop, retry, time out or stop halfway, so those are edited into the spans
afterwards, as are the addresses and hosts.
"""

import json
import random

from otel_prefilltap import _names as names
from tests.support import recordings
from tests.support.recordings.files import filler
from tests.support.recordings.fleet import STARTED_NS, URL
from tests.support.traces import otlp_attributes

_SAMPLE_SHARE, _CLOCK_OFFSET_S = 0.1, 1.0
_BYTES_PER_TOKEN = (2.2, 4.5)  # from Chinese to English
_TIMES = set(names.DURATION.values())
_ONLY_WHEN_ENDED = {names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.TPOT, names.FINISH_REASONS}


def write_traces(situation, path):
    has = situation.complications
    calls = sorted(
        (call for call in situation.calls if call.traced and call.sent < situation.until),
        key=lambda call: call.sent,
    )
    truths = recordings.trace(
        [_recorded(number, call, situation) for number, call in enumerate(calls)],
        path,
        workers=max(situation.workers, 2 * ("clock" in has)),
        timings=True,
        replica_header="replica_header" in has,
        sample=_SAMPLE_SHARE if "sampled" in has else 1.0,
        clock_offsets=[_CLOCK_OFFSET_S] if "clock" in has else (),
        seed=situation.seed,
    )
    documents = [json.loads(line) for line in path.read_text().splitlines()]
    for batch in (batch for document in documents for batch in document["resourceSpans"]):
        worker = _values(batch["resource"])["service.instance.id"]["stringValue"]
        batch["resource"]["attributes"] += otlp_attributes({"host.name": worker.replace("worker", "host")})
        for scope in batch["scopeSpans"]:
            spans = []
            for span in scope["spans"]:
                if span["spanId"] in truths:
                    spans += _edited(span, calls[truths[span["spanId"]].id], situation)
                elif span.get("events") and _is_whole(calls[truths[span["parentSpanId"]].id], situation):
                    spans.append(span)
            scope["spans"] = spans
    path.write_text("".join(json.dumps(document) + "\n" for document in documents))


def _recorded(number, call, situation):
    has, per_token = situation.complications, random.Random(call.tenant).uniform(*_BYTES_PER_TOKEN)
    messages = [
        {"role": "system", "content": filler(call.tenant, round(call.cached * per_token))},
        {"role": "user", "content": filler(number, round((call.prompt - call.cached) * per_token))},
    ]
    times = [at - call.sent for at in call.tokens_at]
    prefill, figures = call.tokens_at[0] - call.began, {}
    if "no_usage" not in has or not call.streamed:
        figures["usage"] = {"prompt_tokens": call.prompt, "completion_tokens": call.output}
        if reasoning := call.hidden_tokens + call.shown_tokens:
            figures["usage"] |= {
                "completion_tokens": call.output + call.hidden_tokens,
                "completion_tokens_details": {"reasoning_tokens": reasoning},
            }
        if "timings" in has:
            figures["metrics"] = {
                "queue_time_ms": max(call.began - call.sent - situation.delay, 0) * 1e3,
                "time_to_first_token_ms": prefill * 1e3,
                "generation_time_ms": (times[-1] - times[0]) * 1e3,
            }

    def event(choices, **fields):
        return f"data: {json.dumps({'id': 'c', 'choices': choices, **fields})}\n\n"

    if call.streamed:
        token = event([{"index": 0, "delta": {"content": " word"}}])
        last = event([{"index": 0, "delta": {"content": " word"}, "finish_reason": "length"}])
        ending = [last, *[event([], **figures)] * bool(figures), "data: [DONE]\n\n"]
        chunks = [*([at, token] for at in times[:-1]), *([times[-1], text] for text in ending)]
        for chunk in chunks[: call.shown_tokens]:
            chunk[1] = event([{"index": 0, "delta": {"reasoning_content": " word"}}])
    else:
        choice = {"index": 0, "message": {"content": "words"}, "finish_reason": "length"}
        chunks = [[times[-1], json.dumps({"id": "c", "choices": [choice], **figures})]]
    return {
        "id": number,
        "tenant": call.tenant,
        "sent": call.sent,
        "replica": call.replica,
        "url": "https://api.openai.com" if situation.is_hosted else URL,
        "path": "/v1/chat/completions",
        "request": {"model": call.model, "messages": messages, "stream": call.streamed},
        "status": 200,
        "headers": [["content-type", "text/event-stream" if call.streamed else "application/json"]],
        "headers_at": 0.002 if call.streamed else times[-1],
        "chunks": chunks,
        "truth": {"prefill": prefill, "output_tokens": call.output},
    }


def _is_whole(call, situation):
    return call.tokens_at[-1] < min(situation.until, call.sent + call.timeout)


def _values(holder):
    return {attribute["key"]: attribute["value"] for attribute in holder["attributes"]}


def _with(span, changes, *, without=()):
    kept = [each for each in span["attributes"] if each["key"] not in {*changes, *without}]
    return span | {"attributes": kept + otlp_attributes(changes)}


def _edited(span, call, situation):
    """The spans that stand for this call's parent span."""
    # The heavy tenant, where there is one, and one of the others go through the proxy.
    if "proxy" in situation.complications and call.tenant in ("globex", "team-1"):
        span = _with(span, {names.SERVER_ADDRESS: "litellm.test", names.SERVER_PORT: 4000})
    if call.server:
        span = _with(span, {names.SERVER_ADDRESS: call.server})
    if call.tokens_at[-1] - call.sent > call.timeout:
        failure = {names.OUTCOME: names.ERROR, names.ERROR_TYPE: "httpx.ReadTimeout"}
        return [_cut_short(span, call.timeout, failure)]
    if not _is_whole(call, situation):
        return [_in_flight(span, call, situation.until)]
    if call.lag:
        span = _with(span, {names.CLIENT_LAG: float(call.lag), names.LAG_BEFORE_FIRST_TOKEN: float(call.lag)})
    if call.refused_for:
        refusal = _cut_short(span, 0.004, {names.OUTCOME: names.ERROR, names.ERROR_TYPE: "429"})
        started_ns = int(span["startTimeUnixNano"]) - round(call.refused_for * 1e9)
        refusal |= {"spanId": span["spanId"][::-1], "startTimeUnixNano": str(started_ns)}
        retry = {names.RETRY_OF: refusal["spanId"], names.RETRY_ELAPSED: float(call.refused_for)}
        return [refusal, _with(span, retry)]
    return [span]


def _cut_short(span, seconds, changes):
    """As it would be with no reply by then."""
    of_reply = {names.TTFT, names.CHUNKS, names.CHUNK_INTERVAL, names.STALL_COUNT, names.STALL_DURATION}
    reported = {key for key in _values(span) if key.startswith(names.REPORTED)}
    changes = changes | {names.DURATION[names.SERVER]: float(seconds), names.SOURCE: names.UNKNOWN}
    return _with(span, changes, without=_TIMES | _ONLY_WHEN_ENDED | of_reply | reported)


def _in_flight(span, call, now):
    ids = {
        names.OUTCOME: names.RUNNING,
        names.CALL_TRACE_ID: span["traceId"],
        names.CALL_SPAN_ID: span["spanId"],
    }
    so_far = _cut_short(span, now - call.sent, ids)
    if call.streamed and call.tokens_at[0] < now:
        wait = call.tokens_at[0] - call.sent
        times = {
            names.DURATION[names.UNSPLIT]: wait,
            names.TTFT: wait,
            names.DURATION[names.DECODE]: now - call.tokens_at[0],
            names.CHUNKS: sum(at < now for at in call.tokens_at),
        }
        so_far = _with(so_far, times, without=[names.DURATION[names.SERVER]])
    event = {
        "name": names.RUNNING_EVENT,
        "timeUnixNano": span["startTimeUnixNano"],
        "attributes": so_far["attributes"],
    }
    now_ns = str(STARTED_NS + round(now * 1e9))
    return {
        "traceId": span["traceId"][::-1],
        "spanId": span["spanId"][::-1],
        "name": names.IN_FLIGHT_SPAN,
        "startTimeUnixNano": now_ns,
        "endTimeUnixNano": now_ns,
        "attributes": otlp_attributes({names.IN_FLIGHT_COUNT: 1}),
        "events": [event],
    }
