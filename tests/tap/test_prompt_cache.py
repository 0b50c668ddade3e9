"""What a span says of the prompt cache, in each API's own shape of request."""

import json
import random
import string
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from otel_prefilltap import instrument
from otel_prefilltap._phases.prefix_memory import MAX_CHECKSUMS, PrefixMemory
from otel_prefilltap._wire.dialects import dialects_for
from otel_prefilltap._wire.request import read_request
from tests.support.clients import mock_call, mock_client
from tests.support.server import DONE, event, token, usage
from tests.support.spans import Spans

CACHE = "prefilltap.cache."


def text(seed, words=300):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def turns(count, first=0):
    """Roles and texts, up to a question."""
    return [(("user", "assistant")[n % 2], text(n)) for n in range(2 * first, 2 * count - 1)]


def chat(tools, system, history):
    messages = [{"role": role, "content": content} for role, content in [("system", system), *history]]
    return "/v1/chat/completions", {"tools": [{"function": each} for each in tools], "messages": messages}


def responses(tools, system, history):
    items = [{"role": role, "content": content} for role, content in history]
    return "/v1/responses", {"input": items, "instructions": system, "tools": tools}


def anthropic(tools, system, history):
    messages = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in history]
    messages[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    return "/v1/messages", {"messages": messages, "system": system, "tools": tools}


def bedrock(tools, system, history):
    messages = [{"role": role, "content": [{"text": said}]} for role, said in history]
    messages[-1]["content"].append({"cachePoint": {"type": "default"}})
    body = {"messages": messages, "system": [{"text": system}], "toolConfig": {"tools": tools}}
    return "/model/m/converse", body


def gemini(tools, system, history):
    contents = [{"role": role.replace("assistant", "model"), "parts": [{"text": it}]} for role, it in history]
    body = {"contents": contents, "systemInstruction": {"parts": [{"text": system}]}, "tools": tools}
    return "/v1beta/models/m:generateContent", body


TOOLS, SYSTEM = [{"name": f"tool{n}", "description": text(f"tool{n}", 100)} for n in range(4)], text("rules")
SECOND_CALLS = {
    None: (TOOLS, SYSTEM, turns(5)),
    "tools": (TOOLS[::-1], SYSTEM, turns(5)),
    "system": (TOOLS, f"It is 14:05. {SYSTEM}", turns(5)),
    "history": (TOOLS, SYSTEM, turns(5, first=1)),
}
apis = pytest.mark.parametrize("api", [chat, responses, anthropic, bedrock, gemini])


def traced(*requests):
    """The cache's attributes of each, as one new process would write them."""
    instrument(tracer_provider=(spans := Spans()).provider)
    for path, body in requests:
        mock_call(url=f"http://llm.invalid{path}", json={"model": "m", **body})
    return [
        {name.removeprefix(CACHE): value for name, value in tree.parent.attributes.items() if CACHE in name}
        for tree in spans.trees()
    ]


@apis
@pytest.mark.parametrize("changed", SECOND_CALLS)
def test_the_part_that_broke_the_prefix_is_named(api, changed):
    first, second = traced(api(TOOLS, SYSTEM, turns(4)), api(*SECOND_CALLS[changed]))

    assert second.get("changed") == changed and "unmarked" not in second
    if changed is None:  # though a marker has moved on
        assert second["repeated_bytes"] == second["earlier_bytes"] == first["prompt_bytes"]
    else:
        assert second["repeated_bytes"] < second["earlier_bytes"] / 2
        assert second["reusable_bytes"] >= 0.75 * second["earlier_bytes"]


@pytest.mark.parametrize("spelling", [{}, {"separators": (",", ":")}, {"sort_keys": True}], ids=str)
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/chat/completions"])
def test_a_message_that_was_a_block_only_to_carry_a_marker_has_not_changed(path, spelling):
    instrument(tracer_provider=(spans := Spans()).provider)
    for count in range(2, 6):
        messages = [{"role": role, "content": said} for role, said in turns(count)]
        for message in messages[-3::2]:
            block = {"type": "text", "text": message["content"], "cache_control": {"type": "ephemeral"}}
            message["content"] = [block]
        for reply in messages[1::2]:
            reply["content"] = [{"type": "text", "text": reply["content"]}] * 2
        body = json.dumps({"model": "m", "messages": messages}, **spelling)
        mock_call(url=f"http://llm.invalid{path}", json=None, content=body)

    for earlier, later in pairwise(tree.parent.attributes for tree in spans.trees()):
        assert f"{CACHE}changed" not in later
        assert (
            later[f"{CACHE}repeated_bytes"]
            == later[f"{CACHE}earlier_bytes"]
            == earlier[f"{CACHE}prompt_bytes"]
        )
    assert len(spans.trees()) == 4


def test_a_first_block_is_known_again_however_the_block_after_it_ends():
    document = {"type": "text", "text": text("document", 4000)}
    questions = [{"type": "text", "text": "Why?"}, {"type": "text", "text": "How?", "citations": None}]
    bodies = [{"messages": [{"role": "user", "content": [document, each]}]} for each in questions]

    _, second = traced(*(("/v1/messages", body) for body in bodies))

    assert second["repeated_bytes"] > 0.9 * second["prompt_bytes"]


@apis
@pytest.mark.parametrize("changed", ["tools", "system"])
def test_an_opening_that_alternates_between_known_forms_is_not_taken_for_a_rewritten_history(api, changed):
    openings = [(TOOLS, SYSTEM), SECOND_CALLS[changed][:2]]

    found = traced(*(api(*openings[n % 2], turns(n)) for n in range(2, 8)))

    assert [each.get("changed") for each in found[1:]] == [changed] * 5
    assert not any("changed_message" in each for each in found[2:])


def test_tools_in_another_order_are_never_taken_for_the_same_prefix():
    for number in range(50):  # checksums differ from one run to the next
        memory, tools = PrefixMemory(), [{"name": text(f"{number} {n}", 60)} for n in range(2)]
        compare(memory, chat(tools[::-1], "", [("user", "Hello")])[1])
        compare(memory, chat(tools, "", turns(1))[1])

        assert compare(memory, chat(tools[::-1], "", turns(2))[1]).repeated_bytes < 1000


def test_a_reply_that_the_app_begins_for_the_model_is_no_earlier_turn():
    [found] = traced(chat([], SYSTEM, [*turns(1), ("assistant", "{")]))
    [continued] = traced(chat([], SYSTEM, turns(2)[:-1]))

    assert found["earlier_bytes"] == found["reusable_bytes"] == 0 < continued["earlier_bytes"]


def test_a_tool_with_an_argument_that_is_named_like_a_marker_is_compared_as_any_other():
    tools = [
        {"properties": {"url": {}, "cache_control": {"description": "It ends with }", "type": "string"}}}
    ]

    first, second = traced(chat(tools, SYSTEM, turns(1)), chat(tools, SYSTEM, turns(2)))

    assert second["repeated_bytes"] == first["prompt_bytes"]


def test_the_message_that_was_rewritten_is_given():
    history = turns(6)
    history[2] = ("user", text("another"))

    assert traced(chat([], SYSTEM, turns(5)), chat([], SYSTEM, history))[1]["changed_message"] == 3


@apis
def test_a_worker_that_saw_no_earlier_turn_knows_how_long_it_was(api):
    [before], [after] = traced(api(TOOLS, SYSTEM, turns(4))), traced(api(TOOLS, SYSTEM, turns(5)))

    assert after["earlier_bytes"] == before["prompt_bytes"] == approx(after["reusable_bytes"], abs=1)


def test_one_off_prompts_have_nothing_to_reuse_and_no_fault():
    for each in traced(*(("/v1/completions", {"prompt": text(n)}) for n in range(3))):
        assert each.keys() >= {"reusable_bytes"} and each["reusable_bytes"] == 0 and "changed" not in each


def test_a_prompt_with_no_marker_is_flagged_only_where_the_api_needs_one():
    body = responses(TOOLS, SYSTEM, turns(2))[1]
    body["messages"] = body.pop("input")
    automatic = body | {"cache_control": {"type": "ephemeral"}}

    found = traced(("/v1/messages", body), ("/v1/messages", automatic), ("/v1/chat/completions", body))

    assert [each.get("unmarked") for each in found] == [True, None, None]


def test_a_prompt_that_was_refused_is_not_taken_to_be_cached(spans):
    body = {"model": "m", **chat([], SYSTEM, turns(1))[1]}
    for status in (429, 200):
        mock_client(status=status).post("http://llm.invalid/v1/chat/completions", json=body)

    assert [tree.get(CACHE + "repeated_bytes") for tree in spans.trees()] == [None, 0]


@apis
def test_the_attributes_do_not_depend_on_what_the_prompts_say(api):
    def swapped(tools, system, history):
        tools = [{key: value.translate(swap) for key, value in tool.items()} for tool in tools]
        return tools, system.translate(swap), [(role, said.translate(swap)) for role, said in history]

    swap = str.maketrans(string.ascii_lowercase, string.ascii_lowercase[::-1])
    calls = [(TOOLS, SYSTEM, turns(4)), *SECOND_CALLS.values()]

    plain = traced(*(api(*each) for each in calls))

    assert plain == traced(*(api(*swapped(*each)) for each in calls))
    assert len({json.dumps(each) for each in plain}) == len(calls)


def test_tokens_follow_the_bytes_and_the_providers_own_words_are_kept(spans):
    diagnosed = {"type": "message_start", "message": {"diagnostics": {"cache_miss_reason": {"type": "x_y"}}}}
    with mock_client([event(**diagnosed)], headers={"request-id": "req_01"}) as client:
        client.post("http://llm.invalid/v1/messages", json={"model": "m", "messages": [], "stream": True})
    mock_call([token(), usage(1000), DONE], json={"stream": True, **chat([], "", turns(3))[1]})

    theirs, ours = spans.trees()
    assert (theirs[CACHE + "provider_reason"], theirs["prefilltap.request_id"]) == ("x_y", "req_01")
    assert ours[CACHE + "reusable_tokens"] == approx(600, abs=10)  # three messages of five


def compare(memory, body):
    return memory.compare(
        "server", read_request(dialects_for("/chat/completions"), json.dumps(body).encode())[1]
    )


def test_memory_is_bounded():
    memory = PrefixMemory()
    tracemalloc.start()
    for number in range(MAX_CHECKSUMS // 200):
        compare(memory, {"messages": [{"content": f"{number} {n}"} for n in range(400)]})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert held < 3 * 2**20


_json = st.recursive(
    st.none() | st.integers() | st.sampled_from(["assistant", "system", "", "x" * 300]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["role", "type", "cache_control"]), inner)
    ),
)


@given(st.lists(st.dictionaries(st.sampled_from(["messages", "tools", "system"]), _json, min_size=1)))
def test_no_size_exceeds_the_prompts_whatever_its_shape(bodies):
    memory = PrefixMemory()
    for reuse in (compare(memory, body) for body in bodies):
        assert 0 <= reuse.repeated_bytes <= reuse.reusable_bytes <= reuse.prompt_bytes >= reuse.earlier_bytes
