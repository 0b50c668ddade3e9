"""What each API's replies mean: first token, counts, how they end, and which paths are no LLM call."""

import json

import pytest

from .harness import CHAT, STREAM, document, facts, in_pieces, sse
from .streams import APIS, DONE, MESSAGES, USAGE, chunk, gemini, unstreamed

each_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)


def cases(**by_name):
    return [pytest.param(*case, id=name) for name, case in by_name.items()]


def play(tracer, name, *events):
    api = APIS[name]
    return tracer.call([api.frame(event) for event in events], api.path, api.request)


@each_api
def test_stream_gives_its_facts(tracer, api):
    assert facts(tracer.call(api.reads(words=5), api.path, api.request)) == api.facts(chunks=5)


@each_api
@pytest.mark.parametrize("padding", [0, 50_000])
def test_document_gives_the_same_facts_and_no_first_token(tracer, api, padding):
    whole = json.loads(json.dumps(api.whole).replace('"Hi"', json.dumps("Hi" + " " * padding)))
    body = b"\n\n" + document(whole | {"padding": " " * padding})
    span = tracer.call(in_pieces(body, 100), *unstreamed(api))
    assert facts(span) == api.facts()
    assert "prefilltap.ttft" not in span


@each_api
def test_first_token_is_dated_after_the_events_that_precede_it(tracer, api):
    reads = api.reads()
    reads.insert(len(api.opening), 0.02)
    span = tracer.call(reads, api.path, api.request)
    assert span["prefilltap.ttft"] >= 0.02


@each_api
def test_stream_that_ends_early_is_truncated_and_has_no_output_count(tracer, api):
    found = facts(tracer.call(api.reads()[: -len(api.closing)], api.path, api.request))
    assert (found["outcome"], found["finish"]) == ("truncated", ("error",))
    assert "output" not in found


@pytest.mark.parametrize("name", [name for name, api in APIS.items() if api.thought])
def test_reasoning_is_the_first_token_and_the_answer_is_dated_apart(tracer, name):
    api = APIS[name]
    reads = api.reads(words=3, thoughts=2)
    reads.insert(len(api.opening) + 2, 0.02)
    span = tracer.call(reads, api.path, api.request)
    assert span["prefilltap.chunks"] == 5
    if "prefilltap.slow_reader" not in span and "prefilltap.buffered" not in span:  # a busy machine
        assert span["prefilltap.time_to_first_answer"] - span["prefilltap.ttft"] >= 0.02


def item(kind, **fields):
    return {"type": "response.output_item.done", "item": {"type": kind, **fields}}


def block(**content):
    return {"type": "content_block_start", "content_block": content}


