"""Bedrock's formats, whatever the client. tests/tap/libraries/test_bedrock.py has the real SDKs."""

from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from .bedrock import BEDROCK, CONVERSE, FAMILIES, frame
from .harness import Tracer, document, facts
from .test_properties import cut


@given(st.sampled_from(list(BEDROCK.values())), st.just(range(10_000)) | st.lists(st.integers(0, 10_000)))
def test_stream_gives_its_facts_in_any_reads(api, offsets):
    reads = cut(b"".join(api.reads(words=4)), offsets)
    assert facts(Tracer().call(reads, api.path, api.request)) == api.facts(chunks=4)


@pytest.mark.parametrize("api", BEDROCK.values(), ids=BEDROCK)
def test_long_stream_counts_every_chunk(tracer, api):
    assert facts(tracer.call(api.reads(words=700), api.path, api.request)) == api.facts(chunks=700)


@pytest.mark.parametrize("api", BEDROCK.values(), ids=BEDROCK)
def test_first_token_is_not_an_opening_event_and_a_cut_stream_is_truncated(tracer, api):
    reads = api.reads(words=1)
    before = tracer.call([*reads[: len(api.opening)], reads[len(api.opening)][:-1]], api.path, api.request)
    after = tracer.call(reads[: len(api.opening) + 1], api.path, api.request)

    assert ("prefilltap.ttft" in before, "prefilltap.ttft" in after) == (False, True)
    assert before["prefilltap.outcome"] == after["prefilltap.outcome"] == "truncated"


@pytest.mark.parametrize("name", ["openai", "titan", "llama", "mistral", "cohere"])
def test_document_without_usage_has_its_counts_in_headers(tracer, name):
    api = FAMILIES[name]
    headers = {"X-Amzn-Bedrock-Input-Token-Count": "11", "X-Amzn-Bedrock-Output-Token-Count": "9"}
    span = tracer.call([document(api.whole)], "/model/m/invoke", api.request, headers=headers)

    assert facts(span) == {"outcome": "ok", "finish": api.expected["finish"], "input": 11, "output": 9}
    assert span["gen_ai.provider.name"] == "aws.bedrock" and "gen_ai.request.stream" not in span


def test_reasoning_is_the_first_token_and_the_answer_is_dated_apart(tracer):
    reads = CONVERSE.reads(words=1, thoughts=1)
    span = tracer.call([*reads[:2], 0.02, *reads[2:]], CONVERSE.path, CONVERSE.request)
    assert facts(span) == CONVERSE.facts(chunks=2)


def test_exception_frame_is_an_error_without_its_message(tracer):
    error = frame("throttlingException", {"message": "the prompt"}, "exception")
    span = tracer.call([CONVERSE.reads()[1], error], CONVERSE.path, CONVERSE.request)
    assert (span["prefilltap.outcome"], span["error.type"]) == ("error", "throttlingException")


def test_frame_with_an_impossible_length_ends_our_reading(tracer):
    span = tracer.call([b"\0" * 40, *CONVERSE.reads()], CONVERSE.path, CONVERSE.request)
    assert facts(span) == {"outcome": "ok"}


PROFILE = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1b2c3"


@pytest.mark.parametrize(
    ("request_body", "operation"),
    [
        ({"inputText": "Hi"}, "embeddings"),
        ({"texts": ["Hi"], "input_type": "search_query"}, "embeddings"),
        ({"taskType": "SINGLE_EMBEDDING", "singleEmbeddingParams": {}}, "embeddings"),
        ({"query": "Hi", "documents": ["Hi"]}, "rerank"),
        ({"inputText": "Hi", "textGenerationConfig": {}}, "text_completion"),
    ],
)
def test_behind_an_inference_profile_the_body_tells_the_operation(tracer, request_body, operation):
    span = tracer.call([document({"embedding": [0.5]})], f"/model/{quote(PROFILE, '')}/invoke", request_body)
    assert (span["gen_ai.operation.name"], span["gen_ai.request.model"]) == (operation, PROFILE)
