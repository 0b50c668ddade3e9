import os

import pytest

from tests.e2e import backends, engines

# Nothing may leave this machine: no telemetry, trace upload, version check or remote price list.
QUIET = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it loads any .env file that it finds
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@pytest.fixture(scope="session")
def base_url():
    # The tests count on all of `max_tokens`, and a sampled reply now and then ends before that.
    with engines.llamacpp("--temp", "0", threads=engines.THREADS_IN_TESTS) as url:
        yield f"{url}/v1"


@pytest.fixture(scope="session")
def jaeger():
    with backends.jaeger() as jaeger:
        yield jaeger


@pytest.fixture
def service(request, monkeypatch, jaeger):
    """Sets the environment of the apps that a test starts, and gives their service name."""
    for name in os.environ.keys() - {"PATH", "HOME", "TMPDIR"}:  # such as keys and proxies
        monkeypatch.delenv(name)
    exports = {
        "OTEL_SERVICE_NAME": request.node.name,
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
        # Installed for tests/tap/test_neighbours.py. Here they would add spans of their own.
        "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "httpx,httpx2,openai",
    }
    for name, value in {**QUIET, **exports}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(request.config.rootpath)
    return request.node.name