@pytest.mark.parametrize(
    ("name", "event"),
    cases(
        role_and_text=("chat", chunk({"role": "assistant", "content": "Hi"})),
        whitespace=("chat", chunk({"content": "\n"})),
        reasoning=("chat", chunk({"reasoning": "Hm"})),
        reasoning_details=("chat", chunk({"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]})),
        refusal=("chat", chunk({"refusal": "No"})),
        tool_name=("chat", chunk({"tool_calls": [{"function": {"name": "f", "arguments": ""}}]})),
        function_call=("chat", chunk({"function_call": {"name": "f"}})),
        audio=("chat", chunk({"audio": {"transcript": "Hi"}})),
        mistral_parts=("chat", chunk({"content": [{"type": "thinking", "thinking": [{"text": "Hm"}]}]})),
        responses_refusal=("responses", {"type": "response.refusal.delta", "delta": "No"}),
        call_with_no_delta=("responses", item("apply_patch_call")),
        client_search=("responses", item("tool_search_call", execution="client")),
        tool_input=("messages", {"type": "content_block_delta", "delta": {"partial_json": ""}}),
        whole_block=("messages", block(type="tool_use", input={"a": 1})),
        gemini_function=("gemini", gemini({"functionCall": {"name": "f"}})),
        gemini_tool=("gemini", gemini({"toolCall": {"toolType": "FILE_SEARCH"}})),
        ollama_tool=("ollama-chat", {"message": {"content": "", "tool_calls": [{"function": {}}]}}),
    ),
)
def test_output(tracer, name, event):
    assert play(tracer, name, event)["prefilltap.chunks"] == 1


@pytest.mark.parametrize(
    ("name", "event"),
    cases(
        null_content=("chat", chunk({"role": "assistant", "content": None, "reasoning_content": ""})),
        empty_fields=("chat", chunk({"tool_calls": [], "refusal": "", "function_call": {"name": ""}})),
        azure_filter=("chat", {"id": "", "model": "", "choices": [], "prompt_filter_results": [{}]}),
        encrypted=("chat", chunk({"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]})),
        comment=("chat", b": OPENROUTER PROCESSING\n\n"),
        empty_delta=("responses", {"type": "response.output_text.delta", "delta": ""}),
        server_search=("responses", item("web_search_call")),
        signature=("messages", {"type": "content_block_delta", "delta": {"signature": "x"}}),
        empty_block=("messages", block(type="tool_use", input={})),
        gemini_nulls=("gemini", gemini({"text": "", "functionCall": None, "thoughtSignature": "x"})),
    ),
)
def test_not_output(tracer, name, event):
    assert "prefilltap.chunks" not in play(tracer, name, event)


SECRET = "could not parse: my secret prompt"
FAILURE = {"code": "server_error", "message": SECRET}


@pytest.mark.parametrize(
    ("name", "ending", "kind"),
    cases(
        vllm=("chat", [{"error": {"message": SECRET, "type": "BadRequestError", "code": 400}}, DONE], "400"),
        older_vllm=("chat", [{"object": "error", "message": SECRET, "code": 500}, DONE], "500"),
        tgi_chat=("chat", [{"error": {"message": SECRET, "http_status_code": 422}}, DONE], "422"),
        tgi=("tgi", [{"error": SECRET, "error_type": "overloaded"}], "overloaded"),
        llamacpp=("llamacpp", [{"error": {"code": 500, "message": SECRET}}], "500"),
        older_llamacpp=("chat", [b'error: {"code": 400}\n\n', DONE], "400"),
        ollama=("ollama-chat", [{"error": SECRET}], "_OTHER"),
        sglang=("sglang", [{"meta_info": {"finish_reason": {"type": "abort"}}}, DONE], "abort"),
        responses=("responses", [{"type": "error", **FAILURE}], "server_error"),
        responses_nested=("responses", [{"type": "error", "error": FAILURE}], "server_error"),
        responses_failed=(
            "responses",
            [{"type": "response.failed", "response": {"error": FAILURE}}],
            "server_error",
        ),
        anthropic=("messages", [{"type": "error", "error": {"type": "api_error"}}], "api_error"),
        gemini=(
            "gemini",
            [json.dumps({"error": {"code": 503, "message": SECRET}}, indent=2).encode()],
            "503",
        ),
        groq=("chat", [b"event: error\n", {"error": FAILURE}], "server_error"),
        x_groq=("chat", [chunk(x_groq={"error": "over_capacity now"}), DONE], "_OTHER"),
        named_event=("chat", [b"event: error\ndata: it broke\n\n"], "_OTHER"),
        openrouter=("chat", [chunk({"content": ""}, error={"code": 502}), DONE], "502"),
        mistral=("chat", [chunk(finish_reason="error"), DONE], "_OTHER"),
        deepseek=(
            "chat",
            [chunk(finish_reason="insufficient_system_resource"), DONE],
            "insufficient_system_resource",
        ),
    ),
)
def test_error_inside_a_200_keeps_its_kind_and_none_of_its_words(tracer, name, ending, kind):
    span = play(tracer, name, APIS[name].word("Hi"), *ending)
    assert (span["prefilltap.outcome"], span["error.type"]) == ("error", kind)
    assert "secret" not in str(span)


@pytest.mark.parametrize(
    ("name", "events", "finish"),
    cases(
        filtered=("chat", [chunk(finish_reason="content_filter"), DONE], ("content_filter",)),
        no_done=("chat", [chunk(finish_reason="stop")], ("stop",)),
        no_reason=("chat", [chunk({"content": "Hi"}), DONE], None),
        null_error=("chat", [chunk(finish_reason="stop", error=None), DONE], ("stop",)),
        blocked_prompt=("gemini", [{"promptFeedback": {"blockReason": "SAFETY"}}], ("SAFETY",)),
        incomplete=(
            "responses",
            [
                {
                    "type": "response.incomplete",
                    "response": {
                        "status": "incomplete",
                        "incomplete_details": {"reason": "max_output_tokens"},
                    },
                }
            ],
            ("max_output_tokens",),
        ),
    ),
)
def test_ending_that_is_no_error(tracer, name, events, finish):
    found = facts(play(tracer, name, *events))
    assert (found["outcome"], found.get("finish")) == ("ok", finish)


PLAIN_USAGE = {"prompt_tokens": 11, "completion_tokens": 9}
ZEROS = {"input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 9}


@pytest.mark.parametrize(
    ("name", "events", "counts"),
    cases(
        cumulative=(
            "chat",
            [chunk(usage=PLAIN_USAGE | {"completion_tokens": n}) for n in (1, 9)],
            (11, None, 9),
        ),
        placeholder=("chat", [chunk(usage={"prompt_tokens": 0, "completion_tokens": 0})], (None, None, None)),
        groq=("chat", [chunk(x_groq={"usage": USAGE})], (11, 4, 9)),
        groq_hardware=("chat", [chunk(usage=USAGE, x_groq={"usage": {"sram_cached_tokens": 1}})], (11, 4, 9)),
        mistral=("chat", [chunk(usage=PLAIN_USAGE | {"num_cached_tokens": 4})], (11, 4, 9)),
        in_choice=("chat", [{"choices": [{"finish_reason": "stop", "usage": USAGE}]}], (11, 4, 9)),
        llamacpp=("chat", [chunk(timings={"prompt_n": 7, "cache_n": 4, "predicted_n": 9})], (11, 4, 9)),
        timings_after_usage=(
            "chat",
            [chunk(usage=USAGE), chunk(timings={"prompt_n": 11, "predicted_n": 9})],
            (11, 4, 9),
        ),
        reasoning_apart=("chat", [chunk(usage=USAGE | {"completion_tokens": 7})], (11, 4, 9)),
        gateway_zeros=(
            "messages",
            [APIS["messages"].opening[0], {"type": "message_delta", "usage": ZEROS}],
            (11, 4, 9),
        ),
    ),
)
def test_counts(tracer, name, events, counts):
    found = facts(play(tracer, name, *events))
    assert (found.get("input"), found.get("cached"), found.get("output")) == counts


@pytest.mark.parametrize("name", ["sglang", "llamacpp"])
def test_batch_adds_up_its_output_and_claims_no_one_prompt(tracer, name):
    api = APIS[name]
    found = facts(tracer.call([document([api.whole, api.whole])], *unstreamed(api)))
    assert (found["output"], found.get("input"), len(found["finish"])) == (18, None, 2)


def test_sglang_chunk_that_only_repeats_the_text_is_not_output(tracer):
    events = [{"text": "Hi"[:n], "meta_info": {"completion_tokens": n}} for n in (1, 2, 2)]
    assert play(tracer, "sglang", *events, DONE)["prefilltap.chunks"] == 2


def test_finish_reasons_are_in_choice_order(tracer):
    ends = [
        {"choices": [{"index": i, "finish_reason": reason}]} for i, reason in ((1, "length"), (0, "stop"))
    ]
    span = tracer.call([*map(sse, ends), DONE], CHAT, STREAM | {"n": 2})
    assert facts(span)["finish"] == ("stop", "length")


@pytest.mark.parametrize(
    "layout",
    [
        lambda events: "[" + "\n,\r\n".join(json.dumps(event, indent=2) for event in events) + "\n]",
        lambda events: json.dumps(events, indent=2),
        json.dumps,
    ],
    ids=["google", "indented", "one line"],
)
def test_gemini_stream_as_one_array(tracer, layout):
    api = APIS["gemini"]
    span = tracer.call(in_pieces(layout(api.events(words=3)).encode(), 5), api.path, api.request)
    assert facts(span) == api.facts(chunks=3)


def test_document_in_answer_to_a_request_for_a_stream(tracer):
    api = APIS["chat"]
    assert facts(tracer.call([document(api.whole)])) == api.facts()


ASKING = {"model": "m", "messages": MESSAGES, "max_tokens": 9, "input": "Hi"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/channels/1/messages", {"content": "Hi"}),
        ("/api/messages", {"messages": ["Hi"], "to": "bob"}),
        ("/v1/threads/t/messages", MESSAGES[0]),
        ("/api/chat", {"messages": MESSAGES}),
        ("/reports/generate", {"text": "Hi", "format": "pdf"}),
        ("/surveys/1/responses", {"answers": [1]}),
        ("/tasks/1/completion", {"done": True}),
        (CHAT, ["not", "an", "object"]),
        ("/v1/messages/count_tokens", ASKING),
        ("/v1/messages/batches", ASKING),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict", ASKING),
        ("/v1/responses/input_tokens", ASKING),
        ("/v1/responses/r1/cancel", ASKING),
        ("/v1/chat/completions/r1", ASKING),
        ("/videos/1/embed", {"url": "u", "width": 1}),
        ("/search/rerank", {"ids": [1]}),
        ("/model/stability.sd3-large-v1:0/invoke", {"prompt": "Hi"}),
        ("/model/m/count-tokens", ASKING),
        ("/v1/models/imagen-4:predict", {"instances": []}),
        ("/v1/moderations", ASKING),
        ("/v1/images/generations", ASKING),
        ("/v1beta/models/m:countTokens", {"contents": []}),
        ("/v1beta/models/m:batchGenerateContent", {"contents": []}),
    ],
)
def test_other_posts_are_not_traced(tracer, path, body):
    tracer.send([b"{}"], path, body)
    assert tracer.take() == []


def test_only_posts_are_traced(tracer):
    tracer.send([b"{}"], CHAT, ASKING, method="GET")
    assert tracer.take() == []
