"""Who runs a hosted API, by its host name."""

from __future__ import annotations

from functools import lru_cache

HOSTED = "hosted"  # in a report, it stands in for the engine of an API that somebody else runs

_BY_SUFFIX = {
    ".openai.com": "openai",
    ".openai.azure.com": "azure.ai.openai",
    ".cognitiveservices.azure.com": "azure.ai.openai",
    ".ai.azure.com": "azure.ai.inference",
    ".anthropic.com": "anthropic",
    ".generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    ".cerebras.ai": "cerebras",
    ".cohere.ai": "cohere",
    ".cohere.com": "cohere",
    ".deepseek.com": "deepseek",
    ".fireworks.ai": "fireworks",
    ".groq.com": "groq",
    ".mistral.ai": "mistral",
    ".moonshot.ai": "moonshot_ai",
    ".ollama.com": "ollama",
    ".openrouter.ai": "openrouter",
    ".perplexity.ai": "perplexity",
    ".router.huggingface.co": "huggingface",
    ".sambanova.ai": "sambanova",
    ".together.ai": "together",
    ".together.xyz": "together",
    ".x.ai": "x_ai",
}


@lru_cache(maxsize=256)
def hosted_provider(host: str) -> str | None:
    if ".bedrock" in f".{host}" and host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws")):
        return "aws.bedrock"
    return next((name for suffix, name in _BY_SUFFIX.items() if f".{host}".endswith(suffix)), None)
