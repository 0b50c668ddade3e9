"""Bedrock through boto3 and the anthropic SDK, against a server on loopback."""

import asyncio
import json
import os
from contextlib import closing

import anthropic
import boto3
import botocore.session
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import EventStreamError
from botocore.validate import ParamValidator

from otel_prefilltap import instrument
from tests.support.server import Script, document, serve
from tests.support.spans import Spans
from tests.wire.bedrock import CONVERSE, EVENT_STREAM, FAMILIES, MODEL, frame
from tests.wire.harness import facts
from tests.wire.streams import MESSAGES

KEY, SECRET, REGION = "dummy", "dummy-secret", "us-east-1"
CLAUDE = FAMILIES["claude"]


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@pytest.fixture
def spans():
    """With `propagate`, so that every test also shows that the signature survives it."""
    spans = Spans()
    instrument(tracer_provider=spans.provider, propagate=True)
    return spans


def bedrock(server):
    session = boto3.Session(aws_access_key_id=KEY, aws_secret_access_key=SECRET, region_name=REGION)
    return session.client(
        "bedrock-runtime", endpoint_url=server.url, config=Config(retries={"mode": "standard"})
    )


def streaming(api):
    return Script(api.reads(), headers=EVENT_STREAM)


def assert_signature_is_valid(server):
    """Sign again what the server received, as AWS does."""
    received = server.requests[-1]
    headers = dict(received.headers)
    signed = headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    request = AWSRequest(
        "POST", server.url + received.path, {name: headers[name] for name in signed}, received.body
    )
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(KEY, SECRET), "bedrock", REGION)
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert headers["authorization"].endswith(f"Signature={signature}") and "traceparent" in headers


def assert_traced(spans, server, api, *, streamed, operation="chat"):
    tree = spans.tree()
    assert facts(tree.parent.attributes) == api.facts(chunks=3 if streamed else None)
    assert (tree.parent.name, tree["gen_ai.provider.name"]) == (f"{operation} {MODEL}", "aws.bedrock")
    assert tree.phases == (["network", "queue", "prefill", "decode"] if streamed else ["network", "server"])
    assert tree["prefilltap.network.rtt"] > 0
    assert_signature_is_valid(server)


def test_our_converse_replies_are_valid_by_botocores_service_model():
    shape_for = botocore.session.Session().get_service_model("bedrock-runtime").shape_for
    replies = [("ConverseStreamOutput", event) for event in CONVERSE.events(thoughts=1)]
    for shape, reply in [*replies, ("ConverseResponse", CONVERSE.whole)]:
        assert ParamValidator().validate(reply, shape_for(shape)).generate_report() == ""


def test_converse(spans):
    with serve(document(CONVERSE.whole)) as server:
        reply = bedrock(server).converse(modelId=MODEL, **CONVERSE.request)

    assert reply["usage"] == CONVERSE.whole["usage"]
    assert_traced(spans, server, CONVERSE, streamed=False)
    assert spans.tree()["gen_ai.request.max_tokens"] == 9


def test_converse_stream(spans):
    with serve(streaming(CONVERSE)) as server:
        events = list(bedrock(server).converse_stream(modelId=MODEL, **CONVERSE.request)["stream"])

    assert events == CONVERSE.events()
    assert_traced(spans, server, CONVERSE, streamed=True)


@pytest.mark.parametrize("api", [CLAUDE, FAMILIES["nova"]], ids=["claude", "nova"])
def test_invoke_model(spans, api):
    with serve(document(api.whole)) as server:
        reply = bedrock(server).invoke_model(modelId=MODEL, body=json.dumps(api.request))
        assert json.load(reply["body"]) == api.whole

    assert_traced(spans, server, api, streamed=False)


@pytest.mark.parametrize("api", FAMILIES.values(), ids=FAMILIES)
def test_invoke_model_with_response_stream(spans, api):
    with serve(streaming(api)) as server:
        reply = bedrock(server).invoke_model_with_response_stream(modelId=MODEL, body=json.dumps(api.request))
        assert [json.loads(event["chunk"]["bytes"]) for event in reply["body"]] == api.events()

    operation = "text_completion" if api.request.keys() & {"prompt", "inputText"} else "chat"
    assert_traced(spans, server, api, streamed=True, operation=operation)


def test_exception_in_a_stream_is_raised_and_named(spans):
    reads = [*CONVERSE.reads()[:2], frame("modelStreamErrorException", {"message": "x"}, "exception")]
    with serve(Script(reads, headers=EVENT_STREAM)) as server:
        stream = bedrock(server).converse_stream(modelId=MODEL, **CONVERSE.request)["stream"]
        with closing(stream), pytest.raises(EventStreamError):
            list(stream)

    assert spans.tree()["error.type"] == "modelStreamErrorException"


def test_retry_after_throttling_is_a_resend(spans):
    with serve(document({"message": "x"}, status=503), document(CONVERSE.whole)) as server:
        bedrock(server).converse(modelId=MODEL, **CONVERSE.request)

    found = [(tree.get("error.type"), tree.get("http.request.resend_count")) for tree in spans.trees()]
    assert found == [("503", None), (None, 1)]


@pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_anthropic_sdk(spans, is_async, streamed):
    async def read(reply):
        result = await reply
        return [event async for event in result] if streamed else [result]

    with serve(streaming(CLAUDE) if streamed else document(CLAUDE.whole)) as server:
        kind = anthropic.AsyncAnthropicBedrock if is_async else anthropic.AnthropicBedrock
        client = kind(aws_access_key=KEY, aws_secret_key=SECRET, aws_region=REGION, base_url=server.url)
        reply = client.messages.create(model=MODEL, max_tokens=9, messages=MESSAGES, stream=streamed)
        assert asyncio.run(read(reply)) if is_async else list(reply)

    assert_traced(spans, server, CLAUDE, streamed=streamed)
