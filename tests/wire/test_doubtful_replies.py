"""Replies that are not what they seem give no success and no figure that they do not support."""

import gzip
import zlib

import pytest

from .harness import STREAM, document, facts, in_pieces, sse
from .streams import APIS, DONE, chunk, gemini

WHOLE_STREAM = b"".join(APIS["chat"].reads())


@pytest.mark.parametrize(
    ("name", "reads"),
    [
        ("chat", [DONE]),
        ("chat", [b": ping\n\n", sse(chunk({"role": "assistant", "content": ""})), DONE]),
        ("chat", [b"{}"]),
        ("messages", [sse({"type": "message_stop"})]),
    ],
    ids=["only [DONE]", "only a role", "an empty document", "only message_stop"],
)
def test_reply_that_ends_properly_with_nothing_in_it_is_an_error(tracer, name, reads):
    span = tracer.call(reads, APIS[name].path, APIS[name].request)
    assert facts(span) == {"outcome": "error", "error": "empty_reply"}


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (zlib.compress(WHOLE_STREAM), {"content-encoding": "snappy"}),
        (WHOLE_STREAM.hex().encode(), {"content-encoding": "hex"}),
        (gzip.compress(WHOLE_STREAM, mtime=0), {}),
        (WHOLE_STREAM.decode().encode("utf-16"), {"content-type": "text/event-stream; charset=utf-16"}),
        (document(APIS["chat"].whole).decode().encode("utf-16-le"), {}),
    ],
    ids=["unknown coding", "a coding that is text", "undeclared gzip", "UTF-16 stream", "UTF-16 document"],
)
def test_no_claim_about_a_body_in_an_encoding_that_we_cannot_read(tracer, body, headers, size):
    assert facts(tracer.call(in_pieces(body, size), headers=headers)) == {"outcome": "ok"}


def test_web_page_in_place_of_a_reply_is_no_success(tracer):
    assert facts(tracer.call([b"<html>\nSign in\n</html>"]))["outcome"] == "truncated"


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("chat", chunk({}, "server_interrupted")),
        ("sglang", {"text": "", "meta_info": {"finish_reason": {"type": "server_interrupted"}}}),
    ],
)
def test_sglang_server_interrupted_is_an_error(tracer, name, last):
    api = APIS[name]
    span = tracer.call([sse(api.word("Hi")), sse(last), DONE], api.path, api.request)
    assert (span["prefilltap.outcome"], span["error.type"]) == ("error", "server_interrupted")


@pytest.mark.parametrize(
    ("fingerprint", "engine"),
    [("3.3.7-native", "tgi"), ("3.3.4-dev0-native", "tgi"), ("2.4.0-sha-0a655a0", "tgi"), ("1.2.3", None)],
)
def test_tgi_is_recognised_on_a_stream(tracer, fingerprint, engine):
    span = tracer.call([sse(chunk({"content": "Hi"}, "stop", system_fingerprint=fingerprint)), DONE])
    assert span.get("prefilltap.engine") == engine


@pytest.mark.parametrize(
    ("details", "absent"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 12}}, "gen_ai.usage.input_tokens"),
        ({"completion_tokens_details": {"reasoning_tokens": 10}}, "gen_ai.usage.output_tokens"),
    ],
)
def test_total_that_is_less_than_its_part_is_left_out(tracer, details, absent):
    usage = {"prompt_tokens": 11, "completion_tokens": 9} | details
    span = tracer.call([sse(chunk({"content": "Hi"}, "stop", usage=usage)), DONE])
    assert {"gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"} - span.keys() == {absent}


def test_more_drafts_accepted_than_drafted_gives_no_rate(tracer):
    span = tracer.call([sse(chunk({"content": "Hi"}, "stop", timings={"draft_n": 2, "draft_n_accepted": 3}))])
    assert [name for name in span if "speculative" in name] == []


def paced(events):
    return [step for event in events for step in (0.01, sse(event))]


def test_batch_of_prompts_has_no_time_per_token(tracer):
    tokens = [{"choices": [{"index": index, "text": "a"}]} for index in (0, 1) * 6]
    ends = [{"choices": [{"index": index, "finish_reason": "length"}]} for index in (0, 1)]
    last = {"choices": [], "usage": {"completion_tokens": 12}, "metrics": {"mean_itl_ms": 1}}
    span = tracer.call(
        paced([*tokens, *ends, last, DONE]), "/v1/completions", STREAM | {"prompt": ["a", "b"]}
    )

    assert facts(span)["chunks"] == 12
    assert not {"prefilltap.tpot", "prefilltap.reported.per_token"} & span.keys()


@pytest.mark.parametrize(
    ("name", "event"),
    [
        ("messages", {"type": "content_block_start", "content_block": {"type": "web_search_tool_result"}}),
        ("responses", {"type": "response.output_item.done", "item": {"type": "web_search_call"}}),
        ("gemini", gemini({"codeExecutionResult": {"output": "1"}})),
        ("chat", chunk({"executed_tools": [{"type": "search"}]})),
    ],
)
def test_pause_for_a_tool_that_the_server_ran_is_not_decoding(tracer, name, event):
    api = APIS[name]
    words = paced([api.word("Hi")] * 4)
    span = tracer.call([*words, 0.1, sse(event), *words, *map(sse, api.closing)], api.path, api.request)

    assert span["prefilltap.outcome"] == "ok"
    assert not {"prefilltap.tpot", "prefilltap.longest_gap", "prefilltap.stall.count"} & span.keys()


@pytest.mark.parametrize(
    ("path", "reply", "status", "is_deferred"),
    [
        ("/v1/responses", {"id": "r", "status": "queued"}, 200, True),
        ("/v1/responses", {"id": "r", "status": "completed"}, 200, False),
        ("/v1/chat/completions", {"id": "job"}, 202, True),
    ],
)
def test_a_reply_that_only_acknowledges_a_job_says_so(tracer, path, reply, status, is_deferred):
    span = tracer.call([document(reply)], path, {"model": "m"}, status=status)
    assert span.get("prefilltap.deferred", False) == is_deferred


@pytest.mark.parametrize(("extra", "engine"), [({}, None), ({"prompt_logprobs": None}, "vllm")])
def test_tensorrt_llms_whole_reply_is_not_taken_for_vllms(tracer, extra, engine):
    reply = {"object": "chat.completion", "choices": [{"finish_reason": "stop"}], "prompt_token_ids": None}
    span = tracer.call([document(reply | extra)], request={"model": "m"})
    assert span.get("prefilltap.engine") == engine
