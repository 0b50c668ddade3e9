"""Which of the installed libraries have their LLM calls traced."""

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

from .._tap.clients import hook

_THROUGH_HTTPX = (
    "openai",
    "anthropic",
    "google-genai",
    "ollama",
    "groq",
    "mistralai",
    "together",
    "langchain-openai",
    "langchain-anthropic",
    "llama-index-llms-openai",
    "litellm",
    "pydantic-ai-slim",
    "openai-agents",
)
_BYPASSING = {
    "aiohttp": "calls made directly with it",
    "requests": "calls made directly with it",
    "boto3": "Bedrock and SageMaker go through urllib3",
    "google-generativeai": "it uses gRPC or requests",
    "google-cloud-aiplatform": "it uses gRPC or requests",
}
# What changes for these once aiohttp is installed.
_WITH_AIOHTTP = {
    "google-genai": ("sync only", "async calls use aiohttp unless given an httpx_async_client"),
    "litellm": ("traced", "async: no network time unless DISABLE_AIOHTTP_TRANSPORT=True"),
}


@dataclass
class Library:
    name: str
    version: str
    status: str
    note: str = ""


def find_libraries() -> list[Library]:
    """Call it after `instrument()`. SDKs are looked up but not imported, since some take many seconds."""
    found = []
    for name, release in installed(*hook.PACKAGES).items():
        found.append(
            Library(name, release, "hooked" if hook.is_hooked(import_module(name)) else "not hooked")
        )
    all_hooked = all(library.status == "hooked" for library in found)
    bypassing = installed(*_BYPASSING)
    caveats = _WITH_AIOHTTP if "aiohttp" in bypassing else {}
    for name, release in installed(*_THROUGH_HTTPX).items():
        status = caveats.get(name, ("traced", "")) if all_hooked else ("needs the hook", "")
        found.append(Library(name, release, *status))
    return found + [
        Library(name, release, "not traced", _BYPASSING[name]) for name, release in bypassing.items()
    ]


def installed(*names: str) -> dict[str, str]:
    releases = {}
    for name in names:
        try:
            releases[name] = version(name)
        except PackageNotFoundError:
            continue
    return releases
