"""The replica, where a gateway's header or the reply names it."""

import pytest

from .harness import sse
from .streams import APIS, DONE, chunk

API_BASE = "x-litellm-model-api-base"


@pytest.mark.parametrize(
    ("headers", "replica"),
    [
        ({}, None),
        ({"X-Upstream-Addr": "10.0.0.1:8000"}, "10.0.0.1:8000"),
        ({"x-upstream-addr": "10.0.0.1:8000, 10.0.0.2:8000 : [::1]:8000"}, "[::1]:8000"),
        ({"target-pod": "llama-7d9f"}, "llama-7d9f"),
        ({"x-litellm-model-id": "abc", API_BASE: ""}, "abc"),
        ({"x-litellm-model-id": "abc", API_BASE: "http://gpu-1:8000/v1"}, "http://gpu-1:8000/v1"),
        ({API_BASE: "http://nginx", "llm_provider-x-upstream-addr": "10.0.0.1:8000"}, "10.0.0.1:8000"),
        ({API_BASE: "https://me:hun@ter/2@gpu-1/v1?key=hunter2#x"}, "https://gpu-1/v1"),
        ({API_BASE: "me:hunter2@gpu-1:8000"}, "gpu-1:8000"),
        ({API_BASE: "https://gpu-1/v1?key=a@hunter2", "x-litellm-model-id": "abc"}, "abc"),
        ({API_BASE: "https://gpu-1/v1?key=a, hunter2"}, "https://gpu-1/v1"),
    ],
)
def test_header_names_the_replica_without_credentials_or_query(tracer, headers, replica):
    span = tracer.call(APIS["chat"].reads(), headers=headers)

    assert span.get("prefilltap.replica") == replica
    assert "hunter2" not in str(span)


def test_dynamo_names_its_decode_worker(tracer):
    workers = {"worker_id": {"prefill_worker_id": 1, "decode_worker_id": 2**63 + 1}}
    span = tracer.call([sse(chunk({"content": "Hi"}, "stop", nvext=workers)), DONE])
    assert span["prefilltap.replica"] == str(2**63 + 1)
