"""Our OTLP reaches a real Collector receiver, and the spans show on otel-tui's screen."""

import re

import pytest

from tests.e2e.backends import otel_tui
from tests.e2e.traffic import chat, instrumented, sdk_client


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_receiver_shows_the_tree(protocol, llamacpp_url, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with otel_tui() as tui:
        with (
            instrumented(endpoint=tui.endpoints[protocol], service_name="otlp-app"),
            sdk_client(llamacpp_url) as client,
        ):
            reply = chat(client, "acme", 20)

        tui.wait_to_show("otlp-app.*chat smollm2")
        tui.press("\r")
        tui.wait_to_show("Trace Timeline.*▼chat smollm2.*└ network.*└ queue.*└ prefill.*└ decode")
        tui.wait_to_show("kind: Client")
        tui.wait_to_show(re.escape(f"gen_ai.response.id: {reply.id}"))
        tui.wait_to_show(re.escape("prefilltap.tenant: acme"))
